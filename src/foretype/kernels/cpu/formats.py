"""How a matrix is stored: in strips of 32 outputs, each of which a thread multiplies by a few rows at a time.

A float strip holds 32 values for each input, one input after another. In a bfloat16 strip columns j and j + 16 share a
32-bit lane, so that a shift and a mask widen them exactly.

An integer strip is a series of groups of inputs. A group begins with a float32 scale for each output. Its weights
follow in turns of 256 bytes, which is what one turn of a kernel's loop reads. The last group may be shorter. The rows
that it is multiplied by are rounded in the same groups, each with a header and a step size of its own. Within a group
sums are exact integers, so every instruction set gives the same bits.

A strip of codes is an integer strip that keeps a quantized checkpoint's own codes. They become unsigned bytes only as
they are multiplied: a code times its block's slope, rounded down, plus its block's intercept. So all of a group's
blocks add up in integers, where a float scale for each would take a third more instructions. A turn covers 32 inputs.
It begins with a byte of slope and a byte of intercept for each block and output, and its lines of codes follow:

- 4 bits: four lines of nibbles, each for two lanes of inputs.
- 5 bits: those, and a line of fifth bits, in which bit n of a byte belongs to lane n.
- 6 bits: three lines for every four lanes. The fourth lane's codes are in the top two bits of the other three.
"""

from typing import NamedTuple

LANES = 16  # float32s in a vector
VECTOR_BYTES = 4 * LANES
STRIP = 2 * LANES
SCALES_BYTES = 4 * STRIP
LINE_BYTES = 2 * VECTOR_BYTES  # the weights of all of a strip's outputs for one 32-bit lane of inputs
TURN_BYTES = 256
HEADER_BYTES = 8  # of a row's group: its step size as a float32, and the int32 with which its sums start
FACTORS_BYTES = 2 * STRIP  # of one block of codes

# Limits on the Euclidean length of a group of 16-bit integers, before rounding. By Cauchy-Schwarz, the sum of their
# products then fits an int32. Partial sums may wrap round, which does no harm.
ROW_LENGTH = 12_000
WEIGHTS_LENGTH = 177_000

ROTATION = 64  # rows of 8 bits, and their weights, are rotated in blocks of this many inputs
UNSIGNED_ZERO = 128  # weights that meet rows of 8 bits are stored as unsigned bytes


class Format(NamedTuple):
    name: str  # also that of the routine that multiplies by it
    turn_inputs: int
    group_inputs: int = 0  # 0 for floats
    row_bits: int = 32
    is_rotated: bool = False
    code_bits: int = 0  # for a strip of codes
    block_inputs: int = 0  # that share a slope and an intercept

    def padded(self, inputs: int) -> int:
        if not self.group_inputs:
            return inputs
        multiple = ROTATION if self.row_bits == 8 else self.turn_inputs  # also what AMX takes at once
        return -(-inputs // multiple) * multiple

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group_inputs) if self.group_inputs else 0

    def strip_bytes(self, inputs: int) -> int:
        return self.padded(inputs) * self.turn_bytes // self.turn_inputs + self.groups(inputs) * SCALES_BYTES

    @property
    def turn_bytes(self) -> int:
        return self.turn_blocks * FACTORS_BYTES + self.code_bits * LINE_BYTES if self.code_bits else TURN_BYTES

    @property
    def turn_blocks(self) -> int:
        return self.turn_inputs // self.block_inputs

    @property
    def slope_unit(self) -> int:
        """In 256ths. The steepest slope takes the highest code to just under 256."""
        return 256 // ((1 << self.code_bits) - 1)

    @property
    def turn_lanes(self) -> int:
        """The 32-bit lanes of a row that one turn takes."""
        return self.turn_inputs * self.row_bits // 32

    @property
    def row_stride(self) -> int:
        """The bytes of one group of one row. All rows' first groups lie together, then their second, and so on."""
        return HEADER_BYTES + self.group_inputs * self.row_bits // 8


BFLOAT16 = Format("bfloat16", 4)
FLOAT16 = Format("float16", 4)
FLOAT32 = Format("float32", 2)
INT11 = Format("int11", 6, 192, 16)  # three weights in two int16s, as rounding.py describes
INT8_BY_16 = Format("int8_by_16", 8, 192, 16)
INT8 = Format("int8", 8, 192, 8, is_rotated=True)
INT4 = Format("int4", 16, 64, 8, is_rotated=True)
CODES = (  # the smallest first
    Format("codes4_in_32", 32, 256, 8, code_bits=4, block_inputs=32),
    Format("codes4_in_16", 32, 256, 8, code_bits=4, block_inputs=16),
    # Small models' files have these in place of Q4_K, and one step size for 256 inputs costs them 1% in perplexity.
    Format("codes5_in_32", 32, 64, 8, code_bits=5, block_inputs=32),
    Format("codes6_in_16", 32, 256, 8, code_bits=6, block_inputs=16),
)
CODES_BY_16 = tuple(kind._replace(name=f"{kind.name}_by_16", row_bits=16) for kind in CODES)  # they become int16s
INT16 = Format("int16", 4, 256, 16)  # the KV cache. A group is the largest head, or a stretch of tokens.

FORMATS = {
    each.name: each for each in (BFLOAT16, FLOAT16, FLOAT32, INT11, INT8_BY_16, INT8, INT4, *CODES, *CODES_BY_16)
}


def format_for_codes(bits: int, group: int, row_bits: int) -> Format | None:
    """The smallest that holds codes of this width, of which each `group` inputs share a scale."""
    kinds = CODES if row_bits == 8 else CODES_BY_16
    return next((kind for kind in kinds if bits <= kind.code_bits and group % kind.block_inputs == 0), None)
