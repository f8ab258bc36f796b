"""Splits an operation into tasks.

A task has two phases. `compute` is the long one, and changes only its own thread's scratch memory, so two threads may
run it for the same task. `write` stores the result, and runs once.
"""

from foretype.kernels.cpu.native import attention, delta_net, dense, experts, float_attention, integer_attention, screen
from foretype.kernels.cpu.native.primitives import inlined, ints, kernel
from foretype.kernels.cpu.native.quantize import quantize
from foretype.kernels.cpu.records import (
    ALWAYS,
    ATTEND,
    COMBINE,
    EMBED,
    GATE,
    GROUP,
    LINEAR,
    MERGE,
    NORM,
    PICK,
    QUANTIZE,
    RECUR,
    REFINE,
    ROUTE,
    STORE_KV,
    Record,
)
from foretype.kv import BLOCK_TOKENS


@kernel
def count(op: Record, step: Record) -> int:
    if op.when != ALWAYS and op.when != step.head:
        return 0
    if op.code == LINEAR:
        return dense.linear_tasks(op, _rows(op, step))
    if op.code == ATTEND:
        return step.pieces * step.kv_heads
    if op.code == RECUR:
        return step.spans * step.value_heads
    if op.code == GROUP:
        return 1
    return _rows(op, step)


@inlined
def compute(op: Record, step: Record, task: int, scratch: int, upcoming: int) -> None:
    """`upcoming` is the address to prefetch: the strip that this thread will probably take next."""
    if op.prunable and _is_unread(op, step, task):
        pass
    elif op.code == LINEAR:
        first, rows, _strip = dense.band_and_strip(op, _rows(op, step), task)
        dense.multiply_strip(op, first, rows, task, scratch, upcoming)
    elif op.code == ATTEND and step.int16_pages:
        integer_attention.attend(op, step, task, scratch)
    elif op.code == ATTEND:
        float_attention.attend(op, step, task, scratch)


@kernel
def write(op: Record, step: Record, task: int, scratch: int) -> None:
    if op.prunable and _is_unread(op, step, task):
        return
    if op.code == LINEAR:
        first, rows, strip = dense.band_and_strip(op, _rows(op, step), task)
        dense.write_strip(op, first, rows, strip, scratch)
    elif op.code == ATTEND:
        attention.write_partials(step, task, scratch)
    elif op.code == NORM:
        dense.norm(op, step, task)
    elif op.code == MERGE:
        attention.merge(op, step, task, scratch)
    elif op.code == STORE_KV:
        _store_kv(op, step, task, scratch)
    elif op.code == REFINE:
        screen.refine(op, step, task, scratch)
    elif op.code == EMBED:
        dense.embed(op, step, task)
    elif op.code == PICK:
        dense.pick(op, step, task)
    elif op.code == ROUTE:
        experts.route(op, task)
    elif op.code == GROUP:
        experts.group(op, _rows(op, step))
    elif op.code == COMBINE:
        experts.combine(op, task)
    elif op.code == RECUR:
        delta_net.recur(op, step, task, scratch)
    elif op.code == GATE:
        dense.gate(op, task)
    if op.rounded and op.code in (NORM, MERGE, PICK, GATE, QUANTIZE):
        quantize(op, task, scratch)


@kernel
def _is_unread(op: Record, step: Record, task: int) -> bool:
    """Whether none of the task's rows is wanted. Of the last layer, the others need only their keys and values."""
    first, rows = task, 1
    if op.code == LINEAR:
        first, rows, strip = dense.band_and_strip(op, step.rows, task)
        if strip >= op.prunable:
            return False
    elif op.code == ATTEND:
        run = ints(step.piece_runs)[task % step.pieces]
        first, rows = ints(step.runs)[run], ints(step.runs)[run + 1] - ints(step.runs)[run]
    for index in range(step.wanted_rows):
        if ints(step.wanted)[index] >= first:
            return bool(ints(step.wanted)[index] >= first + rows)
    return True


@inlined
def _store_kv(op: Record, step: Record, row: int, scratch: int) -> None:
    attention.rotate(op, step, row)
    position = ints(step.positions)[row]
    for kv_head in range(step.kv_heads):
        page = attention.page_of(op, step, row, position, kv_head)
        key = op.source + row * op.source_stride + 4 * (step.heads + kv_head) * step.head_dim
        value = key + 4 * step.kv_heads * step.head_dim
        if step.int16_pages:
            integer_attention.store_token(step, page, position % BLOCK_TOKENS, key, value, scratch)
        else:
            float_attention.store_token(step, page, position % BLOCK_TOKENS, key, value)


@kernel
def _rows(op: Record, step: Record) -> int:
    return op.copies * (step.wanted_rows if op.wanted_only else step.rows)
