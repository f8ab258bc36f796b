"""Gated delta net layers. kv/state_layout.py describes their state.

The columns of a head's matrix are independent. So a program of `_recur` takes a few of them through one span, a token
at a time, in registers. Those programs all read the head's window and journal, which `_journal` changes afterwards.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foretype.kernels.cuda import fused
from foretype.kernels.cuda.inputs import StepView
from foretype.kernels.torch_model import TorchModel
from foretype.kv.state_layout import JOURNAL_LINES, JOURNAL_TOKENS, TOKEN_LINES

_COLUMNS = 32
_QUERY, _KEY, _VALUE = map(tl.constexpr, range(TOKEN_LINES))
_TOKEN_LINES, _JOURNAL_TOKENS, _JOURNAL_LINES = map(tl.constexpr, (TOKEN_LINES, JOURNAL_TOKENS, JOURNAL_LINES))


class _Sizes(NamedTuple):
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    channels: int
    line_words: int
    head_lines: int
    block_lines: int
    block_words: int
    first_journal_line: int
    working_blocks: int


class _Head(NamedTuple):
    """Where a program finds one head's inputs."""

    number: tl.tensor
    pool: tl.tensor
    table: tl.tensor  # of the working state
    first_line: tl.tensor
    journal: tl.tensor  # its first line
    settled: tl.tensor
    start: tl.tensor
    inputs: tl.tensor  # of the span's first row


def recur(model: TorchModel, lines: Tensor, step: StepView, inputs: Tensor, rates: Tensor, layer: int) -> Tensor:
    """`lines` is the pool, as [blocks, lines, words]."""
    config, layout, states = model.config, model.states, step.states
    net = config.delta_net
    assert net and states
    sizes = _Sizes(
        *(net.key_heads, net.value_heads, net.key_dim, net.value_dim, net.taps, net.channels),
        *(layout.line_words, layout.head_lines, layout.block_lines, lines.stride(0)),
        *(layout.first_journal_line, layout.working_blocks),
    )
    first_head = config.index_in_cache(layer) * net.value_heads
    shared = inputs, rates, lines, step.positions, step.tables, step.blocks, *states[:4], first_head
    constants = {"SIZES": sizes, "TAPS": triton.next_power_of_2(net.taps)}
    read = inputs.new_zeros(len(inputs), net.value_width)  # zeros, as padding rows are in no span
    _recur[len(states.firsts), net.value_heads, triton.cdiv(net.value_dim, _COLUMNS)](
        *shared,
        states.saves,
        states.saved_blocks,
        model.weights[f"{layer}.convolution"],
        model.weights[f"{layer}.decay"],
        read,
        **constants,
        ROWS=triton.next_power_of_2(net.key_dim),
        COLUMNS=_COLUMNS,
    )
    width = triton.next_power_of_2(layout.line_words)
    _journal[len(states.firsts), net.value_heads](*shared, **constants, WIDTH=width, num_warps=8)
    return fused.norm(read.view(-1, net.value_dim), model.weights[f"{layer}.delta_norm"], None, config).view_as(read)


