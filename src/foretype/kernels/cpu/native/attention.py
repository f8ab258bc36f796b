"""What paged attention is made of, in either precision. layout.py describes the pages.

A task leaves its weighted values at the start of its scratch memory, and a softmax state for each row after them.
The softmax runs over stretches that begin at fixed positions, which makes it independent of chunking.
"""

import numpy as np

from foretype.kernels.cpu.formats import STRIP, VECTOR_BYTES
from foretype.kernels.cpu.layout import STATE_BYTES
from foretype.kernels.cpu.native.primitives import floats, ints, kernel
from foretype.kernels.cpu.native.vectors import splat, store
from foretype.kernels.cpu.records import CACHE_LINE, Record
from foretype.kv import BLOCK_TOKENS

PEAK, TOTAL = range(2)  # in a softmax state: the highest score and the total weight so far
_MASKED = -1e30


@kernel
def page_of(op: Record, step: Record, row: int, position: int, kv_head: int) -> int:
    block = ints(step.blocks)[ints(step.tables)[row] + position // BLOCK_TOKENS]
    return step.cache + block * step.block_bytes + op.layer_offset + kv_head * step.page_bytes


@kernel
def rotate(op: Record, step: Record, row: int) -> None:
    """Norms and rotates one token's queries and keys in place."""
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


@kernel
def extent(step: Record, task: int) -> tuple[int, int, int, int]:
    """A task is one run of a sequence's consecutive tokens, for the query heads that share one KV head.

    Returns that head, the run's first row, its number of (token, head) pairs, and the bytes that each takes in scratch.
    """
    kv_head, run = divmod(task, step.query_runs)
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
def first_block(op: Record, position: int) -> int:
    """The position at which the first block begins that a token can see."""
    first_visible = max(position + 1 - op.window, 0) if op.window else 0
    return first_visible // BLOCK_TOKENS * BLOCK_TOKENS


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
def write_attended(op: Record, step: Record, task: int, sums: int) -> None:
    kv_head, first_row, rows, stride = extent(step, task)
    dim = step.head_dim
    group = step.heads // step.kv_heads
    softmax = sums + rows * stride
    for r in range(rows):
        token_row = first_row + r // group
        head = kv_head * group + r % group
        target = floats(op.target + token_row * op.target_stride + 4 * head * dim)
        share = np.float32(1) / floats(softmax + r * STATE_BYTES)[TOTAL]
        for i in range(dim):
            target[i] = floats(sums + r * stride)[i] * share
