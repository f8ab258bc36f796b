"""Groups the requests that are bound for one prefill worker."""

from dataclasses import dataclass, field

from foretype.startup.settings import SchedulerSettings
from foretype_scheduler.fleet import WorkerLoad
from foretype_scheduler.task import Task

Closed = list[tuple[WorkerLoad, list[Task]]]


@dataclass
class _Batch:
    closes_at: float
    tasks: list[Task] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(task.uncached for task in self.tasks)


class Microbatcher:
    """A worker has one model, revision and tokenizer, so a group is a worker and a length bucket.

    Sampling options are per row, and split nothing.
    """

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._open: dict[tuple[WorkerLoad, int], _Batch] = {}  # the earliest to close first
        self._full: Closed = []

    def add(self, worker: WorkerLoad, task: Task, now: float) -> None:
        group, limits = (worker, _bucket(task)), self._settings
        if group in self._open and self._open[group].tokens + task.uncached > limits.max_batch_tokens:
            self._close(group)
        batch = self._open.setdefault(group, _Batch(now + limits.max_batch_delay_ms / 1000))
        batch.tasks.append(task)
        if len(batch.tasks) >= limits.max_batch_size or batch.tokens >= limits.max_batch_tokens:
            self._close(group)

    def discard(self, worker: WorkerLoad, task: Task) -> None:
        batch = self._open.get((worker, _bucket(task)))
        if batch and task in batch.tasks:
            batch.tasks.remove(task)

    def take_closed(self, now: float) -> Closed:
        """Those that are full or due, and all whose worker has nothing else to do."""
        for group, batch in list(self._open.items()):
            is_idle = all(task.ticket for task in group[0].tasks)  # a task keeps its ticket until it is sent
            if batch.closes_at <= now or is_idle:
                self._close(group)
        closed, self._full = self._full, []
        return closed

    def next_closing(self) -> float | None:
        return next((batch.closes_at for batch in self._open.values()), None)

    def _close(self, group: tuple[WorkerLoad, int]) -> None:
        if tasks := self._open.pop(group).tasks:
            self._full.append((group[0], tasks))


def _bucket(task: Task) -> int:
    """Up to 64 tokens to compute, up to 256, up to 1,024, and so on."""
    return ((max(task.uncached, 64) - 1).bit_length() + 1) // 2