@triton.jit(do_not_specialize=["first_head"])
def _recur(
    inputs: tl.tensor,
    rates: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    all_settled: tl.tensor,
    all_settles: tl.tensor,
    first_head: tl.tensor,
    saves: tl.tensor,
    saved_blocks: tl.tensor,
    convolution: tl.tensor,
    decay: tl.tensor,
    out: tl.tensor,
    SIZES: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    span = tl.program_id(0)
    first_row, count, settles = tl.load(firsts + span), tl.load(counts + span), tl.load(all_settles + span)
    if count == 0:  # padding
        return
    head = _find_head(inputs, pool, positions, tables, blocks, first_row, all_settled, first_head, SIZES)
    rows, columns = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_matrix = (rows[:, None] < SIZES.key_dim) & (columns[None, :] < SIZES.value_dim)
    matrix_lines = head.first_line + tl.minimum(rows[:, None], SIZES.key_dim - 1)
    own_matrix = _line(pool, head.table, matrix_lines, SIZES) + columns[None, :]
    matrix = tl.load(own_matrix, mask=in_matrix & (head.settled > 0), other=0.0)

    taps = tl.arange(0, TAPS)[:, None]
    query_weights = _weights(convolution, head, taps, _QUERY, rows, SIZES)
    key_weights = _weights(convolution, head, taps, _KEY, rows, SIZES)
    value_weights = _weights(convolution, head, taps, _VALUE, columns, SIZES)
    rate, bias = tl.load(decay + head.number), tl.load(decay + SIZES.heads + head.number)
    journaled_rates = _line(pool, head.table, head.journal + _JOURNAL_LINES - 1, SIZES)

    for index in range(head.settled - head.start, count):
        position, row = head.start + index, first_row + index
        is_new = position >= head.start
        seen = tl.where(taps < SIZES.taps, position - (SIZES.taps - 1) + taps, -1)
        queries = _inputs_at(head, seen, _QUERY, rows, SIZES)
        keys = _inputs_at(head, seen, _KEY, rows, SIZES)
        values = _inputs_at(head, seen, _VALUE, columns, SIZES)
        query, key = _unit(_convolved(queries, query_weights)), _unit(_convolved(keys, key_weights))
        new_rates, old_rates = (
            rates + row * (2 * SIZES.heads) + head.number,
            journaled_rates + position % _JOURNAL_TOKENS * 2,
        )
        writing = _either(is_new, new_rates, ~is_new, old_rates)
        forgetting = _either(is_new, new_rates + SIZES.heads, ~is_new, old_rates + 1)

        # The matrix fades, and what it holds under the key moves towards the value. Then the query reads it.
        matrix *= tl.exp(rate * _softplus(forgetting + bias))
        change = (_convolved(values, value_weights) - tl.sum(matrix * key[:, None], 0)) * _sigmoid(writing)
        matrix += key[:, None] * change[None, :]
        read = tl.sum(matrix * query[:, None], 0) * SIZES.key_dim**-0.5
        target = out + (row * SIZES.heads + head.number) * SIZES.value_dim + columns
        tl.store(target, read.to(out.dtype.element_ty), mask=is_new & (columns < SIZES.value_dim))

        if position + 1 == settles:
            tl.store(own_matrix, matrix, mask=in_matrix)
        save = tl.load(saves + row, mask=is_new, other=-1)
        if save >= 0:
            table = saved_blocks + save
            tl.store(_line(pool, table, matrix_lines, SIZES) + columns[None, :], matrix, mask=in_matrix)
            _store_window(head, table, taps - 1, _QUERY, rows, queries, SIZES)
            _store_window(head, table, taps - 1, _KEY, rows, keys, SIZES)
            _store_window(head, table, taps - 1, _VALUE, columns, values, SIZES)


@triton.jit(do_not_specialize=["first_head"])
def _journal(
    inputs: tl.tensor,
    rates: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    all_settled: tl.tensor,
    all_settles: tl.tensor,
    first_head: tl.tensor,
    SIZES: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Moves the window to where the state has been settled, and notes the span's tokens after that."""
    span = tl.program_id(0)
    first_row, count, settles = tl.load(firsts + span), tl.load(counts + span), tl.load(all_settles + span)
    if count == 0:
        return
    head = _find_head(inputs, pool, positions, tables, blocks, first_row, all_settled, first_head, SIZES)
    dims, ages = tl.arange(0, WIDTH), tl.arange(0, TAPS)[:, None]
    kept = tl.where(ages < SIZES.taps - 1, settles - (SIZES.taps - 1) + ages, -1)
    noted = tl.maximum(settles, head.start) + tl.arange(0, _JOURNAL_TOKENS)[:, None]
    is_noted, entries = noted < head.start + count, noted % _JOURNAL_TOKENS
    for kind in tl.static_range(_TOKEN_LINES):
        window = _inputs_at(head, kept, kind, dims, SIZES)
        tokens = _inputs_at(head, tl.where(is_noted, noted, -1), kind, dims, SIZES)
        tl.debug_barrier()  # other warps read what this one is about to overwrite
        _store_window(head, head.table, ages, kind, dims, window, SIZES)
        lines = _line(pool, head.table, head.journal + entries * _TOKEN_LINES + kind, SIZES)
        tl.store(lines + dims[None, :], tokens, mask=is_noted & _is_inside(kind, dims, SIZES))

    pair = tl.arange(0, 2)[None, :]
    sources = rates + ((first_row + noted - head.start) * 2 + pair) * SIZES.heads + head.number
    targets = _line(pool, head.table, head.journal + _JOURNAL_LINES - 1, SIZES) + 2 * entries + pair
    tl.store(targets, tl.load(sources, mask=is_noted).to(tl.float32), mask=is_noted)


@triton.jit
def _find_head(
    inputs: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    first_row: tl.tensor,
    all_settled: tl.tensor,
    first_head: tl.tensor,
    SIZES: tl.constexpr,
) -> _Head:
    number = tl.program_id(1)
    return _Head(
        number,
        pool,
        blocks + tl.load(tables + first_row) - SIZES.working_blocks,
        (first_head + number) * SIZES.head_lines,
        SIZES.first_journal_line + (first_head + number) * _JOURNAL_LINES,
        tl.load(all_settled + tl.program_id(0)),
        tl.load(positions + first_row),
        inputs + first_row * SIZES.channels,
    )


@triton.jit
def _line(pool: tl.tensor, table: tl.tensor, line: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    block = tl.load(table + line // SIZES.block_lines).to(tl.int64)
    return pool + block * SIZES.block_words + line % SIZES.block_lines * SIZES.line_words


@triton.jit
def _is_inside(KIND: tl.constexpr, dims: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return dims[None, :] < (SIZES.value_dim if KIND == _VALUE else SIZES.key_dim)


@triton.jit
def _channels(head: _Head, KIND: tl.constexpr, dims: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    if KIND == _VALUE:
        own_start = head.number * SIZES.value_dim
    else:
        own_start = head.number // (SIZES.heads // SIZES.key_heads) * SIZES.key_dim
    return KIND * SIZES.key_heads * SIZES.key_dim + own_start + dims[None, :]


@triton.jit
def _weights(
    convolution: tl.tensor, head: _Head, taps: tl.tensor, KIND: tl.constexpr, dims: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    inside = (taps < SIZES.taps) & _is_inside(KIND, dims, SIZES)
    return tl.load(convolution + taps * SIZES.channels + _channels(head, KIND, dims, SIZES), mask=inside, other=0.0)


@triton.jit
def _inputs_at(head: _Head, at: tl.tensor, KIND: tl.constexpr, dims: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """[positions, dims], from the window, the journal or the span. Zeros for a position below 0."""
    inside = (at >= 0) & _is_inside(KIND, dims, SIZES)
    age = tl.maximum(at - head.settled + SIZES.taps - 1, 0)
    in_window = head.first_line + SIZES.key_dim + age * _TOKEN_LINES
    line = tl.where(at < head.settled, in_window, head.journal + tl.maximum(at, 0) % _JOURNAL_TOKENS * _TOKEN_LINES)
    stored = _line(head.pool, head.table, line + KIND, SIZES) + dims[None, :]
    new = head.inputs + (at - head.start) * SIZES.channels + _channels(head, KIND, dims, SIZES)
    return _either(inside & (at >= head.start), new, inside & (at < head.start), stored)


@triton.jit
def _store_window(
    head: _Head,
    table: tl.tensor,
    ages: tl.tensor,
    KIND: tl.constexpr,
    dims: tl.tensor,
    tokens: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    is_kept = (ages >= 0) & (ages < SIZES.taps - 1)
    lines = head.first_line + tl.where(is_kept, SIZES.key_dim + ages * _TOKEN_LINES + KIND, 0)
    tl.store(
        _line(head.pool, table, lines, SIZES) + dims[None, :], tokens, mask=is_kept & _is_inside(KIND, dims, SIZES)
    )


@triton.jit
def _either(is_new: tl.tensor, new: tl.tensor, is_stored: tl.tensor, stored: tl.tensor) -> tl.tensor:
    return tl.load(new, mask=is_new, other=0.0).to(tl.float32) + tl.load(stored, mask=is_stored, other=0.0)


@triton.jit
def _convolved(tokens: tl.tensor, weights: tl.tensor) -> tl.tensor:
    mixed = tl.sum(tokens * weights, 0)
    return mixed * _sigmoid(mixed)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(tl.maximum(x, -80.0))  # below that, the exponential overflows


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """A head that remembers for long has a tiny result, which the logarithm of 1 + small would round away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
