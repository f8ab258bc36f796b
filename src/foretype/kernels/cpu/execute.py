"""Runs a recorded plan on however many threads turn up, without the GIL.

An operation's tasks are split into a segment for each core. A thread claims them one by one, from its own segment
and then from the others, and goes on when all are done. So it knows which weights to fetch next, and yet no work
depends on it: helpers can join and leave in mid-step as other workers on the host wake and sleep.
"""

from typing import Any

from foretype.kernels.cpu import attention, dense, screen
from foretype.kernels.cpu.cores import DECODE_BIT, SLOT_BYTES, SLOTS
from foretype.kernels.cpu.native import (
    atomic_add,
    atomic_read,
    atomic_write,
    entry_point,
    ints,
    kernel,
    sched_yield,
    usleep,
)
from foretype.kernels.cpu.records import ALWAYS, ATTEND, EMBED, LINEAR, NORM, QUANTIZE, REFINE, STORE_KV, Record

# Byte offsets in the control block. Each word that threads fight over has a cache line to itself.
OPEN, INSIDE, INTERRUPTED, COUNTERS = 0, 64, 128, 192
_MOST_SEGMENTS = 16
COUNTER_BYTES = 64 * (1 + _MOST_SEGMENTS)  # for each operation: tasks done, then those claimed of each segment

_NAP_US = 200
# A step that is outranked stands still for about 2 s, and then crawls, so that less urgent work never stops for good.
_NAPS_A_STEP, _NAPS_AN_OPERATION = 8_000, 4
_SPINS_BEFORE_YIELDING = 2_000
_YIELDS_BEFORE_SLEEPING = 200
_YIELDS_BETWEEN_STEPS = 1_500


@entry_point
def work(plan: Any, steps: Any, control: int, board: int, slot: int, cores: int, scratch: int, rank: int) -> bool:
    """Rank 0 leads one step, and returns whether it was finished. Other ranks help until steps stop coming."""
    if rank == 0:
        for index in range(len(plan)):
            for line in range(1 + min(cores, _MOST_SEGMENTS)):
                ints(control + COUNTERS + index * COUNTER_BYTES + 64 * line)[0] = 0
        atomic_write(control + OPEN, 1)
        finished = _take_part(plan, steps[0], control, board, slot, cores, scratch, rank)
        atomic_write(control + OPEN, 0)
        while atomic_read(control + INSIDE):
            sched_yield()
        return finished

    idle = 0
    while idle < _YIELDS_BETWEEN_STEPS and atomic_read(board + slot * SLOT_BYTES):
        if _share(board, slot, cores) <= rank:
            usleep(_NAP_US)
        elif atomic_read(control + OPEN):
            idle = 0
            atomic_add(control + INSIDE, 1)
            if atomic_read(control + OPEN):  # again: the leader may have closed it before it could see us
                _take_part(plan, steps[0], control, board, slot, cores, scratch, rank)
            atomic_add(control + INSIDE, -1)
        else:
            idle += 1
        sched_yield()
    return True


@kernel
def _share(board: int, slot: int, cores: int) -> int:
    """This worker's cores: an equal part among the most urgent busy workers, with the remainder to decode first."""
    mine = atomic_read(board + slot * SLOT_BYTES)
    peers, before = 1, 0
    for other in range(SLOTS):
        theirs = atomic_read(board + other * SLOT_BYTES)
        if other == slot or theirs == 0:
            continue
        if theirs | DECODE_BIT > mine | DECODE_BIT:
            return 0
        if theirs | DECODE_BIT == mine | DECODE_BIT:
            peers += 1
            before += theirs > mine or (theirs == mine and other < slot)
    return max(1, cores // peers + (before < cores % peers))


@kernel
def _take_part(
    plan: Any, step: Record, control: int, board: int, slot: int, cores: int, scratch: int, rank: int
) -> bool:
    segments, naps = min(cores, _MOST_SEGMENTS), _NAPS_A_STEP
    for index in range(len(plan)):
        op = plan[index]
        tasks, done = _tasks(op, step), control + COUNTERS + index * COUNTER_BYTES
        if atomic_read(done) == tasks:
            continue

        threads = _share(board, slot, cores)
        if rank > 0 and threads <= rank:
            return False
        naps = max(naps, _NAPS_AN_OPERATION)
        while threads == 0 and naps > 0 and not atomic_read(control + INTERRUPTED):
            usleep(_NAP_US)
            threads, naps = _share(board, slot, cores), naps - 1
        if atomic_read(control + INTERRUPTED):
            return False

        next_product = plan[op.next_product]
        afterwards = dense.strip_of(next_product, rank % segments * _tasks(next_product, step) // segments)
        count = 0
        for segment in range(rank, rank + segments):
            claimed = done + 64 * (1 + segment % segments)
            first, end = segment % segments * tasks // segments, (segment % segments + 1) * tasks // segments
            while first + atomic_read(claimed) < end:
                task = first + atomic_add(claimed, 1)
                if task >= end:
                    break
                goes_on = op.code == LINEAR and (task + 1 < end or (threads == 1 and task + 1 < tasks))
                _perform(op, step, task, scratch, dense.strip_of(op, task + 1) if goes_on else afterwards)
                count += 1
        atomic_add(done, count)
        spins = 0
        while atomic_read(done) < tasks:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING + _YIELDS_BEFORE_SLEEPING:
                usleep(1)  # another process has taken the straggler's core, and it only moves to one that is idle
            elif spins > _SPINS_BEFORE_YIELDING:
                sched_yield()
    return True


@kernel
def _tasks(op: Record, step: Record) -> int:
    if op.when != ALWAYS and op.when != step.head:
        return 0
    rows = step.wanted_rows if op.wanted_only else step.rows
    if op.code == LINEAR:
        return dense.linear_tasks(op, rows)
    return step.query_runs * step.kv_heads if op.code == ATTEND else rows


@kernel
def _perform(op: Record, step: Record, task: int, scratch: int, upcoming: int) -> None:
    if op.code == LINEAR:
        dense.linear(op, step.wanted_rows if op.wanted_only else step.rows, task, scratch, upcoming)
    elif op.code == ATTEND:
        attention.attend(op, step, task, scratch)
    elif op.code == NORM:
        dense.norm(op, step, task)
    elif op.code == STORE_KV:
        attention.store_kv(op, step, task)
    elif op.code == QUANTIZE:
        dense.quantize(op, task)
    elif op.code == REFINE:
        screen.refine(op, step, task, scratch)
    elif op.code == EMBED:
        dense.embed(op, step, task)
    else:
        dense.pick(op, step, task)
