"""Groups the requests that are bound for one prefill worker."""

from dataclasses import dataclass, field

from foretype.startup.settings import SchedulerSettings
from foretype_scheduler.attempt import Attempt, State
from foretype_scheduler.fleet import WorkerLoad

_SMALLEST_BUCKET_TOKENS = 64

_Group = tuple[str, int]  # a worker's id and a length bucket


@dataclass
class PendingBatch:
    worker: WorkerLoad
    closes_at: float
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(attempt.uncached_tokens for attempt in self.attempts)


class Microbatcher:
    """A worker has one model, revision and tokenizer, so requests are grouped by worker and length bucket.

    Sampling options are per row, so they do not affect the grouping.
    """

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._open: dict[_Group, PendingBatch] = {}  # the earliest to close first
        self._closed: list[PendingBatch] = []

    @property
    def are_pending(self) -> bool:
        return bool(self._open or self._closed)

    def add(self, attempt: Attempt, worker: WorkerLoad, now: float) -> None:
        settings = self._settings
        group = (worker.id, _length_bucket(attempt))
        if group in self._open and self._open[group].tokens + attempt.uncached_tokens > settings.max_batch_tokens:
            self._close(group)
        if group not in self._open:
            self._open[group] = PendingBatch(worker, closes_at=now + settings.max_batch_delay_ms / 1000)
        batch = self._open[group]
        batch.attempts.append(attempt)
        if len(batch.attempts) >= settings.max_batch_size or batch.tokens >= settings.max_batch_tokens:
            self._close(group)

    def discard(self, attempt: Attempt) -> None:
        assert attempt.prefill_worker
        for batch in (self._open.get((attempt.prefill_worker, _length_bucket(attempt))), *self._closed):
            if batch and attempt in batch.attempts:
                batch.attempts.remove(attempt)

    def take_closed(self, now: float) -> list[PendingBatch]:
        """The batches that are full or due, and all whose worker has nothing else to do."""
        for group, batch in list(self._open.items()):
            worker_is_busy = any(
                each.state is State.RUNNING and not each.request.background for each in batch.worker.placed
            )
            if batch.closes_at <= now or not worker_is_busy:
                self._close(group)
        closed, self._closed = self._closed, []
        return [batch for batch in closed if batch.attempts]

    def next_closing(self) -> float | None:
        return next((batch.closes_at for batch in self._open.values()), None)

    def _close(self, group: _Group) -> None:
        self._closed.append(self._open.pop(group))


def _length_bucket(attempt: Attempt) -> int:
    """Buckets end at powers of 4: up to 64 tokens to compute, up to 256, up to 1,024, and so on."""
    tokens = max(attempt.uncached_tokens, _SMALLEST_BUCKET_TOKENS)
    log2_rounded_up = (tokens - 1).bit_length()
    return (log2_rounded_up + 1) // 2
