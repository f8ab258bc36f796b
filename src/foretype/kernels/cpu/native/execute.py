"""Runs a recorded plan, without the GIL, on a number of threads that may change in mid-step.

An operation's tasks are split into one segment for each core. A thread claims tasks one by one, first from its own
segment and then from the others, and moves to the next operation when all are done. Having its own segment tells it
which weights to prefetch. No task is tied to a thread, so helper threads can join and leave as other workers on the
host wake and sleep.

Another process can preempt a thread in mid-task. So each thread publishes a ticket that names its current task, and a
thread that has waited too long computes that task as well: a rescue. Whichever thread clears the ticket first writes
the result.
"""

from foretype.kernels.cpu.cores import DECODE_BIT, LATEST_MODEL, SLOT_BYTES, SLOTS
from foretype.kernels.cpu.layout import (
    HELPERS_INSIDE,
    INTERRUPTED,
    MAX_SEGMENTS,
    RESCUED,
    STEP_OPEN,
    TICKETS,
    control_bytes,
)
from foretype.kernels.cpu.native import dense, tasks
from foretype.kernels.cpu.native.primitives import (
    atomic_add,
    atomic_read,
    atomic_take,
    atomic_write,
    inlined,
    kernel,
    longs,
    record_reader,
    sched_yield,
    usleep,
)
from foretype.kernels.cpu.records import CACHE_LINE, LINEAR, OPERATION, STEP, Record

_RESCUERS = 8  # byte offset, in an operation's first line of counters, of the threads that have set out to rescue

# A ticket is three digits in this base. From the highest: the operation's index plus 1, so that no ticket is 0; the
# tasks that the thread has finished and not yet added to the tasks done; and the task.
_TICKET_BASE = 1 << 24

# While a more urgent worker has the cores, a step naps for up to about 2 s in all. After that it takes only a few naps
# before each operation, so that less urgent work cannot starve.
_NAP_US = 200
_NAPS_PER_STEP = 8_000
_NAPS_PER_OPERATION = 4

_SPINS_BEFORE_YIELDING = 2_000
_YIELDS_BEFORE_RESCUING = 40  # and one more for each row, since tasks grow with the step
_YIELDS_BEFORE_SLEEPING = 200
_YIELDS_BEFORE_LEAVING = 20  # a helper can wake before its leader has begun
_YIELDS_BETWEEN_STEPS = 10_000  # a few ms: a helper that slept between two steps would be late for the second


_counters_offset = kernel(control_bytes)
_operation_at, _step_at = record_reader(OPERATION), record_reader(STEP)
_OPERATION_BYTES = OPERATION.itemsize


