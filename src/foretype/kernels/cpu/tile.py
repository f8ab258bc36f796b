"""The register tile: a few rows times one strip of 32 columns. Products and attention are both made of it.

A strip holds 32 values for each input, one input after another. In a bfloat16 strip columns j and j + 16 share a
32-bit lane, so that a shift and a mask widen them exactly. Each output is one chain of multiply-adds in input order,
whichever tile its row falls in: that is why an answer does not depend on the batch.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from foretype.kernels.cpu.native import call_llvm, kernel, pointer, primitive
from foretype.kernels.cpu.vectors import LANES, emit_fma, emit_splat

STRIP = 2 * LANES
BFLOAT16, FLOAT16, FLOAT32 = range(3)

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
# The tallest tile whose sums stay in registers: 32 of 16 floats, 16 of 8, or NEON's 32 of 4.
_WIDE = "+avx512f" in _FEATURES
TILE_ROWS = 12 if _WIDE else 5 if "+avx" in _FEATURES else 6

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()


def _emit_weights(builder: Any, storage: int, line: Any, lane: int, lanes: int) -> list[Any]:
    """Columns lane..lane+lanes of one input, and the same columns of the strip's second half."""
    floats = ir.VectorType(_F32, lanes)

    def load(element: Any, offset: int) -> Any:
        kind = ir.VectorType(element, lanes)
        return builder.load(pointer(builder, builder.add(line, _I64(offset)), kind), align=2, typ=kind)

    if storage == BFLOAT16:
        pairs = load(_I32, 4 * lane)
        low = builder.shl(pairs, ir.Constant(pairs.type, [16] * lanes))
        high = builder.and_(pairs, ir.Constant(pairs.type, [-(1 << 16)] * lanes))
        return [builder.bitcast(low, floats), builder.bitcast(high, floats)]
    if storage == FLOAT16:
        return [builder.fpext(load(ir.HalfType(), 2 * column), floats) for column in (lane, lane + LANES)]
    return [load(_F32, 4 * column) for column in (lane, lane + LANES)]


def _emit_tile(builder: Any, storage: int, rows: int, lane: int, lanes: int, arguments: tuple[Any, ...]) -> None:
    x, x_stride, strip, depth, out, out_stride, accumulate, ahead = arguments
    floats = ir.VectorType(_F32, lanes)
    line_bytes = STRIP * (4 if storage == FLOAT32 else 2)

    def row_start(base: Any, stride: Any, row: int) -> Any:
        return builder.add(base, builder.mul(stride, _I64(row)))

    targets = [
        pointer(builder, builder.add(row_start(out, out_stride, row), _I64(4 * column)), floats)
        for row in range(rows)
        for column in (lane, lane + LANES)
    ]
    sums = [cgutils.alloca_once(builder, floats) for _ in targets]
    for total in sums:
        builder.store(ir.Constant(floats, None), total)
    with builder.if_then(accumulate):
        for total, target in zip(sums, targets, strict=True):
            builder.store(builder.load(target, align=4, typ=floats), total)
    inputs = [pointer(builder, row_start(x, x_stride, row), _F32) for row in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        line = builder.add(strip, builder.mul(loop.index, _I64(line_bytes)))
        for offset in range(0, line_bytes, 64):
            upcoming = pointer(builder, builder.add(builder.add(line, ahead), _I64(offset)), ir.IntType(8))
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), upcoming, _I32(0), _I32(2), _I32(1))
        weights = _emit_weights(builder, storage, line, lane, lanes)
        for row in range(rows):
            value = emit_splat(builder, builder.load(builder.gep(inputs[row], [loop.index])), lanes)
            for total, weight in zip(sums[2 * row : 2 * row + 2], weights, strict=True):
                builder.store(emit_fma(builder, value, weight, builder.load(total)), total)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.load(total), target, align=4)


def _tile_for(storage: int) -> Any:
    @primitive(types.void, *[types.int64] * 7, types.boolean, types.int64)
    def tile(builder: Any, rows: Any, *arguments: Any) -> None:
        builder.function.attributes.add("noinline")  # one copy of each loop is enough, and compiles far sooner
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(_I64(height), case)
            builder.position_at_end(case)
            lanes = LANES if _WIDE or height <= 2 else LANES // 2
            for lane in range(0, LANES, lanes):
                _emit_tile(builder, storage, height, lane, lanes, arguments)
            builder.branch(done)
        builder.position_at_end(done)

    @kernel
    def multiply(
        rows: int, x: int, x_stride: int, strip: int, depth: int, out: int, out_stride: int, add: bool, ahead: int
    ) -> None:
        """out (+)= x @ strip for any number of rows. Prefetches `ahead` bytes past each line that it reads."""
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        row = 0
        for left in range(tiles, 0, -1):
            height = (rows - row) // left
            tile(height, x + row * x_stride, x_stride, strip, depth, out + row * out_stride, out_stride, add, ahead)
            row += height

    return multiply


multiply_bfloat16, multiply_float16, multiply_float32 = map(_tile_for, (BFLOAT16, FLOAT16, FLOAT32))
