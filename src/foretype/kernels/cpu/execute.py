"""Runs a recorded plan on however many threads turn up, without the GIL.

Threads claim an operation's tasks from a counter, and go on when all of them are done. No thread owns a part of the
work, so helpers can join and leave in mid-step as other workers on the host wake and sleep.
"""

from typing import Any

from foretype.kernels.cpu import attention, dense
from foretype.kernels.cpu.cores import DECODE_BIT, SLOT_BYTES, SLOTS
from foretype.kernels.cpu.native import atomic_add, atomic_read, atomic_write, entry_point, kernel, sched_yield, usleep
from foretype.kernels.cpu.records import ATTEND, EMBED, LINEAR, NORM, QUANTIZE, STORE_KV, Record

# Byte offsets in the control block. Each word that threads fight over has a cache line to itself.
OPEN, INSIDE, INTERRUPTED, COUNTERS = 0, 64, 128, 192
COUNTER_BYTES = 128  # for each operation: tasks claimed, and a line later, tasks done

_NAP_US = 200
_NAPS_WHEN_OUTRANKED = 4  # for each operation; bounded, so that less urgent work crawls and never stops
_SPINS_BEFORE_YIELDING = 2_000
_YIELDS_BETWEEN_STEPS = 1_500


@entry_point
def work(plan: Any, steps: Any, control: int, board: int, slot: int, cores: int, scratch: int, rank: int) -> bool:
    """Rank 0 leads one step, and returns whether it was finished. Other ranks help until steps stop coming."""
    if rank == 0:
        for i in range(2 * len(plan)):
            atomic_write(control + COUNTERS + 64 * i, 0)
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
    for index in range(len(plan)):
        op = plan[index]
        rows = step.wanted_rows if op.wanted_only else step.rows
        tasks = rows
        if op.code == LINEAR:
            tasks = dense.linear_tasks(op, rows)
        elif op.code == ATTEND:
            tasks = step.query_runs * step.kv_heads
        claimed = control + COUNTERS + index * COUNTER_BYTES
        done = claimed + 64
        if atomic_read(done) == tasks:
            continue

        threads = _share(board, slot, cores)
        if rank > 0 and threads <= rank:
            return False
        for _ in range(_NAPS_WHEN_OUTRANKED):
            if threads == 0 and not atomic_read(control + INTERRUPTED):
                usleep(_NAP_US)
                threads = _share(board, slot, cores)
        if atomic_read(control + INTERRUPTED):
            return False

        while atomic_read(claimed) < tasks:
            # Long runs keep the prefetcher going, and short ones at the end let the threads finish together.
            count = max(1, (tasks - atomic_read(claimed)) // (2 * max(threads, 1)))
            first = atomic_add(claimed, count)
            count = min(count, tasks - first)
            for task in range(first, first + count):
                _perform(op, step, rows, task, scratch)
            if count > 0:
                atomic_add(done, count)
        spins = 0
        while atomic_read(done) < tasks:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                sched_yield()
    return True


@kernel
def _perform(op: Record, step: Record, rows: int, task: int, scratch: int) -> None:
    if op.code == LINEAR:
        dense.linear(op, rows, task, scratch)
    elif op.code == ATTEND:
        attention.attend(op, step, task, scratch)
    elif op.code == NORM:
        dense.norm(op, step, task)
    elif op.code == STORE_KV:
        attention.store_kv(op, step, task)
    elif op.code == QUANTIZE:
        dense.quantize(op, task)
    elif op.code == EMBED:
        dense.embed(op, step, task)
    else:
        dense.pick(op, step, task)
