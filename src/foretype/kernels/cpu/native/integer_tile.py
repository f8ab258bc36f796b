"""The integer register tile: a few rows times one group of a strip. formats.py has the layouts.

A group's sums are exact. Each is then scaled and added to its output in float32, in the order of the groups.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from foretype.kernels.cpu import formats
from foretype.kernels.cpu.formats import (
    HEADER_BYTES,
    INT16,
    LANES,
    SCALES_BYTES,
    TURN_BYTES,
    VECTOR_BYTES,
    Format,
)
from foretype.kernels.cpu.layout import BAND_ROWS, INT16_VALUES_STRIP, SCORE_STRIDE, SUMS_STRIDE
from foretype.kernels.cpu.native.dots import REGISTER, TILE_ROWS, WIDE, emit_dot
from foretype.kernels.cpu.native.primitives import (
    emit_load,
    emit_prefetch,
    longs,
    pointer,
    primitive,
    rolled_loop,
)
from foretype.kernels.cpu.native.unpacking import emit_turn, memory_for_unpacked, unpacked_format, unpacker
from foretype.kernels.cpu.native.vectors import emit_fma, emit_splat, splat, store
from foretype.kernels.cpu.processor import this_processor
from foretype.kernels.cpu.records import CACHE_LINE
from foretype.kv import BLOCK_TOKENS

# How many places are prefetched side by side. Zen 3 reads four streams faster than one, and Zen 5 a sixth slower.
_STREAMS = 1 if this_processor().name == "znver5" else 4
_VALUES_TURNS = INT16_VALUES_STRIP // TURN_BYTES
_TILES_WORTH_UNPACKING = 5  # of INT11 and INT4

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_INTS, _FLOATS = ir.VectorType(_I32, REGISTER), ir.VectorType(_F32, REGISTER)


class _Tile:
    """Emits one pass over a strip. It computes `rows` rows of the vectors that begin at `columns`."""

    def __init__(self, builder: Any, kind: Format, rows: int, columns: list[int], x: Any, pace: Any) -> None:
        self._builder, self._kind, self._rows, self._columns, self._x = builder, kind, rows, columns, x
        self.pace = pace  # the bytes from one prefetch to the next in its stream
        self._sums: dict[tuple[int, int], Any] = {}  # by row and column
        for row in range(rows):
            start = self._spread(x, row, 4, _I32) if kind.row_bits == 8 else ir.Constant(_INTS, None)
            self._sums |= {(row, column): cgutils.alloca_once_value(builder, start) for column in columns}

    def add_turns(self, first_turn: Any, weights: Any, turns: Any, ahead: Any, gap: Any) -> None:
        """Meanwhile it prefetches streams that begin at `ahead`, `gap` bytes apart."""
        builder, kind = self._builder, self._kind
        fetches = _STREAMS * -(-kind.turn_bytes // (_STREAMS * CACHE_LINE))
        with rolled_loop(builder, _I64(0), turns) as turn:
            line = _advance(builder, weights, turn, kind.turn_bytes)
            x = _advance(builder, self._x, builder.add(first_turn, turn), 4 * kind.turn_lanes)
            fetched = builder.add(ahead, builder.mul(turn, self.pace))
            for lane, vectors in enumerate(emit_turn(builder, kind, line, self._columns)):
                for fetch in range(lane * fetches // kind.turn_lanes, (lane + 1) * fetches // kind.turn_lanes):
                    within, stream = divmod(fetch, _STREAMS)
                    start = builder.add(fetched, _I64(within * CACHE_LINE))
                    emit_prefetch(builder, _advance(builder, start, gap, stream))
                for row in range(self._rows):
                    inputs = self._spread(x, row, HEADER_BYTES + 4 * lane, _I32)
                    for column, vector in vectors.items():
                        total = self._sums[row, column]
                        builder.store(emit_dot(builder, kind.row_bits, builder.load(total), vector, inputs), total)

    def write(self, out: Any, out_stride: Any, scales: Any | None, accumulates: bool) -> None:
        """With `accumulates`, each row's sums are multiplied by its step size too, and added to what is there."""
        builder = self._builder
        for (row, column), total in self._sums.items():
            target = _advance(builder, out, out_stride, row)
            value = builder.sitofp(builder.load(total), _FLOATS)
            if scales is not None:
                value = builder.fmul(value, emit_load(builder, scales, 4 * column, _FLOATS))
            if accumulates:
                step = self._spread(self._x, row, 0, _F32)
                value = emit_fma(builder, value, step, emit_load(builder, target, 4 * column, _FLOATS))
            builder.store(value, pointer(builder, builder.add(target, _I64(4 * column)), _FLOATS), align=4)

    def _spread(self, x: Any, row: int, offset: int, element: Any) -> Any:
        value = emit_load(self._builder, x, row * self._kind.row_stride + offset, element)
        return emit_splat(self._builder, value, REGISTER)


