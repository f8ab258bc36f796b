"""Attention over float32 pages, for `--precision exact`."""

import numpy as np

from foretype.kernels.cpu.formats import LANES, STRIP
from foretype.kernels.cpu.layout import SCORE_STRIDE, STATE_BYTES, STRETCH
from foretype.kernels.cpu.native.attention import PEAK, TOTAL, covered, extent, page_of, query_of, start_rows
from foretype.kernels.cpu.native.primitives import call, floats, ints, kernel
from foretype.kernels.cpu.native.vectors import exp, keep_lanes, lane_max, lane_sum, load, maximum, splat, store
from foretype.kernels.cpu.records import Record
from foretype.kv import BLOCK_TOKENS


@kernel
def store_token(step: Record, page: int, slot: int, key: int, value: int) -> None:
    dim = step.head_dim
    for i in range(dim):
        floats(page)[i * BLOCK_TOKENS + slot] = floats(key)[i]
        line = dim + i // STRIP * STRIP + slot  # after the keys' lines, in the strip that has dimension i
        floats(page)[line * STRIP + i % STRIP] = floats(value)[i]


@kernel
def attend(op: Record, step: Record, task: int, sums: int) -> None:
    kv_head, first_row, rows, stride = extent(step, task)
    dim = step.head_dim
    group = step.heads // step.kv_heads
    softmax, queries = start_rows(sums, rows, stride)
    scores = queries + rows * stride
    for r in range(rows):
        source = floats(query_of(op, step, first_row, kv_head, r))
        for i in range(dim):
            floats(queries + r * stride)[i] = source[i] * step.attention_scale

    position = ints(step.positions)[first_row]
    begin, end = covered(op, step, task)
    while begin < end:
        stop = min((begin // STRETCH + 1) * STRETCH, end)
        for at in range(begin, stop, BLOCK_TOKENS):
            page = page_of(op, step, first_row, at, kv_head)
            # Prefetch the next block's keys, or after the stretch's last block, the values of its first.
            is_last = at + BLOCK_TOKENS >= stop
            upcoming = page_of(op, step, first_row, begin if is_last else at + BLOCK_TOKENS, kv_head)
            if is_last:
                upcoming += step.keys_bytes
            block_scores = scores + 4 * (at - begin)
            call(step.multiply_keys, rows, queries, stride, page, dim, block_scores, upcoming, SCORE_STRIDE, 0)
        for r in range(rows):
            seen = position + r // group + 1 - begin
            oldest = seen - op.window if op.window else 0
            state = softmax + STATE_BYTES * r
            _softmax_stretch(scores + r * SCORE_STRIDE, stop - begin, oldest, seen, state, sums + r * stride, stride)
        for at in range(begin, stop, BLOCK_TOKENS):
            values = page_of(op, step, first_row, at, kv_head) + step.keys_bytes
            # Prefetch the next block's values, or its keys if it begins the next stretch.
            upcoming = page_of(op, step, first_row, min(at + BLOCK_TOKENS, end - 1), kv_head)
            if at + BLOCK_TOKENS < stop:
                upcoming += step.keys_bytes
            weights = scores + 4 * (at - begin)
            depth = min(BLOCK_TOKENS, stop - at)
            for i in range(0, stride, 4 * STRIP):
                strip = values + i * BLOCK_TOKENS
                ahead = upcoming + i * BLOCK_TOKENS
                call(step.multiply_values, rows, weights, SCORE_STRIDE, strip, depth, sums + i, ahead, stride, 1)
        begin = stop


@kernel
def _softmax_stretch(scores: int, count: int, first: int, end: int, softmax: int, sums: int, sums_bytes: int) -> None:
    """Turns a stretch of one row's scores into weights, zero outside first..end, and rescales what came before."""
    state = floats(softmax)
    highest = splat(state[PEAK])
    for i in range(0, count, LANES):
        value = load(scores + 4 * i)
        if i < first or i + LANES > end:
            value = keep_lanes(value, first - i, end - i, -np.inf)
            store(scores + 4 * i, value)
        highest = maximum(value, highest)
    peak = lane_max(highest)
    total = splat(0)
    for i in range(0, count, LANES):
        weight = exp(load(scores + 4 * i) - splat(peak))
        store(scores + 4 * i, weight)
        total = total + weight
    if peak > state[PEAK]:
        fade = exp(splat(state[PEAK] - peak))
        for i in range(0, sums_bytes, 4 * LANES):
            store(sums + i, load(sums + i) * fade)
        state[PEAK] = peak
        state[TOTAL] = state[TOTAL] * lane_max(fade)
    state[TOTAL] += lane_sum(total)
