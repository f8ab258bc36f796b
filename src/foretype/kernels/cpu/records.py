"""The tables through which Python describes a step to native code. Strides are in bytes; pointers are addresses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

CACHE_LINE = 64  # bytes

EMBED, NORM, LINEAR, STORE_KV, ATTEND, MERGE, PICK, QUANTIZE, REFINE, ROUTE, GROUP, COMBINE, RECUR, GATE = range(14)
ALWAYS, SCREENED, UNSCREENED = range(3)
NO_ACTIVATION, SILU, GELU_TANH, GELU, SIGMOID = range(5)
BFLOAT16_TABLE, FLOAT16_TABLE, FLOAT32_TABLE, INT8_TABLE, CODES_TABLE = range(5)  # that embeddings are read from


def _record(integers: str, reals: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in reals.split()]
    return np.dtype(fields, align=True)


OPERATION = _record(
    "code when wanted_only source source_stride target target_stride inputs outputs "
    "copies "  # how many of the target's rows there are for each of the step's: more than 1 among the experts
    "next_product "  # the index in the plan of the next LINEAR operation
    "weight bias margins table add "  # with `add`, the result is added to the target
    "multiply multiply_many "  # the routines for this weight's format: for any rows, and for AMX_ROWS or more
    "depth strip_bytes "  # its inputs with padding, and the size of a strip
    "rounded rounded_stride group_stride group_inputs row_bits rotated "  # the rows as integers, for formats of those
    "prunable "  # in the last layer: this many strips, or all tasks, are of use only to wanted rows
    "activation gated centered by_position "
    "gains "  # for each output, a float32 that multiplies its activation
    "layer_offset window query_norm key_norm rotary rotated_dim "
    "first_head rates rates_stride decay delta_norm "  # `weight` is a delta net's convolution
    "one_gate "  # for a whole row
    "experts active normalized counts "
    "choices shares places "  # for each row and choice: the expert, its weight, and where it is among the grouped rows
    "origins "  # for each row that PICK writes, the one that it reads
    "bands",  # their number, and then each one's expert, first row and rows. With them, `weight` is a table by expert.
    "gain",  # multiplies embeddings
)

STEP = _record(
    "rows wanted_rows pieces "
    "head "  # SCREENED or UNSCREENED
    "reaches "  # for each wanted row, a float32: how far below the best a logit can still be drawn
    "masks "  # for each wanted row, two int64s: the address and the length of its allowed tokens
    "tokens positions tables wanted runs piece_runs piece_parts "  # int32 arrays, as in flatten.py
    "part_tokens partials partial_bytes part_stride "  # attention's results, by part, row and head
    "int16_pages multiply_keys multiply_values "  # the KV's type, and the routines for it
    "spans span_rows span_tables settled settles saves state_blocks "  # as in flatten.py
    "line_bytes head_lines block_lines first_journal_line key_heads value_heads key_dim value_dim taps "  # of states
    "blocks cache block_bytes page_bytes keys_bytes heads kv_heads head_dim",
    "norm_eps attention_scale",
)

Record = Any  # one element of either table, as a kernel sees it


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def aligned_zeros(count: int, dtype: Any) -> NDArray[Any]:
    """Starts on a cache line, so that no vector straddles two."""
    size = count * np.dtype(dtype).itemsize
    spare = np.zeros(size + CACHE_LINE, np.uint8)
    skip = -address(spare) % CACHE_LINE
    return spare[skip : skip + size].view(dtype)