def work(
    plan: int, count: int, step: int, control: int, board: int, slot: int, cores: int, scratch: int, rank: int
) -> int:
    """Rank 0 leads one step, and returns whether it was finished. Other ranks help until steps stop coming."""
    latest_model = board + slot * SLOT_BYTES + LATEST_MODEL
    if rank == 0:
        atomic_write(latest_model, control)
        for index in range(count):
            for line in range(1 + min(cores, MAX_SEGMENTS)):
                words = longs(control + _counters_offset(cores, index) + CACHE_LINE * line)
                words[0] = 0
                words[_RESCUERS // 8] = 0
        atomic_write(control + STEP_OPEN, 1)
        finished = _run_operations(plan, count, _step_at(step), control, board, slot, cores, scratch, rank)
        atomic_write(control + STEP_OPEN, 0)
        while atomic_read(control + HELPERS_INSIDE):
            sched_yield()
        return finished

    idle_yields = 0
    while idle_yields < _YIELDS_BETWEEN_STEPS and atomic_read(board + slot * SLOT_BYTES):
        if idle_yields > _YIELDS_BEFORE_LEAVING and atomic_read(latest_model) != control:
            break  # that model has helpers of its own
        if _allotted_cores(board, slot, cores) <= rank:
            usleep(_NAP_US)
        elif atomic_read(control + STEP_OPEN):
            idle_yields = 0
            atomic_add(control + HELPERS_INSIDE, 1)
            # Check again: the leader may have closed the step before this thread was counted.
            if atomic_read(control + STEP_OPEN):
                _run_operations(plan, count, _step_at(step), control, board, slot, cores, scratch, rank)
            atomic_add(control + HELPERS_INSIDE, -1)
        else:
            idle_yields += 1
        sched_yield()
    return True


@kernel
def _allotted_cores(board: int, slot: int, cores: int) -> int:
    """An equal share among the most urgent busy workers, and none for the others. Decode workers get the remainder."""
    own_claim = atomic_read(board + slot * SLOT_BYTES)
    own_urgency = own_claim | DECODE_BIT  # with that bit set in both, two claims compare by urgency alone
    peers = 1  # equally urgent workers, including this one
    peers_ahead = 0  # those of them that get a core of the remainder before this one
    for other in range(SLOTS):
        claim = atomic_read(board + other * SLOT_BYTES)
        if other == slot or claim == 0:
            continue
        urgency = claim | DECODE_BIT
        if urgency > own_urgency:
            return 0
        if urgency == own_urgency:
            peers += 1
            if claim > own_claim or (claim == own_claim and other < slot):
                peers_ahead += 1
    share = cores // peers
    if peers_ahead < cores % peers:
        share += 1
    return max(1, share)


@inlined
def _run_operations(
    plan: int, count: int, step: Record, control: int, board: int, slot: int, cores: int, scratch: int, rank: int
) -> bool:
    """One thread's part of a step. False if the step was interrupted, or if this helper has to give up its core."""
    segments = min(cores, MAX_SEGMENTS)
    naps_left = _NAPS_PER_STEP
    ticket_address = control + TICKETS + CACHE_LINE * rank
    for index in range(count):
        op = _operation_at(plan + index * _OPERATION_BYTES)
        total = tasks.count(op, step)
        done_address = control + _counters_offset(cores, index)
        if atomic_read(done_address) == total:
            continue

        threads = _allotted_cores(board, slot, cores)
        if rank > 0 and threads <= rank:
            return False
        naps_left = max(naps_left, _NAPS_PER_OPERATION)
        while threads == 0 and naps_left > 0 and not atomic_read(control + INTERRUPTED):
            usleep(_NAP_US)
            threads = _allotted_cores(board, slot, cores)
            naps_left -= 1
        if atomic_read(control + INTERRUPTED) and not step.value_heads:  # a state cannot be left half updated
            return False

        # When it runs out of strips here, the thread prefetches the first of its segment of the next matrix product.
        next_product = _operation_at(plan + op.next_product * _OPERATION_BYTES)
        next_products_task = (rank % segments) * tasks.count(next_product, step) // segments
        next_products_strip = dense.strip_of(next_product, next_products_task)
        unreported = 0  # tasks that this thread has finished and not yet added to the tasks done
        for turn in range(rank, rank + segments):
            segment = turn % segments
            claimed_address = done_address + CACHE_LINE * (1 + segment)
            first = segment * total // segments
            end = (segment + 1) * total // segments
            while first + atomic_read(claimed_address) < end:
                task = first + atomic_add(claimed_address, 1)
                if task >= end:
                    break
                # A lone thread goes straight on into the next segment.
                takes_next_strip = op.code == LINEAR and (task + 1 < end or (threads == 1 and task + 1 < total))
                ticket = ((index + 1) * _TICKET_BASE + unreported) * _TICKET_BASE + task
                atomic_write(ticket_address, ticket)
                upcoming = dense.strip_of(op, task + 1) if takes_next_strip else next_products_strip
                unreported = _run_task(op, step, ticket_address, ticket, scratch, upcoming)
        atomic_add(done_address, unreported)
        _wait_or_rescue(op, step, control, cores, index, scratch, next_products_strip)
    return True


@inlined
def _run_task(op: Record, step: Record, ticket_address: int, ticket: int, scratch: int, upcoming: int) -> int:
    """Computes a ticket's task, and writes the result unless another thread has cleared the ticket first.

    Returns how many tasks the caller now has to report as done: this one and the ticket's unreported ones, or 0.
    """
    task = ticket % _TICKET_BASE
    tasks.compute(op, step, task, scratch, upcoming)
    if not atomic_take(ticket_address, ticket):
        return 0
    tasks.write(op, step, task, scratch)
    unreported = ticket // _TICKET_BASE % _TICKET_BASE
    return unreported + 1


@inlined
def _wait_or_rescue(
    op: Record, step: Record, control: int, cores: int, index: int, scratch: int, upcoming: int
) -> None:
    """Waits until all tasks of the operation are done. The first thread to wait too long runs the unfinished ones."""
    total = tasks.count(op, step)
    done_address = control + _counters_offset(cores, index)
    rescue_at = _SPINS_BEFORE_YIELDING + _YIELDS_BEFORE_RESCUING + step.rows
    spins = 0
    while atomic_read(done_address) < total:
        spins += 1
        if spins == rescue_at and atomic_add(done_address + _RESCUERS, 1) == 0:
            tickets = control + TICKETS
            for ticket_address in range(tickets, tickets + CACHE_LINE * cores, CACHE_LINE):
                ticket = atomic_read(ticket_address)
                is_of_this_operation = ticket // _TICKET_BASE // _TICKET_BASE == index + 1
                if is_of_this_operation:
                    finished = _run_task(op, step, ticket_address, ticket, scratch, upcoming)
                    atomic_add(control + RESCUED, min(finished, 1))
                    atomic_add(done_address, finished)
        elif spins > rescue_at + _YIELDS_BEFORE_SLEEPING:
            usleep(1)  # leave this core idle, so that the system moves the preempted thread to it
        elif spins > _SPINS_BEFORE_YIELDING:
            sched_yield()
