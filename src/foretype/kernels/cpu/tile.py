"""The register tile: a few rows times one strip of 32 columns. Products and attention are both made of it.

A strip holds 32 values for each input, one input after another. In a bfloat16 strip columns j and j + 16 share a
32-bit lane, so that a shift and a mask widen them exactly. Each output is one chain of multiply-adds in input order,
whichever tile its row falls in: that is why an answer does not depend on the batch.

An int8 strip holds two inputs to a line, and is multiplied by rows of int16. Its sums are exact, and take fewer cycles.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from foretype.kernels.cpu.native import call_llvm, emit_prefetch, kernel, pointer, primitive, rolled_loop
from foretype.kernels.cpu.records import CACHE_LINE
from foretype.kernels.cpu.vectors import LANES, emit_fma, emit_splat

STRIP = 2 * LANES
BFLOAT16, FLOAT16, FLOAT32, INT8 = range(4)

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
_WIDE = "+avx512bw" in _FEATURES
_REGISTER = LANES if _WIDE else LANES // 2
# The tallest tile whose sums stay in registers. AVX-512 has 32 of 16 floats, AVX2 16 of 8, and NEON 32 of 4.
TILE_ROWS = 12 if _WIDE else 6
# How many places in a strip are prefetched side by side: memory serves four streams faster than one. That needs an
# unrolled loop, which makes LLVM spill the int8 tile's sums. Attention's float32 pages are too small to gain from it.
_STREAMS = {BFLOAT16: 4, FLOAT16: 4, FLOAT32: 1, INT8: 1}

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def _emit_weights(builder: Any, storage: int, line: Any, lane: int, lanes: int) -> list[Any]:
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
    if storage == INT8:
        pairs = [load(ir.IntType(8), 2 * column, 2 * lanes) for column in (lane, lane + LANES)]
        return [builder.sext(each, ir.VectorType(_I16, 2 * lanes)) for each in pairs]
    if storage == FLOAT16:
        return [builder.fpext(load(ir.HalfType(), 2 * column), floats) for column in (lane, lane + LANES)]
    return [load(_F32, 4 * column) for column in (lane, lane + LANES)]


def _emit_pair_products(builder: Any, pair: Any, weights: Any, total: Any) -> Any:
    """In each lane, total plus two int16 inputs times their two weights."""
    inputs = builder.bitcast(pair, weights.type)
    lanes = total.type.count
    if _WIDE and "+avx512vnni" in _FEATURES:  # as assembly, since LLVM splits its own form into two instructions
        binding.initialize_native_asmparser()
        signature = ir.FunctionType(total.type, [total.type] * 3)
        operands = [total, pair, builder.bitcast(weights, total.type)]
        return builder.asm(signature, "vpdpwssd $3, $2, $0", "=v,0,v,v", operands, side_effect=False)
    if "+avx2" in _FEATURES:
        name = "llvm.x86.avx512.pmaddw.d.512" if lanes == LANES else "llvm.x86.avx2.pmadd.wd"
        return builder.add(total, call_llvm(builder, name, total.type, inputs, weights))
    wide = ir.VectorType(_I32, 2 * lanes)
    products = builder.mul(builder.sext(inputs, wide), builder.sext(weights, wide))
    for first in (0, 1):
        every_other = ir.Constant(total.type, list(range(first, 2 * lanes, 2)))
        total = builder.add(total, builder.shuffle_vector(products, products, every_other))
    return total


def _line_bytes(storage: int) -> int:
    return STRIP * (4 if storage == FLOAT32 else 2)


def _emit_tile(builder: Any, storage: int, rows: int, parts: list[int], arguments: tuple[Any, ...]) -> None:
    """`parts` are the first lanes of the vectors that this pass over the strip computes."""
    x, x_stride, strip, depth, out, out_stride, accumulate, upcoming, pace = arguments
    element = _I32 if storage == INT8 else _F32
    multiply_add = _emit_pair_products if storage == INT8 else emit_fma
    floats = ir.VectorType(_F32, _REGISTER)
    kind = ir.VectorType(element, _REGISTER)
    line_bytes = _line_bytes(storage)

    def advance(base: Any, stride: Any, times: int) -> Any:
        return builder.add(base, builder.mul(stride, _I64(times)))

    def add_line(index: Any) -> None:
        line = builder.add(strip, builder.mul(index, _I64(line_bytes)))
        weights = [each for lane in parts for each in _emit_weights(builder, storage, line, lane, _REGISTER)]
        for row in range(rows):
            value = emit_splat(builder, builder.load(builder.gep(inputs[row], [index])), _REGISTER)
            for total, weight in zip(sums[len(weights) * row :], weights, strict=False):
                builder.store(multiply_add(builder, value, weight, builder.load(total)), total)

    targets = [
        pointer(builder, builder.add(advance(out, out_stride, row), _I64(4 * column)), floats)
        for row in range(rows)
        for lane in parts
        for column in (lane, lane + LANES)
    ]
    sums = [cgutils.alloca_once(builder, kind) for _ in targets]
    for total in sums:
        builder.store(ir.Constant(kind, None), total)
    if storage == FLOAT32:  # only attention adds to what is there
        with builder.if_then(accumulate):
            for total, target in zip(sums, targets, strict=True):
                builder.store(builder.load(target, align=4, typ=floats), total)
    inputs = [pointer(builder, advance(x, x_stride, row), element) for row in range(rows)]

    # A turn of the loop fetches as much as it reads, and at least one cache line of each stream.
    streams = _STREAMS[storage]
    read_bytes = line_bytes * len(parts) * _REGISTER // LANES  # of each line, by this pass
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
        result = builder.load(total)
        builder.store(builder.sitofp(result, floats) if storage == INT8 else result, target, align=4)


def _tile_for(storage: int) -> Any:
    stream_bytes = _line_bytes(storage) // _STREAMS[storage]  # for each line of the strip

    @primitive(types.void, *[types.int64] * 7, types.boolean, types.int64, types.int64)
    def tile(builder: Any, rows: Any, *arguments: Any) -> None:
        builder.function.attributes.add("noinline")  # one copy of each loop is enough, and compiles far sooner
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(_I64(height), case)
            builder.position_at_end(case)
            parts = list(range(0, LANES, _REGISTER))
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

    @kernel
    def multiply(
        rows: int, x: int, x_stride: int, strip: int, depth: int, out: int, out_stride: int, add: bool, upcoming: int
    ) -> None:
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

    return multiply


multiply_bfloat16 = _tile_for(BFLOAT16)
multiply_float16 = _tile_for(FLOAT16)
multiply_float32 = _tile_for(FLOAT32)
multiply_int8 = _tile_for(INT8)
