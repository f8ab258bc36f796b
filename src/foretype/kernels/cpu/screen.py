"""Reads half of the output head, and changes no token.

The head is a fifth of a small model, and a greedy or nearly greedy sample can only choose from the top of its row. So
the row is first computed with an int8 copy of the head. By Cauchy-Schwarz, a token's logit is then off by at most the
row's length times that token's margin. Strips with a token that could still be chosen, about four, are computed again
from the real weights; the rest keep values that the sampler rejects just as it would the exact ones.
"""

from collections.abc import Iterator

import numpy as np

from foretype.kernels.cpu import dense
from foretype.kernels.cpu.native import floats, ints, kernel, longs
from foretype.kernels.cpu.records import Record
from foretype.kernels.cpu.tile import STRIP
from foretype.kernels.cpu.vectors import LANES, fma, lane_max, lane_sum, load, maximum, splat
from foretype.kernels.sampler import HOPELESS, SampleRequest
from foretype.model.quantize import to_int8
from foretype.model.weights import Tensor

_WARMEST = 0.2  # above this temperature too many tokens could be chosen
_ROUNDING = 0.01  # in logits, for the float32 arithmetic of the bound and of the sampler


def screen_tensors(head: Tensor) -> Iterator[tuple[str, Tensor]]:
    (_, rounded), (_, scales) = to_int8([("screen", head)])
    depth = head.shape[1]
    # Relative to the lengths of both: the error of rounding the row to int16, and of summing in float32.
    row_error = depth**0.5 / 2 * max(1 / dense.INT16_PEAK, depth**0.5 / dense.INT16_BUDGET) + depth * 2.0**-23
    margins = np.full(-(-len(head) // STRIP) * STRIP, 1e30, np.float32)  # padding must not count as the best
    for first in range(0, len(head), 4096):
        rows = slice(first, min(first + 4096, len(head)))
        near = rounded[rows] * scales[rows, None]
        margins[rows] = np.linalg.norm(head[rows].astype(np.float32) - near, axis=1)
        margins[rows] += row_error * np.linalg.norm(near, axis=1)
    yield from (("screen", rounded), ("screen.scale", scales), ("screen.margin", margins))


def reach(request: SampleRequest) -> float | None:
    """How far below the best a logit can matter to this sample. None if it needs them all."""
    sampling = request.sampling
    if request.alternatives is not None or sampling.penalizes or sampling.logit_bias or sampling.temperature > _WARMEST:
        return None
    return _ROUNDING - HOPELESS * sampling.temperature


@kernel
def refine(op: Record, step: Record, row: int, scratch: int) -> None:
    """`op` describes the real head's product, and its target holds the screen's."""
    x, logits, squares = op.source + row * op.source_stride, op.target + row * op.target_stride, splat(0)
    for i in range(0, op.inputs, LANES):
        squares = fma(load(x + 4 * i), load(x + 4 * i), squares)
    length = np.sqrt(lane_sum(squares))

    assured = splat(-np.inf)
    for i in range(0, op.outputs, LANES):
        assured = maximum(fma(splat(-length), load(op.margins + 4 * i), load(logits + 4 * i)), assured)
    floor, needed = lane_max(assured) - floats(step.reaches)[row], ints(scratch + dense.SCRATCH_BYTES)
    for strip in range(op.outputs // STRIP):
        low, high = 4 * STRIP * strip, 4 * (STRIP * strip + LANES)
        possible = fma(splat(length), load(op.margins + low), load(logits + low))
        possible = maximum(possible, fma(splat(length), load(op.margins + high), load(logits + high)))
        needed[strip] = lane_max(possible) >= floor

    # Under a healing mask, the best of the allowed tokens matters too, however low it is.
    allowed, count, floor = longs(longs(step.masks)[2 * row]), longs(step.masks)[2 * row + 1], -np.inf
    for i in range(count):
        floor = max(floor, floats(logits)[allowed[i]] - length * floats(op.margins)[allowed[i]] - _ROUNDING)
    for i in range(count):
        if floats(logits)[allowed[i]] + length * floats(op.margins)[allowed[i]] >= floor:
            needed[allowed[i] // STRIP] = 1

    for strip in range(op.outputs // STRIP):
        if needed[strip]:
            dense.multiply_strip(op, row, 1, strip, scratch, dense.strip_of(op, strip) + 2048)
            dense.write_strip(op, row, 1, strip, scratch)
