"""The order of waiting requests: by class, then by each tenant's share of tokens, then by the chosen order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from sortedcontainers import SortedKeyList

from foretype.protocol.messages import Priority
from foretype_scheduler.task import Task, Work

_ASSUMED_DEADLINE_S = 10.0  # for ordering only, so that requests without one are not passed for ever
_LOOKAHEAD = 8  # of one tenant's requests, when the first ones have no room

_ORDERS: dict[str, Callable[[Task], tuple[float, int]]] = {
    "deadline": lambda task: (task.request.deadline or task.request.created + _ASSUMED_DEADLINE_S, task.serial),
    "fifo": lambda task: (task.request.created, task.serial),
    "sjf": lambda task: (task.cost, task.serial),
}


@dataclass(eq=False)
class _Tenant:
    name: str
    tasks: SortedKeyList
    served: float  # tokens, on its class's virtual clock
    cost: float = 0.0  # of its waiting tasks
    sheddable: int = 0  # those of them that are not resumed


@dataclass
class _Class:
    tenants: dict[str, _Tenant] = field(default_factory=dict)  # those with something waiting
    turns: SortedKeyList = field(default_factory=lambda: SortedKeyList(key=lambda each: (each.served, each.name)))
    by_length: SortedKeyList = field(
        default_factory=lambda: SortedKeyList(key=lambda each: (each.sheddable, each.name))
    )
    debts: dict[str, float] = field(default_factory=dict)  # `served`, for tenants with nothing waiting
    arrivals: SortedKeyList = field(default_factory=lambda: SortedKeyList(key=lambda task: task.serial))
    clock: float = 0.0
    cost: float = 0.0
    work: Work = field(default_factory=Work)
    sheddable: int = 0
    last_served: float = 0.0


class Backlog:
    """Start-time fair queueing: an idle tenant saves up no credit, and a busy one cannot shed its debt by pausing."""

    def __init__(self, order: str) -> None:
        # Resumed requests have waited their turn once, and some have a client in mid-stream.
        self._order = lambda task: (not task.request.resumed, _ORDERS[order](task))
        self._classes = [_Class() for _ in Priority]

    @property
    def sheddable(self) -> int:
        """The requests that count against the queue's limit. A resumed one was admitted before, and does not."""
        return sum(queue.sheddable for queue in self._classes)

    def count(self, priority: Priority) -> int:
        return len(self._classes[priority].arrivals)

    def add(self, task: Task) -> None:
        queue, name = self._classes[task.request.priority], task.request.tenant
        tenant = queue.tenants.get(name)
        if tenant is None:
            served = max(queue.debts.pop(name, 0.0), queue.clock)
            tenant = queue.tenants[name] = _Tenant(name, SortedKeyList(key=self._order), served)
            queue.turns.add(tenant)
        else:
            queue.by_length.remove(tenant)
        tenant.tasks.add(task)
        _account(queue, tenant, task, +1)
        queue.by_length.add(tenant)
        queue.arrivals.add(task)

    def remove(self, task: Task, served_at: float | None = None) -> None:
        """With `served_at`, its tenant is charged for it."""
        queue = self._classes[task.request.priority]
        tenant = queue.tenants[task.request.tenant]
        queue.turns.remove(tenant)
        queue.by_length.remove(tenant)
        queue.arrivals.remove(task)
        tenant.tasks.remove(task)
        _account(queue, tenant, task, -1)
        if served_at is not None:
            queue.clock = min(tenant.served, queue.turns[0].served) if queue.turns else tenant.served
            queue.last_served = served_at
            tenant.served += task.cost
        if tenant.tasks:
            queue.turns.add(tenant)
            queue.by_length.add(tenant)
        else:
            del queue.tenants[tenant.name]
            queue.debts[tenant.name] = tenant.served

    def in_order(self) -> Iterator[Task]:
        """Valid until the backlog changes."""
        for queue in self._classes:
            for tenant in queue.turns:
                yield from islice(tenant.tasks, _LOOKAHEAD)

    def work_ahead(self, task: Task) -> Work:
        """Roughly what will be served before a waiting task."""
        priority = task.request.priority
        queue = self._classes[priority]
        tenant = queue.tenants[task.request.tenant]
        own = tenant.cost * tenant.tasks.index(task) / len(tenant.tasks)
        others = min(queue.cost - tenant.cost, (own + task.cost) * (len(queue.tenants) - 1))
        ahead = Work().plus(queue.work, (own + others) / max(queue.cost, 1))
        for above in self._classes[:priority]:
            ahead = ahead.plus(above.work)
        return ahead

    def newest(self, count: int) -> list[Task]:
        """Of each class."""
        return [task for queue in self._classes for task in islice(reversed(queue.arrivals), count)]

    def least_important(self) -> Task:
        """The last in line of the tenant with the most waiting, in the lowest class that has any."""
        queue = next(queue for queue in reversed(self._classes) if queue.sheddable)
        task: Task = queue.by_length[-1].tasks[-1]
        return task

    def promote_starved(self, now: float, patience_s: float) -> None:
        """Aging. A class that has stood still gives one request to the top class: never a flood of them."""
        for queue in self._classes[1:]:
            if queue.arrivals and now - max(queue.arrivals[0].arrived, queue.last_served) > patience_s:
                task = queue.arrivals[0]
                self.remove(task, served_at=now)
                task.request.priority = Priority.INTERACTIVE
                self.add(task)


def _account(queue: _Class, tenant: _Tenant, task: Task, sign: int) -> None:
    for totals in (queue, tenant):
        totals.cost += sign * task.cost
        totals.sheddable += sign * (not task.request.resumed)
    queue.work = queue.work.plus(task.work, sign)
