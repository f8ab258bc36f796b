"""Gated delta net layers. kv/state_layout.py describes their state.

A task takes one value head through one span, a token at a time, with its matrix in scratch memory. Every token gets the
same arithmetic, whether it is in a prompt, a draft or the journal, so no result depends on where a step began.
"""

from typing import Any

import numpy as np

from foretype.kernels.cpu.formats import VECTOR_BYTES
from foretype.kernels.cpu.native.primitives import floats, ints, kernel
from foretype.kernels.cpu.native.vectors import exp, fma, lane_sum, load, magnitude, maximum, splat, store
from foretype.kernels.cpu.records import Record
from foretype.kv.state_layout import JOURNAL_LINES, JOURNAL_TOKENS, TILE_WORDS, TOKEN_LINES

_TILE_BYTES = 4 * TILE_WORDS  # of one row. In scratch, a tile's rows lie together, and fit the L1 cache.
_SECOND, _THIRD, _FOURTH = VECTOR_BYTES, 2 * VECTOR_BYTES, 3 * VECTOR_BYTES
_LENGTH_EPS = 1e-6
_ATANH_SERIES = tuple(2 / power for power in range(15, 0, -2))  # 2 atanh(t) / t in t ** 2, the highest power first


@kernel
def recur(op: Record, step: Record, task: int, matrix: int) -> None:
    head, span = divmod(task, step.spans)
    first_row, end_row = ints(step.span_rows)[span], ints(step.span_rows)[span + 1]
    table, settled, settles = ints(step.span_tables)[span], ints(step.settled)[span], ints(step.settles)[span]
    start = ints(step.positions)[first_row]
    token_bytes = TOKEN_LINES * step.line_bytes
    window = matrix + step.key_dim * step.line_bytes  # a ring, by position
    weights = window + step.taps * token_bytes
    mixed = weights + step.taps * token_bytes

    for address in range(window if settled else matrix, mixed, VECTOR_BYTES):
        store(address, splat(0))
    for tap in range(step.taps):
        channels = op.weight + 4 * tap * (2 * step.key_heads * step.key_dim + step.value_heads * step.value_dim)
        _take_channels(step, channels, head, weights + tap * token_bytes)
    unit = op.first_head + head
    if settled:
        _move_state(step, table, unit, settled, matrix, False)

    journal = step.first_journal_line + unit * JOURNAL_LINES
    journaled_rates = floats(_line(step, table, journal + JOURNAL_LINES - 1))
    for position in range(settled, start + end_row - first_row):
        row, entry = first_row + position - start, position % JOURNAL_TOKENS
        inputs = window + position % step.taps * token_bytes
        if position < start:
            _move_token(step, table, journal + entry * TOKEN_LINES, inputs, False)
            writing, forgetting = journaled_rates[2 * entry], journaled_rates[2 * entry + 1]
        else:
            _take_channels(step, op.source + row * op.source_stride, head, inputs)
            rates = floats(op.rates + row * op.rates_stride)
            writing, forgetting = rates[head], rates[step.value_heads + head]
            if position >= settles:
                _move_token(step, table, journal + entry * TOKEN_LINES, inputs, True)
                journaled_rates[2 * entry], journaled_rates[2 * entry + 1] = writing, forgetting

        strength = splat(1) / (splat(1) + exp(splat(-writing)))
        rate, bias = floats(op.decay)[head], floats(op.decay)[step.value_heads + head]
        kept = exp(splat(rate) * _softplus(splat(forgetting + bias)))
        _convolve(step, window, weights, position, mixed)
        _update(step, matrix, mixed, strength, kept)

        if position + 1 == settles:
            _move_state(step, table, unit, settles, matrix, True)
        if position >= start:
            _write_normed(op, step, mixed + 2 * step.line_bytes, row, head)
            if ints(step.saves)[row] >= 0:
                _move_state(step, ints(step.saves)[row], unit, position + 1, matrix, True)


