"""The kernels that treat each row alone: embedding, norms and matrix products.

Rows are padded with zeros to whole strips, and so are weights, so no loop has a ragged end.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from foretype.kernels.cpu.native import floats, inlined, ints, kernel, pointer, primitive
from foretype.kernels.cpu.records import NO_ACTIVATION, SILU, Record
from foretype.kernels.cpu.tile import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    STRIP,
    multiply_bfloat16,
    multiply_float16,
    multiply_float32,
    multiply_int8,
)
from foretype.kernels.cpu.vectors import (
    LANES,
    VECTOR_BYTES,
    fma,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_int16,
    times_sigmoid,
)

BAND_ROWS = 96  # rows multiplied by one strip after another; they stay in the L2 cache meanwhile
SCRATCH_BYTES = BAND_ROWS * STRIP * 4
INT16_PEAK = 32_000
INT16_BUDGET = 16_000_000  # a row's magnitudes may add up to this: times 127, with rounding, it fits an int32


@primitive(types.float32, types.int64)
def _read_float16(builder: Any, address: Any) -> Any:
    return builder.fpext(builder.load(pointer(builder, address, ir.HalfType())), ir.FloatType())


@primitive(types.float32, types.int64)
def _read_bfloat16(builder: Any, address: Any) -> Any:
    bits = builder.zext(builder.load(pointer(builder, address, ir.IntType(16))), ir.IntType(32))
    return builder.bitcast(builder.shl(bits, ir.IntType(32)(16)), ir.FloatType())


@primitive(types.float32, types.int64)
def _read_int8(builder: Any, address: Any) -> Any:
    return builder.sitofp(builder.load(pointer(builder, address, ir.IntType(8))), ir.FloatType())


@kernel
def _lines(op: Record) -> int:
    """Of one strip."""
    return (op.inputs + 1) // 2 if op.storage == INT8 else op.inputs


@kernel
def embed(op: Record, step: Record, row: int) -> None:
    """Reads one column of a packed matrix, so that a tied output head needs no second copy."""
    index = ints(step.positions if op.by_position else step.tokens)[row]
    first, column = index // STRIP * _lines(op) * STRIP, index % STRIP
    target = floats(op.target + row * op.target_stride)
    for i in range(op.inputs):
        line = first + i * STRIP
        if op.storage == BFLOAT16:
            value = _read_bfloat16(op.weight + 2 * (line + column % LANES * 2 + column // LANES))
        elif op.storage == FLOAT16:
            value = _read_float16(op.weight + 2 * (line + column))
        elif op.storage == INT8:
            value = _read_int8(op.weight + 2 * (first + i // 2 * STRIP + column) + i % 2) * floats(op.scales)[index]
        else:
            value = floats(op.weight)[line + column]
        target[i] = target[i] + value if op.add else value


@kernel
def norm(op: Record, step: Record, row: int) -> None:
    source, target = op.source + row * op.source_stride, op.target + row * op.target_stride
    mean = splat(0)
    if op.centered:
        for i in range(0, op.inputs, LANES):
            mean = mean + load(source + 4 * i)
        mean = splat(lane_sum(mean) / op.inputs)
    squares = splat(0)
    for i in range(0, op.inputs, LANES):
        deviation = keep_lanes(load(source + 4 * i) - mean, 0, op.inputs - i, 0)
        squares = fma(deviation, deviation, squares)
    scale = splat(1 / np.sqrt(lane_sum(squares) / op.inputs + step.norm_eps))
    for i in range(0, 4 * op.inputs, VECTOR_BYTES):
        value = (load(source + i) - mean) * scale * load(op.weight + i)
        store(target + i, value + load(op.bias + i) if op.bias else value)


@kernel
def pick(op: Record, step: Record, row: int) -> None:
    source = op.source + ints(step.wanted)[row] * op.source_stride
    for i in range(0, 4 * op.inputs, VECTOR_BYTES):
        store(op.target + row * op.target_stride + i, load(source + i))


@kernel
def quantize(op: Record, row: int) -> None:
    """A row as its step size, and a line later, int16s: as fine as they can be with no sum able to overflow."""
    source, target = op.source + row * op.source_stride, op.target + row * op.target_stride
    largest, total = splat(1e-20), splat(0)
    for i in range(0, 4 * op.inputs, VECTOR_BYTES):
        size = maximum(load(source + i), splat(0) - load(source + i))
        largest, total = maximum(size, largest), total + size
    step = np.float32(max(lane_max(largest) / INT16_PEAK, lane_sum(total) / INT16_BUDGET))
    floats(target)[0] = step
    for i in range(0, op.inputs, LANES):
        store_int16(target + VECTOR_BYTES + 2 * i, load(source + 4 * i) * splat(1 / step))


@kernel
def linear_tasks(op: Record, rows: int) -> int:
    return (rows + BAND_ROWS - 1) // BAND_ROWS * (op.outputs // STRIP)


@kernel
def strip_of(op: Record, task: int) -> int:
    strip_bytes = _lines(op) * STRIP * (4 if op.storage == FLOAT32 else 2)
    return op.weight + task % (op.outputs // STRIP) * strip_bytes


@kernel
def band_and_strip(op: Record, rows: int, task: int) -> tuple[int, int, int]:
    """A task's first row, its number of rows, and the strip that they are multiplied by."""
    band, strip = divmod(task, op.outputs // STRIP)
    bands = (rows + BAND_ROWS - 1) // BAND_ROWS
    first = band * rows // bands
    return first, (band + 1) * rows // bands - first, strip


@inlined
def multiply_strip(op: Record, first: int, count: int, strip: int, scratch: int, ahead: int) -> None:
    x, weights = op.source + first * op.source_stride, strip_of(op, strip)
    if op.storage == BFLOAT16:
        multiply_bfloat16(count, x, op.source_stride, weights, op.inputs, scratch, 4 * STRIP, False, ahead)
    elif op.storage == FLOAT16:
        multiply_float16(count, x, op.source_stride, weights, op.inputs, scratch, 4 * STRIP, False, ahead)
    elif op.storage == INT8:
        multiply_int8(count, x + VECTOR_BYTES, op.source_stride, weights, _lines(op), scratch, 4 * STRIP, False, ahead)
    else:
        multiply_float32(count, x, op.source_stride, weights, op.inputs, scratch, 4 * STRIP, False, ahead)


@kernel
def write_strip(op: Record, first: int, count: int, strip: int, scratch: int) -> None:
    """Moves the sums to the target, with bias, activation and residual applied on the way."""
    x = op.source + first * op.source_stride
    for row in range(count):
        low, high = load(scratch + row * 4 * STRIP), load(scratch + row * 4 * STRIP + VECTOR_BYTES)
        if op.storage == INT8:
            step, scales = splat(floats(x + row * op.source_stride)[0]), op.scales + strip * 4 * STRIP
            low, high = low * step * load(scales), high * step * load(scales + VECTOR_BYTES)
        if op.bias:
            bias = op.bias + strip * 4 * STRIP
            low, high = low + load(bias), high + load(bias + VECTOR_BYTES)
        target = op.target + (first + row) * op.target_stride
        if op.gated:  # the strip holds 16 gates and the 16 values that they gate
            store(target + strip * VECTOR_BYTES, _activate(low, op.activation) * high)
            continue
        target += strip * 4 * STRIP
        if op.activation != NO_ACTIVATION:
            low, high = _activate(low, op.activation), _activate(high, op.activation)
        if op.add:
            low, high = low + load(target), high + load(target + VECTOR_BYTES)
        store(target, low)
        store(target + VECTOR_BYTES, high)


@kernel
def _activate(x: Any, activation: int) -> Any:
    if activation == SILU:
        return times_sigmoid(x, x)
    # GELU's tanh form, as (1 + tanh u) / 2 = sigmoid 2u.
    return times_sigmoid(x, splat(2 * np.sqrt(2 / np.pi)) * fma(splat(0.044715) * x * x, x, x))
