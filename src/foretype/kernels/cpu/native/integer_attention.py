"""Attention over int16 pages, with integer products.

A key or a value has a scale of its own. The scale of a value goes into its token's softmax weight, and a stretch of
those weights is rounded with one step size, so that the stretch's sums are exact.
"""

from typing import Any

import numpy as np

from foretype.kernels.cpu.formats import HEADER_BYTES, INT16, LANES, SCALES_BYTES, STRIP, VECTOR_BYTES
from foretype.kernels.cpu.layout import INT16_VALUES_STRIP, SCORE_STRIDE, STATE_BYTES, STRETCH, STRETCH_BLOCKS
from foretype.kernels.cpu.native.attention import (
    MASS,
    PEAK,
    TOTAL,
    UNIT,
    covered,
    extent,
    page_of,
    query_of,
    start_rows,
)
from foretype.kernels.cpu.native.primitives import call, floats, ints, kernel, longs, shorts
from foretype.kernels.cpu.native.quantize import to_int16
from foretype.kernels.cpu.native.vectors import (
    fma,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    quick_exp2,
    splat,
    store,
    store_int16,
)
from foretype.kernels.cpu.records import Record
from foretype.kv import BLOCK_TOKENS

_HEAD_LENGTH = 32_000  # of a rounded query, key or value: no element overflows an int16, and no score an int32
_WEIGHTS_SUM = 32_000  # of a stretch's rounded weights, for the same two reasons
_ROW_STRIDE = INT16.row_stride
_TABLE_BYTES = 8 * STRETCH_BLOCKS
_LOG2_E = np.float32(np.log2(np.e))