@kernel
def _line(step: Record, table: int, line: int) -> int:
    block = ints(step.state_blocks)[table + line // step.block_lines]
    return step.cache + block * step.block_bytes + line % step.block_lines * step.line_bytes


@kernel
def _move(stored: int, own: int, size: int, is_storing: bool) -> None:
    source, target = (own, stored) if is_storing else (stored, own)
    for i in range(0, size, VECTOR_BYTES):
        store(target + i, load(source + i))


@kernel
def _move_token(step: Record, table: int, first_line: int, inputs: int, is_storing: bool) -> None:
    for line in range(TOKEN_LINES):
        _move(_line(step, table, first_line + line), inputs + line * step.line_bytes, step.line_bytes, is_storing)


@kernel
def _move_state(step: Record, table: int, unit: int, position: int, matrix: int, is_storing: bool) -> None:
    """Between a state's blocks and scratch memory."""
    first_line = unit * step.head_lines
    for row in range(step.key_dim):
        stored = _line(step, table, first_line + row)
        for i in range(0, step.line_bytes, _TILE_BYTES):
            _move(stored + i, matrix + i * step.key_dim + row * _TILE_BYTES, _TILE_BYTES, is_storing)
    window = matrix + step.key_dim * step.line_bytes
    for age in range(step.taps - 1):
        inputs = window + (position + 1 + age) % step.taps * TOKEN_LINES * step.line_bytes
        _move_token(step, table, first_line + step.key_dim + age * TOKEN_LINES, inputs, is_storing)


@kernel
def _take_channels(step: Record, channels: int, head: int, lines: int) -> None:
    """One value head's query, key and value, each to a line whose rest stays zero."""
    key_width = step.key_heads * step.key_dim
    query = head // (step.value_heads // step.key_heads) * step.key_dim
    for line in range(TOKEN_LINES):
        is_value = line == TOKEN_LINES - 1
        source = floats(channels + 4 * (line * key_width + (head * step.value_dim if is_value else query)))
        target = floats(lines + line * step.line_bytes)
        for i in range(step.value_dim if is_value else step.key_dim):
            target[i] = source[i]


@kernel
def _softplus(x: Any) -> Any:
    small = exp(splat(0) - magnitude(x))
    t = small / (splat(2) + small)  # log(1 + small) = 2 atanh t
    series = splat(0)
    for coefficient in _ATANH_SERIES:
        series = fma(series, t * t, splat(coefficient))
    return fma(series, t, maximum(x, splat(0)))


@kernel
def _convolve(step: Record, window: int, weights: int, position: int, mixed: int) -> None:
    token_bytes = TOKEN_LINES * step.line_bytes
    for i in range(0, token_bytes, VECTOR_BYTES):
        store(mixed + i, splat(0))
    for tap in range(step.taps):
        inputs, weight = window + (position + 1 + tap) % step.taps * token_bytes, weights + tap * token_bytes
        for i in range(0, token_bytes, VECTOR_BYTES):
            store(mixed + i, fma(load(inputs + i), load(weight + i), load(mixed + i)))
    for i in range(0, token_bytes, VECTOR_BYTES):
        x = load(mixed + i)
        store(mixed + i, x / (splat(1) + exp(splat(0) - x)))


@kernel
def _dot(one: int, other: int, size: int) -> Any:
    total = splat(0)
    for i in range(0, size, VECTOR_BYTES):
        total = fma(load(one + i), load(other + i), total)
    return lane_sum(total)


@kernel
def _update(step: Record, matrix: int, query: int, strength: Any, kept: Any) -> None:
    """The delta rule. What the query then reads takes the value's place.

    The matrix fades, and what it holds under the key moves towards the value. Both vectors read the old matrix in one
    pass, and their scaling to unit length is applied to the results.
    """
    size = step.line_bytes
    key, value = query + size, query + 2 * size
    key_scale = splat(1 / np.sqrt(_dot(key, key, size) + _LENGTH_EPS))
    query_scale = splat(1 / np.sqrt((_dot(query, query, size) + _LENGTH_EPS) * step.key_dim))
    overlap = splat(_dot(query, key, size))
    for column in range(0, 4 * step.value_dim, _TILE_BYTES):
        tile = matrix + column * step.key_dim
        k0 = k1 = k2 = k3 = q0 = q1 = q2 = q3 = splat(0)
        for row in range(step.key_dim):
            at, k, q = tile + row * _TILE_BYTES, splat(floats(key)[row]), splat(floats(query)[row])
            s0, s1, s2, s3 = load(at), load(at + _SECOND), load(at + _THIRD), load(at + _FOURTH)
            k0, k1, k2, k3 = fma(s0, k, k0), fma(s1, k, k1), fma(s2, k, k2), fma(s3, k, k3)
            q0, q1, q2, q3 = fma(s0, q, q0), fma(s1, q, q1), fma(s2, q, q2), fma(s3, q, q3)

        at, held, rate = value + column, kept * key_scale, strength * key_scale
        d0, d1 = (load(at) - k0 * held) * rate, (load(at + _SECOND) - k1 * held) * rate
        d2, d3 = (load(at + _THIRD) - k2 * held) * rate, (load(at + _FOURTH) - k3 * held) * rate
        store(at, fma(d0, overlap, q0 * kept) * query_scale)
        store(at + _SECOND, fma(d1, overlap, q1 * kept) * query_scale)
        store(at + _THIRD, fma(d2, overlap, q2 * kept) * query_scale)
        store(at + _FOURTH, fma(d3, overlap, q3 * kept) * query_scale)

        for row in range(step.key_dim):
            at, k = tile + row * _TILE_BYTES, splat(floats(key)[row])
            store(at, fma(d0, k, load(at) * kept))
            store(at + _SECOND, fma(d1, k, load(at + _SECOND) * kept))
            store(at + _THIRD, fma(d2, k, load(at + _THIRD) * kept))
            store(at + _FOURTH, fma(d3, k, load(at + _FOURTH) * kept))


@kernel
def _write_normed(op: Record, step: Record, read: int, row: int, head: int) -> None:
    scale = np.float32(1 / np.sqrt(_dot(read, read, step.line_bytes) / step.value_dim + step.norm_eps))
    target = floats(op.target + row * op.target_stride + 4 * head * step.value_dim)
    for i in range(step.value_dim):
        target[i] = floats(read)[i] * scale * floats(op.delta_norm)[i]
