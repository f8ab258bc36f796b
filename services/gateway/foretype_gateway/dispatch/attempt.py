"""One try at having the cluster compute a choice, and the states that it goes through."""

import time
from enum import StrEnum

from foretype.protocol.messages import Placed, Request


class AttemptState(StrEnum):
    SUBMITTED = "submitted"  # on its way to a queue
    QUEUED = "queued"  # Redis has taken it
    PLACED = "placed"  # the scheduler has named its workers
    RUNNING = "running"  # they have sent tokens
    ENDED = "ended"  # done, withdrawn or lost. No message about it counts any more.


# Redis's reply and the scheduler's message come over different connections, so PLACED may come without QUEUED.
_NEXT_STATES = {
    AttemptState.SUBMITTED: (AttemptState.QUEUED, AttemptState.PLACED, AttemptState.ENDED),
    AttemptState.QUEUED: (AttemptState.PLACED, AttemptState.ENDED),
    AttemptState.PLACED: (AttemptState.RUNNING, AttemptState.ENDED),
    AttemptState.RUNNING: (AttemptState.ENDED,),
    AttemptState.ENDED: (),
}
_ON_WORKERS = (AttemptState.PLACED, AttemptState.RUNNING)


class Attempt:
    __slots__ = ("id", "is_isolated", "partition", "placed_at", "request", "scheduler", "state", "workers")

    def __init__(self, request: Request, partition: int) -> None:
        self.id = request.attempt
        self.request = request
        self.partition = partition
        self.state = AttemptState.SUBMITTED
        self.scheduler = request.epoch  # the one that it was submitted to, or a later one that has adopted it
        self.workers: tuple[str, ...] = ()  # those that it still needs, the decode worker last
        self.placed_at = 0.0  # on the monotonic clock
        self.is_isolated = False  # its worker runs nothing else, so a crash there is this attempt's doing

    @property
    def is_on_workers(self) -> bool:
        return self.state in _ON_WORKERS

    @property
    def is_adopted(self) -> bool:
        return self.scheduler != self.request.epoch

    def move_to(self, state: AttemptState) -> None:
        if state not in _NEXT_STATES[self.state]:
            raise RuntimeError(f"attempt {self.id} cannot go from {self.state} to {state}")
        self.state = state

    def place(self, placed: Placed) -> None:
        self.move_to(AttemptState.PLACED)
        self.workers = workers_of(placed)
        self.placed_at = time.monotonic()

    def note_output(self, worker: str, has_tokens: bool) -> None:
        if has_tokens:
            self.is_isolated = False
            if self.state is not AttemptState.RUNNING:
                self.move_to(AttemptState.RUNNING)
        if worker == self.workers[-1]:
            self.workers = (worker,)  # the hand-off is over, so the prefill worker no longer matters


def workers_of(placed: Placed) -> tuple[str, ...]:
    return (placed.prefill_worker, placed.decode_worker) if placed.prefill_worker else (placed.decode_worker,)
