"""The float32 register tile, for `--precision exact`: a few rows times one strip. formats.py has the layouts.

Each output is one chain of multiply-adds in input order, whichever tile its row falls in: that is why an answer does
not depend on the batch.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from foretype.kernels.cpu.formats import BFLOAT16, FLOAT16, FLOAT32, LANES, Format
from foretype.kernels.cpu.native.dots import REGISTER, TILE_ROWS
from foretype.kernels.cpu.native.primitives import emit_prefetch, pointer, primitive, rolled_loop
from foretype.kernels.cpu.native.vectors import emit_fma, emit_splat
from foretype.kernels.cpu.records import CACHE_LINE

# How many places in a strip are prefetched side by side: memory serves four streams faster than one. Attention's
# float32 pages are too small to gain from it.
_STREAMS = {BFLOAT16: 4, FLOAT16: 4, FLOAT32: 1}

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()


def _emit_weights(builder: Any, storage: Format, line: Any, lane: int, lanes: int) -> list[Any]:
    """Columns lane..lane+lanes of one input, and the same columns of the strip's second half."""
    floats = ir.VectorType(_F32, lanes)

    def load(element: Any, offset: int, count: int = lanes) -> Any:
        kind = ir.VectorType(element, count)
        return builder.load(pointer(builder, builder.add(line, _I64(offset)), kind), align=2, typ=kind)

    if storage == BFLOAT16:
        pairs = load(_I32, 4 * lane)
        low = builder.shl(pairs, ir.Constant(pairs.type, [16] * lanes))
        high = builder.and_(pairs, ir.Constant(pairs.type, [-(1 << 16)] * lanes))
        return [builder.bitcast(low, floats), builder.bitcast(high, floats)]
    if storage == FLOAT16:
        return [builder.fpext(load(ir.HalfType(), 2 * column), floats) for column in (lane, lane + LANES)]
    return [load(_F32, 4 * column) for column in (lane, lane + LANES)]


def _emit_tile(builder: Any, storage: Format, rows: int, parts: list[int], arguments: tuple[Any, ...]) -> None:
    """`parts` are the first lanes of the vectors that this pass over the strip computes."""
    x, x_stride, strip, depth, out, out_stride, accumulate, upcoming, pace = arguments
    floats = ir.VectorType(_F32, REGISTER)
    line_bytes = storage.strip_bytes(1)

    def advance(base: Any, stride: Any, times: int) -> Any:
        return builder.add(base, builder.mul(stride, _I64(times)))

    def add_line(index: Any) -> None:
        line = builder.add(strip, builder.mul(index, _I64(line_bytes)))
        weights = [each for lane in parts for each in _emit_weights(builder, storage, line, lane, REGISTER)]
        for row in range(rows):
            value = emit_splat(builder, builder.load(builder.gep(inputs[row], [index])), REGISTER)
            for total, weight in zip(sums[len(weights) * row :], weights, strict=False):
                builder.store(emit_fma(builder, value, weight, builder.load(total)), total)

    targets = [
        pointer(builder, builder.add(advance(out, out_stride, row), _I64(4 * column)), floats)
        for row in range(rows)
        for lane in parts
        for column in (lane, lane + LANES)
    ]
    sums = [cgutils.alloca_once(builder, floats) for _ in targets]
    for total in sums:
        builder.store(ir.Constant(floats, None), total)
    if storage == FLOAT32:  # only attention adds to what is there
        with builder.if_then(accumulate):
            for total, target in zip(sums, targets, strict=True):
                builder.store(builder.load(target, align=4, typ=floats), total)
    inputs = [pointer(builder, advance(x, x_stride, row), _F32) for row in range(rows)]

    # A turn of the loop fetches as much as it reads, and at least one cache line of each stream.
    streams = _STREAMS[storage]
    read_bytes = line_bytes * len(parts) * REGISTER // LANES  # of each line, by this pass
    lines = max(streams * CACHE_LINE // read_bytes, 2)
    fetches = lines * read_bytes // CACHE_LINE
    turns = builder.udiv(depth, _I64(lines))
    stream_gap = builder.mul(depth, _I64(line_bytes // streams))
    with rolled_loop(builder, _I64(0), turns) as turn:
        ahead = advance(upcoming, builder.mul(turn, pace), fetches // streams)
        for line in range(lines):
            for fetch in range(line * fetches // lines, (line + 1) * fetches // lines):
                stream = advance(ahead, stream_gap, fetch % streams)
                emit_prefetch(builder, advance(stream, pace, fetch // streams))
            add_line(builder.add(builder.mul(turn, _I64(lines)), _I64(line)))
    with rolled_loop(builder, builder.mul(turns, _I64(lines)), depth) as index:
        add_line(index)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.load(total), target, align=4)


def multiplier(storage: Format) -> Callable[..., int]:
    stream_bytes = storage.strip_bytes(1) // _STREAMS[storage]  # for each line of the strip

    @primitive(types.void, *[types.int64] * 7, types.boolean, types.int64, types.int64)
    def tile(builder: Any, rows: Any, *arguments: Any) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(_I64(height), case)
            builder.position_at_end(case)
            parts = list(range(0, LANES, REGISTER))
            *common, upcoming, pace = arguments
            passes = [parts] if height <= 2 else [[part] for part in parts]
            _x, _x_stride, _strip, depth, *_ = common
            tile_bytes = builder.mul(builder.mul(pace, depth), _I64(stream_bytes))
            pass_bytes = builder.udiv(tile_bytes, _I64(CACHE_LINE * len(passes)))
            for together in passes:
                _emit_tile(builder, storage, height, together, (*common, upcoming, pace))
                upcoming = builder.add(upcoming, pass_bytes)
            builder.branch(done)
        builder.position_at_end(done)

    def multiply(
        rows: int, x: int, x_stride: int, strip: int, depth: int, out: int, upcoming: int, out_stride: int, add: int
    ) -> int:
        """out (+)= x @ strip for any number of rows.

        Meanwhile it fetches a strip's worth of memory from `upcoming`, at an even pace over all its passes. So
        reading and multiplying overlap, and a step costs the larger of the two and not their sum.
        """
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        pace = (CACHE_LINE + tiles - 1) // tiles  # bytes from one fetch to the next
        row = 0
        for index in range(tiles):
            height = (rows - row) // (tiles - index)
            ahead = upcoming + index * stream_bytes * depth // tiles
            tile_x = x + row * x_stride
            tile_out = out + row * out_stride
            tile(height, tile_x, x_stride, strip, depth, tile_out, out_stride, add, ahead, pace)
            row += height
        return 0

    return multiply
