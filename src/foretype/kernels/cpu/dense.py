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
_WIDTH_BYTES = 4 * STRIP  # the width of a strip as float32s: one row of its sums, its bias or its scales
SCRATCH_BYTES = BAND_ROWS * _WIDTH_BYTES
INT16_PEAK = 32_000
INT16_BUDGET = 16_000_000  # the limit on the sum of a row's magnitudes, so that 127 times that sum fits an int32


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
def _strip_lines(op: Record) -> int:
    return (op.inputs + 1) // 2 if op.storage == INT8 else op.inputs


@kernel
def embed(op: Record, step: Record, row: int) -> None:
    """Reads one column of a packed matrix, so that a tied output head needs no second copy."""
    index = ints(step.positions if op.by_position else step.tokens)[row]
    first = index // STRIP * _strip_lines(op) * STRIP  # the first element of the strip that has this column
    column = index % STRIP
    target = floats(op.target + row * op.target_stride)
    for i in range(op.inputs):
        line = first + i * STRIP
        if op.storage == BFLOAT16:
            place = column % LANES * 2 + column // LANES  # columns j and j + 16 lie side by side
            value = _read_bfloat16(op.weight + 2 * (line + place))
        elif op.storage == FLOAT16:
            value = _read_float16(op.weight + 2 * (line + column))
        elif op.storage == INT8:
            pair = op.weight + 2 * (first + i // 2 * STRIP + column)  # two inputs lie side by side
            value = _read_int8(pair + i % 2) * floats(op.scales)[index]
        else:
            value = floats(op.weight)[line + column]
        target[i] = target[i] + value if op.add else value


@kernel
def norm(op: Record, step: Record, row: int) -> None:
    source = op.source + row * op.source_stride
    target = op.target + row * op.target_stride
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
    """Writes a row's step size as a float32 and, one vector further on, the row as int16 multiples of that step.

    The step is the smallest with which no sum of products can overflow.
    """
    source = op.source + row * op.source_stride
    target = op.target + row * op.target_stride
    largest = splat(1e-20)
    total = splat(0)
    for i in range(0, 4 * op.inputs, VECTOR_BYTES):
        size = maximum(load(source + i), splat(0) - load(source + i))
        largest = maximum(size, largest)
        total = total + size
    step = np.float32(max(lane_max(largest) / INT16_PEAK, lane_sum(total) / INT16_BUDGET))
    floats(target)[0] = step
    for i in range(0, op.inputs, LANES):
        store_int16(target + VECTOR_BYTES + 2 * i, load(source + 4 * i) * splat(1 / step))


@kernel
def linear_tasks(op: Record, rows: int) -> int:
    bands = (rows + BAND_ROWS - 1) // BAND_ROWS
    return bands * (op.outputs // STRIP)


@kernel
def strip_of(op: Record, task: int) -> int:
    """The address of the weights that a task reads."""
    strip_bytes = _strip_lines(op) * STRIP * (4 if op.storage == FLOAT32 else 2)
    return op.weight + task % (op.outputs // STRIP) * strip_bytes


@kernel
def band_and_strip(op: Record, rows: int, task: int) -> tuple[int, int, int]:
    """A task's first row, its number of rows, and the strip that they are multiplied by."""
    band, strip = divmod(task, op.outputs // STRIP)
    bands = (rows + BAND_ROWS - 1) // BAND_ROWS
    first = band * rows // bands
    end = (band + 1) * rows // bands
    return first, end - first, strip


@inlined
def multiply_strip(op: Record, first: int, count: int, strip: int, scratch: int, ahead: int) -> None:
    x = op.source + first * op.source_stride
    weights = strip_of(op, strip)
    if op.storage == BFLOAT16:
        multiply_bfloat16(count, x, op.source_stride, weights, op.inputs, scratch, _WIDTH_BYTES, False, ahead)
    elif op.storage == FLOAT16:
        multiply_float16(count, x, op.source_stride, weights, op.inputs, scratch, _WIDTH_BYTES, False, ahead)
    elif op.storage == INT8:
        values = x + VECTOR_BYTES  # after the step size
        multiply_int8(count, values, op.source_stride, weights, _strip_lines(op), scratch, _WIDTH_BYTES, False, ahead)
    else:
        multiply_float32(count, x, op.source_stride, weights, op.inputs, scratch, _WIDTH_BYTES, False, ahead)


@kernel
def write_strip(op: Record, first: int, count: int, strip: int, scratch: int) -> None:
    """Moves the sums to the target, with bias, activation and residual applied on the way."""
    x = op.source + first * op.source_stride
    for row in range(count):
        sums = scratch + row * _WIDTH_BYTES
        low, high = load(sums), load(sums + VECTOR_BYTES)
        if op.storage == INT8:
            step = splat(floats(x + row * op.source_stride)[0])
            scales = op.scales + strip * _WIDTH_BYTES
            low, high = low * step * load(scales), high * step * load(scales + VECTOR_BYTES)
        if op.bias:
            bias = op.bias + strip * _WIDTH_BYTES
            low, high = low + load(bias), high + load(bias + VECTOR_BYTES)
        target = op.target + (first + row) * op.target_stride
        if op.gated:  # the strip holds 16 gates and the 16 values that they gate
            store(target + strip * VECTOR_BYTES, _activate(low, op.activation) * high)
            continue
        target += strip * _WIDTH_BYTES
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
