"""What paged attention is made of, in either precision. layout.py describes the pages.

A task leaves its weighted values at the start of its scratch memory, and a softmax state for each row after them.
The softmax runs over stretches and parts that begin at fixed positions, which makes it independent of chunking.
"""

import numpy as np

from foretype.kernels.cpu.formats import LANES, STRIP, VECTOR_BYTES
from foretype.kernels.cpu.layout import STATE_BYTES
from foretype.kernels.cpu.native.primitives import floats, ints, kernel
from foretype.kernels.cpu.native.vectors import fma, keep_lanes, lane_max, load, quick_exp2, splat, store
from foretype.kernels.cpu.records import CACHE_LINE, Record
from foretype.kv import BLOCK_TOKENS

# A softmax state: the highest score and the total weight so far. Over int16 pages, also what turns a score into a power
# of two, and the sum of one stretch's weights, each times its value's scale.
PEAK, TOTAL, UNIT, MASS = range(4)
_MASKED = -1e30


@kernel
def page_of(op: Record, step: Record, row: int, position: int, kv_head: int) -> int:
    block = ints(step.blocks)[ints(step.tables)[row] + position // BLOCK_TOKENS]
    return step.cache + block * step.block_bytes + op.layer_offset + kv_head * step.page_bytes


@kernel
def rotate(op: Record, step: Record, row: int) -> None:
    """Norms and rotates one token's queries and keys in place."""
    dim = step.head_dim
    half = op.rotated_dim // 2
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
        if op.rotary:
            turn = floats(op.rotary + 4 * position * op.rotated_dim)
            for i in range(half):
                low, high = x[i], x[half + i]
                x[i] = low * turn[i] - high * turn[half + i]
                x[half + i] = high * turn[i] + low * turn[half + i]


@kernel
def extent(step: Record, task: int) -> tuple[int, int, int, int]:
    """A task is one piece of the step's attention, for the query heads that share one KV head.

    Returns that head, the run's first row, its number of (token, head) pairs, and the bytes that each takes in scratch.
    """
    kv_head, run = task // step.pieces, ints(step.piece_runs)[task % step.pieces]
    first_row = ints(step.runs)[run]
    rows = (ints(step.runs)[run + 1] - first_row) * (step.heads // step.kv_heads)
    strips = (step.head_dim + STRIP - 1) // STRIP
    return kv_head, first_row, rows, 4 * (strips * STRIP)


@kernel
def query_of(op: Record, step: Record, first_row: int, kv_head: int, pair: int) -> int:
    group = step.heads // step.kv_heads
    token, head = divmod(pair, group)
    return op.source + (first_row + token) * op.source_stride + 4 * (kv_head * group + head) * step.head_dim


@kernel
def _first_visible(op: Record, position: int) -> int:
    return max(position + 1 - op.window, 0) if op.window else 0


@kernel
def covered(op: Record, step: Record, task: int) -> tuple[int, int]:
    """The positions that a task attends to, from the start of a block. A sliding window can leave it none."""
    run, part = ints(step.piece_runs)[task % step.pieces], ints(step.piece_parts)[task % step.pieces]
    first_position = ints(step.positions)[ints(step.runs)[run]]
    last_position = ints(step.positions)[ints(step.runs)[run + 1] - 1]
    begin = max(_first_visible(op, first_position) // BLOCK_TOKENS * BLOCK_TOKENS, part * step.part_tokens)
    return begin, min(last_position + 1, (part + 1) * step.part_tokens)


@kernel
def start_rows(sums: int, rows: int, stride: int) -> tuple[int, int]:
    """Clears the sums and the softmax states. Returns the address of the states, and of the memory after them."""
    softmax = sums + rows * stride
    for address in range(sums, softmax, VECTOR_BYTES):
        store(address, splat(0))
    for r in range(rows):
        floats(softmax + r * STATE_BYTES)[PEAK] = _MASKED
        floats(softmax + r * STATE_BYTES)[TOTAL] = 0
    return softmax, softmax + (rows * STATE_BYTES + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


@kernel
def _partial(step: Record, part: int, row: int, head: int) -> int:
    return step.partials + part * step.part_stride + (row * step.heads + head) * step.partial_bytes


@kernel
def write_partials(step: Record, task: int, sums: int) -> None:
    kv_head, first_row, rows, stride = extent(step, task)
    part = ints(step.piece_parts)[task % step.pieces]
    group = step.heads // step.kv_heads
    softmax = sums + rows * stride
    for r in range(rows):
        target = _partial(step, part, first_row + r // group, kv_head * group + r % group)
        for i in range(0, stride, VECTOR_BYTES):
            store(target + i, load(sums + r * stride + i))
        store(target + stride, load(softmax + r * STATE_BYTES))


@kernel
def merge(op: Record, step: Record, row: int, fades: int) -> None:
    """Adds up the parts that a row can see, each scaled to the highest peak among them."""
    position = ints(step.positions)[row]
    first_part = _first_visible(op, position) // step.part_tokens
    parts = position // step.part_tokens + 1 - first_part
    for head in range(step.heads):
        sums = _partial(step, first_part, row, head)
        states = sums + step.partial_bytes - CACHE_LINE
        peak = floats(states)[PEAK]
        for part in range(1, parts):
            peak = max(peak, floats(states + part * step.part_stride)[PEAK])
        total = np.float32(0)
        for part in range(parts):
            state = floats(states + part * step.part_stride)
            fade = np.float32(1)
            if state[PEAK] < peak:
                fade = lane_max(quick_exp2(splat((state[PEAK] - peak) * state[UNIT])))
            floats(fades)[part] = fade
            total += state[TOTAL] * fade
        share = splat(np.float32(1) / total)
        target = op.target + row * op.target_stride + 4 * head * step.head_dim
        for i in range(0, step.head_dim, LANES):
            merged = splat(0)
            for part in range(parts):
                merged = fma(load(sums + part * step.part_stride + 4 * i), splat(floats(fades)[part]), merged)
            store(target + 4 * i, keep_lanes(merged * share, 0, step.head_dim - i, 0))  # the next head overwrites these