def _advance(builder: Any, base: Any, count: Any, times: int) -> Any:
    return builder.add(base, builder.mul(count, _I64(times)))


def _tallest(kind: Format) -> int:
    if kind.code_bits:  # their factors and masks take most of AVX2's registers
        return TILE_ROWS if WIDE else 3
    return TILE_ROWS - 1 if kind.row_bits == 8 and not WIDE else TILE_ROWS  # AVX2 needs a register for a constant


def _most_rows_packed(kind: Format) -> int:
    """For more rows, a group is unpacked once instead of in every tile."""
    if kind.code_bits:
        return _tallest(kind)
    # AVX-512's tiles are tall enough to share that work, and INT8_BY_16 is widened for less than a copy costs.
    if not WIDE and kind in (formats.INT11, formats.INT4):
        return (_TILES_WORTH_UNPACKING - 1) * _tallest(kind)
    return BAND_ROWS


def _tiles(builder: Any, kind: Format, rows: Any, x: Any, pace: Any) -> Iterator[tuple[int, _Tile]]:
    """Emits a branch for each number of rows. Gives each of its passes, with the number of passes before it."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    halves = [[lane, lane + LANES] for lane in range(0, LANES, REGISTER)]
    for height in range(1, _tallest(kind) + 1):
        case = builder.append_basic_block()
        switch.add_case(_I64(height), case)
        builder.position_at_end(case)
        passes = [[column for half in halves for column in half]] if height <= 2 and not kind.code_bits else halves
        pace_of_pass = builder.udiv(builder.add(pace, _I64(len(passes) - 1)), _I64(len(passes)))
        for index, columns in enumerate(passes):
            yield index, _Tile(builder, kind, height, columns, x, pace_of_pass)
        builder.branch(done)
    builder.position_at_end(done)


def _group_tile(kind: Format, out_stride: int, accumulates: bool) -> Any:
    @primitive(types.void, *[types.int64] * 8)
    def tile(
        builder: Any, rows: Any, x: Any, group: Any, turns: Any, out: Any, ahead: Any, pace: Any, gap: Any
    ) -> None:
        for earlier, each in _tiles(builder, kind, rows, x, pace):
            fetched = _advance(builder, ahead, builder.mul(turns, each.pace), earlier)
            each.add_turns(_I64(0), builder.add(group, _I64(SCALES_BYTES)), turns, fetched, gap)
            each.write(out, _I64(out_stride), group, accumulates)

    return tile


def multiplier(kind: Format) -> Callable[..., int]:
    unpacked_kind, most_rows_packed = unpacked_format(kind), _most_rows_packed(kind)
    may_unpack = most_rows_packed < BAND_ROWS
    tile = _group_tile(kind, SUMS_STRIDE, accumulates=True)
    unpacked_tile = _group_tile(unpacked_kind, SUMS_STRIDE, accumulates=True) if may_unpack else tile
    unpack, memory_for_group = unpacker(kind), memory_for_unpacked(kind)
    tallest_packed, tallest_unpacked = _tallest(kind), _tallest(unpacked_kind)
    row_stride, turn_inputs, turn_bytes = kind.row_stride, kind.turn_inputs, kind.turn_bytes
    group_turns, unpacked_turn_inputs = kind.group_inputs // turn_inputs, unpacked_kind.turn_inputs

    def multiply(rows: int, x: int, group_stride: int, strip: int, depth: int, out: int, upcoming: int) -> int:
        """out = x @ strip. Meanwhile it fetches a strip's worth of memory from `upcoming`, at an even pace."""
        for offset in range(0, rows * SUMS_STRIDE, VECTOR_BYTES):
            store(out + offset, splat(0))
        unpacks, unpacked = may_unpack and rows > most_rows_packed, memory_for_group()
        tallest = tallest_unpacked if unpacks else tallest_packed
        tiles = (rows + tallest - 1) // tallest
        height, taller_tiles = divmod(rows, tiles)
        tile_inputs = unpacked_turn_inputs if unpacks else turn_inputs  # of one turn of a tile's loop
        all_turns = depth // turn_inputs
        gap = (all_turns * turn_bytes + (all_turns + group_turns - 1) // group_turns * SCALES_BYTES) // _STREAMS
        pace = (gap - 1) // (tiles * (depth // tile_inputs)) + 1
        for first_turn in range(0, all_turns, group_turns):
            turns = min(group_turns, all_turns - first_turn)
            tile_turns = turns
            if unpacks:
                unpack(strip, turns, unpacked)
                tile_turns = (turns * turn_inputs + unpacked_turn_inputs - 1) // unpacked_turn_inputs
            row = 0
            for index in range(tiles):
                count = height + (index < taller_tiles)
                inputs, sums = x + row * row_stride, out + row * SUMS_STRIDE
                if unpacks:
                    unpacked_tile(count, inputs, unpacked, tile_turns, sums, upcoming, pace, gap)
                else:
                    tile(count, inputs, strip, tile_turns, sums, upcoming, pace, gap)
                upcoming += tile_turns * pace
                row += count
            x += group_stride
            strip += SCALES_BYTES + turns * turn_bytes
        return 0

    return multiply


_keys_tile = _group_tile(INT16, SCORE_STRIDE, accumulates=False)
_ROW_STRIDE, _TURN_INPUTS = INT16.row_stride, INT16.turn_inputs


def multiply_keys(
    rows: int, queries: int, pages: int, page_count: int, dim: int, scores: int, values_bytes: int
) -> int:
    """Scores a table of pages, in units of each query's step size. Meanwhile it fetches their values."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    height, taller_tiles = divmod(rows, tiles)
    turns = (dim + _TURN_INPUTS - 1) // _TURN_INPUTS
    gap = values_bytes // _STREAMS
    pace = (gap - 1) // (tiles * turns) + 1
    for block in range(page_count):
        page = longs(pages)[block]
        upcoming = page + SCALES_BYTES + turns * TURN_BYTES
        row = 0
        for index in range(tiles):
            count = height + (index < taller_tiles)
            out = scores + row * SCORE_STRIDE + 4 * BLOCK_TOKENS * block
            _keys_tile(count, queries + row * _ROW_STRIDE, page, turns, out, upcoming + index * turns * pace, pace, gap)
            row += count
    return 0


@primitive(types.void, *[types.int64] * 11)
def _values_tile(builder: Any, rows: Any, x: Any, pages: Any, page_count: Any, offset: Any, *rest: Any) -> None:
    """One group here is the same strip of several pages."""
    out, out_stride, upcoming_pages, upcoming_offset, pace, gap = rest

    def entry(table: Any, index: Any, plus: Any) -> Any:
        return builder.add(builder.load(builder.gep(pointer(builder, table, _I64), [index])), plus)

    for earlier, each in _tiles(builder, INT16, rows, x, pace):
        fetched = _advance(builder, upcoming_offset, each.pace, earlier * _VALUES_TURNS)
        with rolled_loop(builder, _I64(0), page_count) as block:
            first_turn = builder.mul(block, _I64(_VALUES_TURNS))
            ahead = entry(upcoming_pages, block, fetched)
            each.add_turns(first_turn, entry(pages, block, offset), _I64(_VALUES_TURNS), ahead, gap)
        each.write(out, out_stride, None, accumulates=True)


def multiply_values(
    rows: int, weights: int, pages: int, page_count: int, keys_bytes: int, sums: int, stride: int, upcoming_pages: int
) -> int:
    """Adds the weighted values of a table of pages to `sums`. Meanwhile it fetches the keys of another table."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    height, taller_tiles = divmod(rows, tiles)
    strips = stride // SUMS_STRIDE
    gap = keys_bytes // (_STREAMS * strips)
    pace = (gap - 1) // (tiles * _VALUES_TURNS) + 1
    for strip in range(strips):
        offset = keys_bytes + SCALES_BYTES + strip * INT16_VALUES_STRIP
        row = 0
        for index in range(tiles):
            count = height + (index < taller_tiles)
            x, out = weights + row * _ROW_STRIDE, sums + row * stride + strip * SUMS_STRIDE
            ahead = strip * _STREAMS * gap + index * _VALUES_TURNS * pace
            _values_tile(count, x, pages, page_count, offset, out, stride, upcoming_pages, ahead, pace, gap)
            row += count
    return 0
