"""Runs a recorded plan on however many threads turn up, without the GIL.

An operation's tasks are split into a segment for each core. A thread claims them one by one, from its own segment
and then from the others, and goes on when all are done. So it knows which weights to fetch next, and yet no work
depends on it: helpers can join and leave in mid-step as other workers on the host wake and sleep.

Another process can take a thread's core in mid-task. So a thread shows a ticket for its task, and one that has waited
too long computes that task as well. Whichever takes the ticket first writes the result, and the step goes on.
"""

from typing import Any

from foretype.kernels.cpu import dense, tasks
from foretype.kernels.cpu.cores import DECODE_BIT, SLOT_BYTES, SLOTS
from foretype.kernels.cpu.native import (
    atomic_add,
    atomic_read,
    atomic_take,
    atomic_write,
    entry_point,
    inlined,
    kernel,
    longs,
    sched_yield,
    usleep,
)
from foretype.kernels.cpu.records import LINEAR, Record

# Byte offsets in the control block. Each word that threads fight over has a cache line to itself.
OPEN, INSIDE, INTERRUPTED, _TICKETS = 0, 64, 128, 192  # a ticket for each thread, and then each operation's counters
RESCUED = INTERRUPTED + 8  # counts the tasks that were written by a thread that stood in for another
_MOST_SEGMENTS = 16
_COUNTER_BYTES = 64 * (1 + _MOST_SEGMENTS)  # tasks done, then those claimed of each segment
_RESCUERS = 8  # beside the tasks done
_FIELD = 1 << 24  # a ticket has three: the operation from 1, its thread's unreported tasks, and the task

_NAP_US = 200
# A step that is outranked stands still for about 2 s, and then crawls, so that less urgent work never stops for good.
_NAPS_A_STEP, _NAPS_AN_OPERATION = 8_000, 4
_SPINS_BEFORE_YIELDING = 2_000
_YIELDS_BEFORE_RESCUING = 40  # and one more for each row, since tasks grow with the step
_YIELDS_BEFORE_SLEEPING = 200
_YIELDS_BETWEEN_STEPS = 10_000  # a few ms, to outlast a gap: a helper that sleeps is late for the next step


def control_bytes(cores: int, operations: int) -> int:
    """The block ends where one more operation's counters would begin."""
    return int(_counters.py_func(0, cores, operations))


@kernel
def _counters(control: int, cores: int, index: int) -> int:
    return control + _TICKETS + 64 * cores + _COUNTER_BYTES * index


@entry_point
def work(plan: Any, steps: Any, control: int, board: int, slot: int, cores: int, scratch: int, rank: int) -> bool:
    """Rank 0 leads one step, and returns whether it was finished. Other ranks help until steps stop coming."""
    if rank == 0:
        for index in range(len(plan)):
            for line in range(1 + min(cores, _MOST_SEGMENTS)):
                words = longs(_counters(control, cores, index) + 64 * line)
                words[0] = words[_RESCUERS // 8] = 0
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


@inlined
def _take_part(
    plan: Any, step: Record, control: int, board: int, slot: int, cores: int, scratch: int, rank: int
) -> bool:
    segments, naps = min(cores, _MOST_SEGMENTS), _NAPS_A_STEP
    for index in range(len(plan)):
        op = plan[index]
        total, done = tasks.count(op, step), _counters(control, cores, index)
        if atomic_read(done) == total:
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
        afterwards = dense.strip_of(next_product, rank % segments * tasks.count(next_product, step) // segments)
        count = 0
        for segment in range(rank, rank + segments):
            claimed = done + 64 * (1 + segment % segments)
            first, end = segment % segments * total // segments, (segment % segments + 1) * total // segments
            while first + atomic_read(claimed) < end:
                task = first + atomic_add(claimed, 1)
                if task >= end:
                    break
                goes_on = op.code == LINEAR and (task + 1 < end or (threads == 1 and task + 1 < total))
                ticket, holder = ((index + 1) * _FIELD + count) * _FIELD + task, control + _TICKETS + 64 * rank
                atomic_write(holder, ticket)
                count = _redeem(
                    op, step, holder, ticket, scratch, dense.strip_of(op, task + 1) if goes_on else afterwards
                )
        atomic_add(done, count)
        _await_the_others(op, step, control, cores, index, scratch, afterwards)
    return True


@inlined
def _redeem(op: Record, step: Record, holder: int, ticket: int, scratch: int, upcoming: int) -> int:
    """Computes a ticket's task. The first thread to do so writes it, and gets the count of tasks to report as done."""
    tasks.compute(op, step, ticket % _FIELD, scratch, upcoming)
    if not atomic_take(holder, ticket):
        return 0
    tasks.write(op, step, ticket % _FIELD, scratch)
    return ticket // _FIELD % _FIELD + 1


@inlined
def _await_the_others(
    op: Record, step: Record, control: int, cores: int, index: int, scratch: int, upcoming: int
) -> None:
    total, done = tasks.count(op, step), _counters(control, cores, index)
    patience, spins = _SPINS_BEFORE_YIELDING + _YIELDS_BEFORE_RESCUING + step.rows, 0
    while atomic_read(done) < total:
        spins += 1
        if spins == patience and atomic_add(done + _RESCUERS, 1) == 0:
            for holder in range(control + _TICKETS, control + _TICKETS + 64 * cores, 64):
                ticket = atomic_read(holder)
                if ticket // _FIELD // _FIELD == index + 1:
                    count = _redeem(op, step, holder, ticket, scratch, upcoming)
                    atomic_add(control + RESCUED, min(count, 1))
                    atomic_add(done, count)
        elif spins > patience + _YIELDS_BEFORE_SLEEPING:
            usleep(1)  # a straggler only moves to a core that is idle
        elif spins > _SPINS_BEFORE_YIELDING:
            sched_yield()
