"""Paged attention.

A block holds a page for each layer and KV head. A page is its keys as one strip ([dim][32 tokens]), then its values
as strips of 32 dimensions ([32 tokens][32 dims]), so both halves of attention are the ordinary tile.
The softmax runs over stretches that begin at fixed positions, which makes it independent of chunking.
"""

import numpy as np

from foretype.kernels.cpu.native import floats, ints, kernel
from foretype.kernels.cpu.records import CACHE_LINE, Record
from foretype.kernels.cpu.tile import STRIP, multiply_float32
from foretype.kernels.cpu.vectors import LANES, exp, keep_lanes, lane_max, lane_sum, load, maximum, splat, store
from foretype.kv import BLOCK_TOKENS

QUERY_ROWS = 48  # (token, head) pairs that share one pass over the cache
_STRETCH = 8 * BLOCK_TOKENS
_SCORE_STRIDE = 4 * (_STRETCH + LANES)
_STATE_BYTES = 8  # a softmax state is two float32s: the highest score and the total weight so far
_STATES_PER_LINE = CACHE_LINE // _STATE_BYTES
_MASKED = -1e30


def padded_dim(head_dim: int) -> int:
    return -(-head_dim // STRIP) * STRIP


def page_bytes(head_dim: int) -> int:
    return 4 * BLOCK_TOKENS * (head_dim + padded_dim(head_dim))


def scratch_bytes(head_dim: int, group: int) -> int:
    head_bytes = 4 * padded_dim(head_dim)
    row_bytes = 2 * head_bytes + _STATE_BYTES + _SCORE_STRIDE  # sums and a query, a softmax state, and scores
    return max(QUERY_ROWS, group) * row_bytes + CACHE_LINE  # the states are padded to a whole line


@kernel
def _page(op: Record, step: Record, row: int, position: int, kv_head: int) -> int:
    block = ints(step.blocks)[ints(step.tables)[row] + position // BLOCK_TOKENS]
    return step.cache + block * step.block_bytes + op.layer_offset + kv_head * step.page_bytes


@kernel
def store_kv(op: Record, step: Record, row: int) -> None:
    """Norms and rotates one token's queries and keys in place, and writes its keys and values to the cache."""
    dim = step.head_dim
    half = dim // 2
    position = ints(step.positions)[row]
    qkv = op.source + row * op.source_stride
    for head in range(step.heads + step.kv_heads):
        x = floats(qkv + 4 * head * dim)
        if op.query_norm:
            squares = 0.0
            for i in range(dim):
                squares += x[i] * x[i]
            scale = np.float32(1 / np.sqrt(squares / dim + step.norm_eps))
            weight = floats(op.query_norm if head < step.heads else op.key_norm)
            for i in range(dim):
                x[i] = x[i] * scale * weight[i]
        if step.rotary:
            turn = floats(step.rotary + 4 * position * dim)
            for i in range(half):
                low, high = x[i], x[half + i]
                x[i] = low * turn[i] - high * turn[half + i]
                x[half + i] = high * turn[i] + low * turn[half + i]
    slot = position % BLOCK_TOKENS
    for kv_head in range(step.kv_heads):
        page = floats(_page(op, step, row, position, kv_head))
        key = floats(qkv + 4 * (step.heads + kv_head) * dim)
        value = floats(qkv + 4 * (step.heads + step.kv_heads + kv_head) * dim)
        for i in range(dim):
            page[i * BLOCK_TOKENS + slot] = key[i]
            line = dim + i // STRIP * STRIP + slot  # after the keys' lines, in the strip that has dimension i
            page[line * STRIP + i % STRIP] = value[i]


@kernel
def _extent(step: Record, task: int) -> tuple[int, int, int, int]:
    """A task is one run of a sequence's consecutive tokens, for the query heads that share one KV head.

    Returns that head, the run's first row, its number of (token, head) pairs, and the bytes that each takes in scratch.
    """
    kv_head, run = divmod(task, step.query_runs)
    first_row = ints(step.runs)[run]
    rows = (ints(step.runs)[run + 1] - first_row) * (step.heads // step.kv_heads)
    strips = (step.head_dim + STRIP - 1) // STRIP
    return kv_head, first_row, rows, 4 * (strips * STRIP)


@kernel
def attend(op: Record, step: Record, task: int, sums: int) -> None:
    """Leaves the weighted values at `sums`, the start of its scratch, and a softmax state for each after them."""
    kv_head, first_row, rows, stride = _extent(step, task)
    dim = step.head_dim
    group = step.heads // step.kv_heads
    softmax = sums + rows * stride
    state_lines = (rows + _STATES_PER_LINE - 1) // _STATES_PER_LINE
    queries = softmax + state_lines * CACHE_LINE
    scores = queries + rows * stride

    for r in range(rows):
        token_row = first_row + r // group
        head = kv_head * group + r % group
        source = floats(op.source + token_row * op.source_stride + 4 * head * dim)
        for i in range(dim):
            floats(queries + r * stride)[i] = source[i] * step.attention_scale
        for i in range(0, stride, 4 * LANES):
            store(sums + r * stride + i, splat(0))
        floats(softmax)[2 * r] = _MASKED
        floats(softmax)[2 * r + 1] = 0

    position = ints(step.positions)[first_row]
    end = position + rows // group
    first_visible = max(position + 1 - op.window, 0) if op.window else 0
    begin = first_visible // BLOCK_TOKENS * BLOCK_TOKENS
    keys_bytes = 4 * dim * BLOCK_TOKENS
    while begin < end:
        stop = min((begin // _STRETCH + 1) * _STRETCH, end)
        for at in range(begin, stop, BLOCK_TOKENS):
            page = _page(op, step, first_row, at, kv_head)
            # Prefetch the next block's keys, or after the stretch's last block, the values of its first.
            is_last = at + BLOCK_TOKENS >= stop
            upcoming = _page(op, step, first_row, begin if is_last else at + BLOCK_TOKENS, kv_head)
            if is_last:
                upcoming += keys_bytes
            block_scores = scores + 4 * (at - begin)
            multiply_float32(rows, queries, stride, page, dim, block_scores, _SCORE_STRIDE, False, upcoming)
        for r in range(rows):
            seen = position + r // group + 1 - begin
            oldest = seen - op.window if op.window else 0
            state = softmax + _STATE_BYTES * r
            _softmax_stretch(scores + r * _SCORE_STRIDE, stop - begin, oldest, seen, state, sums + r * stride, stride)
        for at in range(begin, stop, BLOCK_TOKENS):
            values = _page(op, step, first_row, at, kv_head) + keys_bytes
            # Prefetch the next block's values, or its keys if it begins the next stretch.
            upcoming = _page(op, step, first_row, min(at + BLOCK_TOKENS, end - 1), kv_head)
            if at + BLOCK_TOKENS < stop:
                upcoming += keys_bytes
            weights = scores + 4 * (at - begin)
            depth = min(BLOCK_TOKENS, stop - at)
            for i in range(0, stride, 4 * STRIP):
                strip = values + i * BLOCK_TOKENS
                ahead = upcoming + i * BLOCK_TOKENS
                multiply_float32(rows, weights, _SCORE_STRIDE, strip, depth, sums + i, stride, True, ahead)
        begin = stop


@kernel
def write_attended(op: Record, step: Record, task: int, sums: int) -> None:
    kv_head, first_row, rows, stride = _extent(step, task)
    dim = step.head_dim
    group = step.heads // step.kv_heads
    softmax = sums + rows * stride
    for r in range(rows):
        token_row = first_row + r // group
        head = kv_head * group + r % group
        target = floats(op.target + token_row * op.target_stride + 4 * head * dim)
        share = np.float32(1) / floats(softmax)[2 * r + 1]
        for i in range(dim):
            target[i] = floats(sums + r * stride)[i] * share


@kernel
def _softmax_stretch(scores: int, count: int, first: int, end: int, softmax: int, sums: int, sums_bytes: int) -> None:
    """Turns a stretch of one row's scores into weights, zero outside first..end, and rescales what came before."""
    state = floats(softmax)
    highest = splat(state[0])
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
    if peak > state[0]:
        fade = exp(splat(state[0] - peak))
        for i in range(0, sums_bytes, 4 * LANES):
            store(sums + i, load(sums + i) * fade)
        state[0] = peak
        state[1] = state[1] * lane_max(fade)
    state[1] += lane_sum(total)
