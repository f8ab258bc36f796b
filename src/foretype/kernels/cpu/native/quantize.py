"""Rounds a row to integers, group by group. A step size depends on its own row alone, and so not on the batch."""

from typing import Any

import numpy as np

from foretype.kernels.cpu.formats import HEADER_BYTES, LANES, ROTATION, ROW_LENGTH, UNSIGNED_ZERO, VECTOR_BYTES
from foretype.kernels.cpu.native.primitives import floats, ints, kernel
from foretype.kernels.cpu.native.vectors import (
    butterflies,
    fma,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    nearest,
    neighbours,
    splat,
    store,
    store_int8,
    store_int16,
)
from foretype.kernels.cpu.records import Record

SMALLEST_STEP = np.float32(1e-15)  # keeps divisions finite, and slow denormals out of later products


@kernel
def quantize(op: Record, row: int, scratch: int) -> None:
    """Rounds a row of the operation's target."""
    source = op.target + row * op.target_stride
    target = op.rounded + row * op.rounded_stride
    for first in range(0, op.inputs, op.group_inputs):
        count = min(op.group_inputs, op.inputs - first)
        if op.row_bits == 16:
            floats(target)[0] = to_int16(source + 4 * first, count, ROW_LENGTH, target + HEADER_BYTES)
        else:
            values, padded = source + 4 * first, (count + ROTATION - 1) // ROTATION * ROTATION
            if op.rotated:
                _rotate(values, padded, scratch)
            _to_int8(scratch if op.rotated else values, padded, target)
        target += op.group_stride


@kernel
def to_int16(source: int, count: int, length: int, target: int) -> Any:
    """Writes whole vectors of integers, of about this Euclidean length, and returns their step size."""
    last = (count - 1) // LANES * LANES
    last_value = keep_lanes(load(source + 4 * last), 0, count - last, 0)
    squares = last_value * last_value
    for i in range(0, last, LANES):
        squares = fma(load(source + 4 * i), load(source + 4 * i), squares)
    step = np.sqrt(lane_sum(squares)) / np.float32(length) + SMALLEST_STEP
    inverse = splat(np.float32(1) / step)
    for i in range(0, last, LANES):
        store_int16(target + 2 * i, load(source + 4 * i) * inverse)
    store_int16(target + 2 * last, last_value * inverse)
    return step


@kernel
def _rotate(source: int, padded: int, scratch: int) -> None:
    """A few channels are hundreds of times larger than the rest. The Hadamard transform spreads each over its block."""
    for i in range(0, 4 * padded, 4 * ROTATION):
        a, b = butterflies(load(source + i)), butterflies(load(source + i + VECTOR_BYTES))
        c, d = butterflies(load(source + i + 2 * VECTOR_BYTES)), butterflies(load(source + i + 3 * VECTOR_BYTES))
        a, b, c, d = a + b, a - b, c + d, c - d
        store(scratch + i, a + c)
        store(scratch + i + VECTOR_BYTES, b + d)
        store(scratch + i + 2 * VECTOR_BYTES, a - c)
        store(scratch + i + 3 * VECTOR_BYTES, b - d)


@kernel
def _to_int8(source: int, padded: int, target: int) -> None:
    # Two neighbours may add up to 128 at most after rounding. Times a weight of up to 255, that still fits the int16 in
    # which processors without VNNI add each pair of products.
    largest = splat(0)
    for i in range(0, 4 * padded, VECTOR_BYTES):
        value = load(source + i)
        largest = maximum(maximum(magnitude(value), magnitude(value + neighbours(value))), largest)
    step = lane_max(largest) / np.float32(127) + SMALLEST_STEP
    inverse = splat(np.float32(1) / step)
    total = splat(0)
    for i in range(0, padded, LANES):
        rounded = nearest(load(source + 4 * i) * inverse)
        store_int8(target + HEADER_BYTES + i, rounded)
        total = total + rounded
    floats(target)[0] = step
    ints(target)[1] = -UNSIGNED_ZERO * np.int32(lane_sum(total))  # takes the weights' offset out of the sums
