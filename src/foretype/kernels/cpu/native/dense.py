"""The kernels that treat each row alone: embedding, norms, gates and matrix products.

Rows are padded with zeros to whole strips, and so are weights, so no loop has a ragged end.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from foretype.kernels.cpu.formats import INT8_BY_16, LANES, SCALES_BYTES, STRIP, VECTOR_BYTES
from foretype.kernels.cpu.layout import AMX_ROWS, BAND_ROWS, SUMS_STRIDE
from foretype.kernels.cpu.native.primitives import call, floats, ints, kernel, longs, pointer, primitive
from foretype.kernels.cpu.native.vectors import exp, fma, keep_lanes, lane_sum, load, maximum, quick_exp2, splat, store
from foretype.kernels.cpu.records import (
    BFLOAT16_TABLE,
    CODES_TABLE,
    FLOAT16_TABLE,
    GELU,
    GELU_TANH,
    INT8_TABLE,
    NO_ACTIVATION,
    SIGMOID,
    Record,
)

_GROUP_INPUTS = INT8_BY_16.group_inputs
_GROUP_BYTES = INT8_BY_16.strip_bytes(_GROUP_INPUTS)
# A polynomial in x ** 2, highest power first, fitted for |x| up to 6. With it, x * sigmoid(x * polynomial) is within
# 1e-7 of GELU, where the tanh form is off by up to 5e-4.
_GELU_SERIES = (3.61872824e-9, -2.6729381e-7, 7.94622759e-6, -1.10555892e-4, -6.59094928e-5, 0.0726678227, 1.59576899)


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
def embed(op: Record, step: Record, row: int) -> None:
    """Reads one column of a packed matrix, so that a tied output head needs no second copy."""
    index = ints(step.positions if op.by_position else step.tokens)[row]
    strip = op.weight + index // STRIP * op.strip_bytes
    column = index % STRIP
    target = floats(op.target + row * op.target_stride)
    if op.table == CODES_TABLE:
        call(op.multiply, strip, column, op.inputs, op.target + row * op.target_stride)
    for i in range(op.inputs):
        if op.table == CODES_TABLE:
            value = target[i]
        elif op.table == BFLOAT16_TABLE:
            place = column % LANES * 2 + column // LANES  # columns j and j + 16 lie side by side
            value = _read_bfloat16(strip + 2 * (i * STRIP + place))
        elif op.table == FLOAT16_TABLE:
            value = _read_float16(strip + 2 * (i * STRIP + column))
        elif op.table == INT8_TABLE:
            group = strip + i // _GROUP_INPUTS * _GROUP_BYTES
            pair = group + SCALES_BYTES + 2 * (i % _GROUP_INPUTS // 2 * STRIP + column)  # two inputs lie side by side
            value = _read_int8(pair + i % 2) * floats(group)[column]
        else:
            value = floats(strip)[i * STRIP + column]
        value *= op.gain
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
    source = op.source + ints(op.origins if op.origins else step.wanted)[row] * op.source_stride
    for i in range(0, 4 * op.inputs, VECTOR_BYTES):
        store(op.target + row * op.target_stride + i, load(source + i))


@kernel
def gate(op: Record, row: int) -> None:
    logits, target = op.source + row * op.source_stride, op.target + row * op.target_stride
    for i in range(0, 4 * op.inputs, VECTOR_BYTES):
        logit = splat(floats(logits)[0]) if op.one_gate else load(logits + i)
        gated = load(target + i) / (splat(1) + exp(splat(0) - logit))
        store(target + i, gated if op.activation == SIGMOID else gated * logit)


@kernel
def linear_tasks(op: Record, rows: int) -> int:
    bands = ints(op.bands)[0] if op.bands else (rows + BAND_ROWS - 1) // BAND_ROWS
    return bands * (op.outputs // STRIP)


@kernel
def strip_of(op: Record, task: int) -> int:
    """The address of the weights that a task reads."""
    band, strip = divmod(task, op.outputs // STRIP)
    matrix = longs(op.weight)[ints(op.bands)[1 + 3 * band]] if op.bands else op.weight
    return matrix + strip * op.strip_bytes


@kernel
def band_and_strip(op: Record, rows: int, task: int) -> tuple[int, int, int]:
    """A task's first row, its number of rows, and the strip that they are multiplied by."""
    band, strip = divmod(task, op.outputs // STRIP)
    if op.bands:
        return ints(op.bands)[2 + 3 * band], ints(op.bands)[3 + 3 * band], strip
    bands = (rows + BAND_ROWS - 1) // BAND_ROWS
    first = band * rows // bands
    end = (band + 1) * rows // bands
    return first, end - first, strip


@kernel
def multiply_strip(op: Record, first: int, count: int, task: int, scratch: int, ahead: int) -> None:
    weights = strip_of(op, task)
    if op.rounded:
        x = op.rounded + first * op.rounded_stride
        call(
            op.multiply_many if count >= AMX_ROWS else op.multiply,
            count,
            x,
            op.group_stride,
            weights,
            op.depth,
            scratch,
            ahead,
        )
    else:
        x = op.source + first * op.source_stride
        call(op.multiply, count, x, op.source_stride, weights, op.depth, scratch, ahead, SUMS_STRIDE, 0)


@kernel
def write_strip(op: Record, first: int, count: int, strip: int, scratch: int) -> None:
    """Moves the sums to the target, with bias, activation and residual applied on the way."""
    for row in range(count):
        sums = scratch + row * SUMS_STRIDE
        low, high = load(sums), load(sums + VECTOR_BYTES)
        if op.bias:
            bias = op.bias + strip * SUMS_STRIDE
            low, high = low + load(bias), high + load(bias + VECTOR_BYTES)
        target = op.target + (first + row) * op.target_stride
        if op.gated:  # the strip holds 16 gates and the 16 values that they gate
            store(target + strip * VECTOR_BYTES, _activate(op, low) * high)
            continue
        target += strip * SUMS_STRIDE
        if op.activation != NO_ACTIVATION:
            low, high = _activate(op, low), _activate(op, high)
        if op.gains:
            gains = op.gains + strip * SUMS_STRIDE
            low, high = low * load(gains), high * load(gains + VECTOR_BYTES)
        if op.add:
            low, high = low + load(target), high + load(target + VECTOR_BYTES)
        store(target, low)
        store(target + VECTOR_BYTES, high)


@kernel
def _activate(op: Record, x: Any) -> Any:
    """Every activation is x times the sigmoid of some u. For SiLU, u is x."""
    u = x
    if op.activation == GELU_TANH:  # (1 + tanh v) / 2 = sigmoid 2v
        u = splat(2 * np.sqrt(2 / np.pi)) * fma(splat(0.044715) * x * x, x, x)
    elif op.activation == GELU:
        square = splat(0) - maximum(splat(0) - x * x, splat(-36))  # beyond the fit, the sigmoid is 0 or 1 already
        series = splat(0)
        for coefficient in _GELU_SERIES:
            series = fma(series, square, splat(coefficient))
        u = x * series
    if op.rounded:  # the product's own error is far larger than that of the quick exponential
        return x / (splat(1) + quick_exp2(maximum(u, splat(-60)) * splat(-np.log2(np.e))))
    return x / (splat(1) + exp(splat(0) - u))
