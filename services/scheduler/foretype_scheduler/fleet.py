"""The workers of one role and model revision, and what has been placed on them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from sortedcontainers import SortedList

from foretype.protocol.messages import MemberStatus, Priority, Role
from foretype.protocol.step_timer import StepTimer
from foretype_scheduler.prefixes import PrefixIndex
from foretype_scheduler.task import Task

_PREFILL_STEPS_AHEAD = 2  # enough to keep a worker busy; the rest waits where it can still be reordered
_LONG_PROMPTS = 2
_LONG_PROMPT_STEPS = 4


@dataclass(eq=False)
class WorkerLoad:
    """Figures are by priority, and count that priority and those above it: less urgent work is room."""

    id: str
    status: MemberStatus
    tasks: dict[Task, None] = field(default_factory=dict)
    counts: list[int] = field(default_factory=lambda: [0] * len(Priority))
    sizes: list[int] = field(default_factory=lambda: [0] * len(Priority))  # decode: blocks; prefill: tokens

    @property
    def step_timer(self) -> StepTimer:
        return StepTimer(self.status.step_s, self.status.token_s)

    def load(self, priority: int) -> tuple[int, int, str]:
        figures = self.sizes if self.status.role is Role.PREFILL else self.counts
        return figures[priority], figures[-1], self.id

    def has_room(self, task: Task, uncached: int) -> bool:
        priority, status = task.request.priority, self.status
        if not self.counts[priority]:
            return True
        if self.counts[priority] >= status.max_running:
            return False
        if status.role is Role.DECODE:
            return self.sizes[priority] + task.blocks <= status.kv_blocks
        # Long prompts have places of their own, so that they never keep a short one out.
        long = _LONG_PROMPT_STEPS * status.step_tokens
        alike = [other.uncached for other in self.rivals(priority) if (other.uncached > long) == (uncached > long)]
        if uncached > long:
            return len(alike) < _LONG_PROMPTS
        return sum(alike[1:]) < _PREFILL_STEPS_AHEAD * status.step_tokens

    def rivals(self, priority: int) -> list[Task]:
        return [task for task in self.tasks if task.request.priority <= priority]


class Fleet:
    """Choosing from it costs the same however many workers it has."""

    def __init__(self) -> None:
        self.open: dict[str, WorkerLoad] = {}  # those that take new work
        self.cache = PrefixIndex()
        self._by_load = [SortedList() for _ in Priority]

    def add(self, worker: WorkerLoad) -> None:
        self.open[worker.id] = worker
        self._list(worker)

    def close(self, worker: WorkerLoad) -> None:
        self._unlist(worker)
        self.open.pop(worker.id, None)
        self.cache.forget(worker.id)

    def place(self, worker: WorkerLoad, task: Task) -> None:
        worker.tasks[task] = None
        self._account(worker, task, +1)

    def lift(self, worker: WorkerLoad, task: Task) -> None:
        if task in worker.tasks:
            del worker.tasks[task]
            self._account(worker, task, -1)

    def remember(self, worker: WorkerLoad, task: Task) -> None:
        if worker.id in self.open:
            self.cache.record(worker.id, task.prefixes, worker.status.kv_blocks)

    def uncached(self, worker: WorkerLoad, task: Task) -> int:
        return task.request.length - self.cache.cached_tokens(worker.id, task.prefixes)

    def least_loaded(self, priority: int, count: int = 1) -> list[WorkerLoad]:
        return [self.open[load[-1]] for load in islice(self._by_load[priority], count)]

    def candidates(self, task: Task, also: Iterable[str] = ()) -> list[WorkerLoad]:
        """Those named, those with the most of the prompt, and the least loaded."""
        named = [self.open[name] for name in (*also, *self.cache.best_holders(task.prefixes)) if name in self.open]
        return list(dict.fromkeys(named + self.least_loaded(task.request.priority, 2)))

    def _account(self, worker: WorkerLoad, task: Task, sign: int) -> None:
        size = task.uncached if worker.status.role is Role.PREFILL else task.blocks
        self._unlist(worker)
        for priority in range(task.request.priority, len(Priority)):
            worker.counts[priority] += sign
            worker.sizes[priority] += sign * size
        self._list(worker)

    def _list(self, worker: WorkerLoad) -> None:
        if worker.id in self.open:
            for priority, loads in enumerate(self._by_load):
                loads.add(worker.load(priority))

    def _unlist(self, worker: WorkerLoad) -> None:
        if worker.id in self.open:
            for priority, loads in enumerate(self._by_load):
                loads.remove(worker.load(priority))
