"""Finishes the logits that could still be chosen after the screen. screening.py has the reasons."""

import numpy as np

from foretype.kernels.cpu.formats import LANES, STRIP
from foretype.kernels.cpu.layout import SUMS_BYTES
from foretype.kernels.cpu.native import dense
from foretype.kernels.cpu.native.primitives import floats, ints, kernel, longs
from foretype.kernels.cpu.native.vectors import fma, lane_max, lane_sum, load, maximum, splat
from foretype.kernels.cpu.records import Record
from foretype.kernels.cpu.screening import ROUNDING


@kernel
def refine(op: Record, step: Record, row: int, scratch: int) -> None:
    """`op` describes the product that finishes a logit, and its target holds the screen's."""
    x, logits, squares = op.source + row * op.source_stride, op.target + row * op.target_stride, splat(0)
    for i in range(0, op.inputs, LANES):
        squares = fma(load(x + 4 * i), load(x + 4 * i), squares)
    length = np.sqrt(lane_sum(squares))

    assured = splat(-np.inf)
    for i in range(0, op.outputs, LANES):
        assured = maximum(fma(splat(-length), load(op.margins + 4 * i), load(logits + 4 * i)), assured)
    floor, needed = lane_max(assured) - floats(step.reaches)[row], ints(scratch + SUMS_BYTES)
    for strip in range(op.outputs // STRIP):
        low, high = 4 * STRIP * strip, 4 * (STRIP * strip + LANES)
        possible = fma(splat(length), load(op.margins + low), load(logits + low))
        possible = maximum(possible, fma(splat(length), load(op.margins + high), load(logits + high)))
        needed[strip] = lane_max(possible) >= floor

    # Under a healing mask, the best of the allowed tokens matters too, however low it is.
    allowed, count, floor = longs(longs(step.masks)[2 * row]), longs(step.masks)[2 * row + 1], -np.inf
    for i in range(count):
        floor = max(floor, floats(logits)[allowed[i]] - length * floats(op.margins)[allowed[i]] - ROUNDING)
    for i in range(count):
        if floats(logits)[allowed[i]] + length * floats(op.margins)[allowed[i]] >= floor:
            needed[allowed[i] // STRIP] = 1

    for strip in range(op.outputs // STRIP):
        if needed[strip]:
            dense.multiply_strip(op, row, 1, strip, scratch, dense.strip_of(op, strip) + 2048)
            dense.write_strip(op, row, 1, strip, scratch)
