"""The tiles of attention, for each architecture and size of head.

A tile's rows are a run's tokens times the query heads that share one KV head. A span that fits the narrow tile takes
it, and is bound by the reading of its context. Any longer span is cut into runs for the wide tile, since each run reads
the whole context again.
"""

from typing import NamedTuple

from foretype.kernels.torch_model import TorchModel
from foretype.model.config import ModelConfig

_LEAST_SIDE = 16  # of a product on the matrix units
_PLAIN_TILE_BYTES = 16 << 10  # of keys


class Tile(NamedTuple):
    tokens: int  # the most in a run
    rows: int
    keys: int  # that a program scores at a time
    warps: int
    stages: int  # of Triton's pipeline. Block numbers are loaded ahead of their keys, so 5 keep two tiles in flight.
    programs: int  # that the card runs at once
    registers: int | None = None  # the most for a thread, where the assembler is not left to choose


class Tiles(NamedTuple):
    narrow: Tile
    wide: Tile


class _Shape(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    blocks_on_sm: int
    registers: int | None = None


# The narrow and the wide shape in 16 bits, by the size of a head. They were chosen from the machine code, and not by
# timing: none spills, and each fits 99 KiB of shared memory. With at least as many rows as a head has numbers, each
# warp has rows of its own, and a tile of keys takes 2 barriers, not 9. 256 rows would halve the reads of a long tail,
# but save few instructions there, and take twice as many for the far more common tails that do not fill 128.
_SHAPES = {
    64: (_Shape(32, 64, 4, 5, 2), _Shape(128, 64, 8, 5, 1)),
    128: (_Shape(32, 32, 4, 5, 2), _Shape(128, 32, 8, 5, 1)),
    256: (_Shape(32, 32, 8, 5, 1), _Shape(64, 32, 8, 3, 1)),
}
# Hopper has more shared memory, and its matrix units read their operands from there and not from registers.
_WIDE_ON_HOPPER = {128: _Shape(128, 64, 8, 5, 1), 256: _Shape(128, 32, 8, 5, 1)}
# Where widening FP8 keys has no instruction it is most of the work, and warps with their own rows would each repeat it.
_WIDE_FOR_EMULATED_FP8 = {128: _Shape(64, 32, 4, 5, 2)}


def choose_tiles(model: TorchModel) -> Tiles:
    group = model.config.heads // model.config.kv_heads

    def tile(shape: _Shape) -> Tile:
        rows = max(shape.rows, _power_of_two(group))
        programs = shape.blocks_on_sm * model.card.multiprocessors
        return Tile(rows // group, rows, shape.keys, shape.warps, shape.stages, programs, shape.registers)

    return Tiles(*map(tile, _shapes(model)))


def _shapes(model: TorchModel) -> tuple[_Shape, _Shape]:
    dim = max(padded_dim(model.config), min(_SHAPES))
    if model.dtype.itemsize != 2 or dim not in _SHAPES:  # these need only fit shared memory
        keys = max(_PLAIN_TILE_BYTES // (dim * model.dtype.itemsize), _LEAST_SIDE)
        return _Shape(16, keys, 4, 1, 2), _Shape(32, keys, 8, 1, 1)
    narrow, wide = _SHAPES[dim]
    if model.card.architecture == 90:
        return narrow, _WIDE_ON_HOPPER.get(dim, wide)
    if dim == 256:  # the assembler would spill to leave room for a second program, which shared memory does not hold
        narrow = narrow._replace(registers=255)
    if model.fp8_kv and not model.has_fp8:
        wide = _WIDE_FOR_EMULATED_FP8.get(dim, wide)
    return narrow, wide


def padded_dim(config: ModelConfig) -> int:
    return max(_power_of_two(config.head_dim), _LEAST_SIDE)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