@kernel
def store_token(step: Record, page: int, slot: int, key: int, value: int, scratch: int) -> None:
    dim = step.head_dim
    floats(page)[slot] = to_int16(key, dim, _HEAD_LENGTH, scratch)
    for pair in range((dim + 1) // 2):
        ints(page + SCALES_BYTES)[pair * BLOCK_TOKENS + slot] = ints(scratch)[pair]
    values = page + step.keys_bytes
    floats(values)[slot] = to_int16(value, dim, _HEAD_LENGTH, scratch)
    for first in range(0, dim, STRIP):
        line = shorts(values + SCALES_BYTES + first // STRIP * INT16_VALUES_STRIP + slot // 2 * 4 * STRIP)
        for i in range(min(STRIP, dim - first)):
            line[2 * i + slot % 2] = shorts(scratch)[first + i]  # two tokens share a lane


@kernel
def attend(op: Record, step: Record, task: int, sums: int) -> None:
    kv_head, first_row, rows, stride = extent(step, task)
    group = step.heads // step.kv_heads
    softmax, pages = start_rows(sums, rows, stride)
    upcoming_pages = pages + _TABLE_BYTES
    scores = upcoming_pages + _TABLE_BYTES
    queries = scores + rows * SCORE_STRIDE
    weights = queries + rows * _ROW_STRIDE
    for r in range(rows):
        query = query_of(op, step, first_row, kv_head, r)
        query_step = to_int16(query, step.head_dim, _HEAD_LENGTH, queries + r * _ROW_STRIDE + HEADER_BYTES)
        floats(softmax + r * STATE_BYTES)[UNIT] = query_step * step.attention_scale * _LOG2_E

    position = ints(step.positions)[first_row]
    begin, end = covered(op, step, task)
    values_bytes = step.page_bytes - step.keys_bytes
    while begin < end:
        stop = min((begin // STRETCH + 1) * STRETCH, end)
        blocks = (stop - begin + BLOCK_TOKENS - 1) // BLOCK_TOKENS
        _list_pages(op, step, task, begin, pages)
        if stop < end:
            _list_pages(op, step, task, stop, upcoming_pages)
        else:  # this thread will probably take the next task
            following = min(task + 1, step.pieces * step.kv_heads - 1)
            _list_pages(op, step, following, covered(op, step, following)[0], upcoming_pages)
        call(step.multiply_keys, rows, queries, pages, blocks, step.head_dim, scores, values_bytes)

        # A loop for each pass over the scores, so that the processor overlaps one row's end with the next row's start.
        count = blocks * BLOCK_TOKENS
        for token in range(rows // group):
            seen = position + token + 1 - begin
            oldest = seen - op.window if op.window else 0
            for r in range(token * group, (token + 1) * group):
                state, row_sums = softmax + r * STATE_BYTES, sums + r * stride
                _raise_peak(scores + r * SCORE_STRIDE, count, oldest, seen, state, row_sums, stride)
            for r in range(token * group, (token + 1) * group):
                _weigh(
                    scores + r * SCORE_STRIDE, count, oldest, seen, softmax + r * STATE_BYTES, pages, step.keys_bytes
                )
        for r in range(rows):
            _round_weights(scores + r * SCORE_STRIDE, count, softmax + r * STATE_BYTES, weights + r * _ROW_STRIDE)
        call(step.multiply_values, rows, weights, pages, blocks, step.keys_bytes, sums, stride, upcoming_pages)
        begin = stop


@kernel
def _list_pages(op: Record, step: Record, task: int, begin: int, table: int) -> None:
    """A stretch of them. Beyond the task's last token, the table repeats its last page."""
    kv_head, run = task // step.pieces, ints(step.piece_runs)[task % step.pieces]
    last_row = ints(step.runs)[run + 1] - 1
    for block in range(STRETCH_BLOCKS):
        position = min(begin + block * BLOCK_TOKENS, ints(step.positions)[last_row])
        longs(table)[block] = page_of(op, step, last_row, position, kv_head)


@kernel
def _keep_tokens(low: Any, high: Any, first: int, end: int, fill: float) -> tuple[Any, Any]:
    """Of the two vectors that a block's tokens take."""
    return keep_lanes(low, first, end, fill), keep_lanes(high, first - LANES, end - LANES, fill)


@kernel
def _raise_peak(scores: int, count: int, first: int, end: int, softmax: int, sums: int, sums_bytes: int) -> None:
    """Finds the highest score so far, among first..end of these, and rescales what came before to it."""
    state = floats(softmax)
    low = high = splat(state[PEAK])
    for i in range(0, count, BLOCK_TOKENS):
        a, b = load(scores + 4 * i), load(scores + 4 * i + VECTOR_BYTES)
        if i < first or i + BLOCK_TOKENS > end:
            a, b = _keep_tokens(a, b, first - i, end - i, -np.inf)
        low, high = maximum(a, low), maximum(b, high)
    peak = lane_max(maximum(low, high))
    if peak > state[PEAK]:
        fade = quick_exp2(splat((state[PEAK] - peak) * state[UNIT]))
        for i in range(0, sums_bytes, VECTOR_BYTES):
            store(sums + i, load(sums + i) * fade)
        state[PEAK] = peak
        state[TOTAL] *= lane_max(fade)


@kernel
def _weigh(scores: int, count: int, first: int, end: int, softmax: int, pages: int, keys_bytes: int) -> None:
    """Turns scores into weights times their values' scales, and zero outside first..end."""
    state = floats(softmax)
    unit, offset = splat(state[UNIT]), splat(-state[PEAK] * state[UNIT])
    total = mass = splat(0)
    for block in range(count // BLOCK_TOKENS):
        scales = longs(pages)[block] + keys_bytes
        at = block * BLOCK_TOKENS
        low, high = scores + 4 * at, scores + 4 * at + VECTOR_BYTES
        a, b = quick_exp2(fma(load(low), unit, offset)), quick_exp2(fma(load(high), unit, offset))
        scaled_a, scaled_b = a * load(scales), b * load(scales + VECTOR_BYTES)
        if at < first or at + BLOCK_TOKENS > end:
            a, b = _keep_tokens(a, b, first - at, end - at, 0)
            scaled_a, scaled_b = _keep_tokens(scaled_a, scaled_b, first - at, end - at, 0)
        store(low, scaled_a)
        store(high, scaled_b)
        total, mass = total + (a + b), mass + (scaled_a + scaled_b)
    state[TOTAL] += lane_sum(total)
    state[MASS] = lane_sum(mass)


@kernel
def _round_weights(weights: int, count: int, softmax: int, target: int) -> None:
    size = floats(softmax)[MASS] * np.float32(1 / _WEIGHTS_SUM) + np.float32(1e-30)
    floats(target)[0] = size
    inverse = splat(np.float32(1) / size)
    for i in range(0, count, LANES):
        store_int16(target + HEADER_BYTES + 2 * i, load(weights + 4 * i) * inverse)
