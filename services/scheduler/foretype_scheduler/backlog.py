"""The order of waiting requests: by priority class, then by each tenant's share of tokens, then by `--order`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from cachetools import LRUCache
from sortedcontainers import SortedKeyList

from foretype.protocol.messages import Request
from foretype.protocol.request import Priority
from foretype_scheduler.attempt import Attempt, Work

MAX_IDLE_TENANTS = 10_000
_ASSUMED_DEADLINE_S = 10.0  # for ordering only, so that a request without a deadline is not overtaken for ever
_LOOKAHEAD = 8  # how many of one tenant's requests are tried when its first ones find no room

_ORDERS: dict[str, Callable[[Attempt], float]] = {
    "deadline": lambda attempt: attempt.request.deadline or attempt.request.created + _ASSUMED_DEADLINE_S,
    "fifo": lambda attempt: attempt.request.created,
    "sjf": lambda attempt: attempt.cost,
}


@dataclass(eq=False)
class _Tenant:
    name: str
    waiting: SortedKeyList
    served: float  # tokens, on its class's virtual clock
    cost: float = 0.0  # of its waiting requests
    sheddable: int = 0  # how many of them are not resumed


@dataclass
class _PriorityClass:
    # The tenants with waiting requests: by name, the least served first, and the fewest sheddable requests first.
    tenants: dict[str, _Tenant] = field(default_factory=dict)
    by_served: SortedKeyList = field(default_factory=lambda: SortedKeyList(key=lambda each: (each.served, each.name)))
    by_sheddable: SortedKeyList = field(
        default_factory=lambda: SortedKeyList(key=lambda each: (each.sheddable, each.name))
    )
    # `served`, for tenants with nothing waiting. One that is forgotten starts again from the clock.
    served_of_idle: LRUCache[str, float] = field(default_factory=lambda: LRUCache(MAX_IDLE_TENANTS))
    arrivals: SortedKeyList = field(default_factory=lambda: SortedKeyList(key=lambda attempt: attempt.serial))
    virtual_clock: float = 0.0
    last_served_at: float = 0.0
    # Totals of the waiting requests.
    cost: float = 0.0
    work: Work = field(default_factory=Work)
    sheddable: int = 0


class Backlog:
    """Start-time fair queueing: a tenant gets no larger share later for having been idle, or for pausing briefly."""

    def __init__(self, order: str) -> None:
        self._order = _ORDERS[order]
        self._classes = [_PriorityClass() for _ in Priority]

    @property
    def sheddable(self) -> int:
        """The requests that count against the queue's limit. A resumed one was admitted before, and does not."""
        return sum(queue.sheddable for queue in self._classes)

    def count(self, priority: Priority) -> int:
        return len(self._classes[priority].arrivals)

    def add(self, attempt: Attempt) -> None:
        queue = self._classes[attempt.request.priority]
        name = attempt.request.tenant
        tenant = queue.tenants.get(name)
        if tenant is None:
            served = max(queue.served_of_idle.pop(name, 0.0), queue.virtual_clock)
            tenant = _Tenant(name, SortedKeyList(key=self._sort_key), served)
            queue.tenants[name] = tenant
            queue.by_served.add(tenant)
        else:
            queue.by_sheddable.remove(tenant)
        tenant.waiting.add(attempt)
        _adjust_totals(queue, tenant, attempt, +1)
        queue.by_sheddable.add(tenant)
        queue.arrivals.add(attempt)

    def remove(self, attempt: Attempt, served_at: float | None = None) -> None:
        """With `served_at`, the request's cost is charged to its tenant."""
        queue = self._classes[attempt.request.priority]
        tenant = queue.tenants[attempt.request.tenant]
        queue.by_served.remove(tenant)
        queue.by_sheddable.remove(tenant)
        queue.arrivals.remove(attempt)
        tenant.waiting.remove(attempt)
        _adjust_totals(queue, tenant, attempt, -1)
        if served_at is not None:
            # The virtual clock is the lowest `served` among the tenants that were waiting.
            queue.virtual_clock = min(tenant.served, queue.by_served[0].served) if queue.by_served else tenant.served
            queue.last_served_at = served_at
            tenant.served += attempt.cost
        if tenant.waiting:
            queue.by_served.add(tenant)
            queue.by_sheddable.add(tenant)
        else:
            del queue.tenants[tenant.name]
            queue.served_of_idle[tenant.name] = tenant.served

    def charge(self, request: Request, cost: float, served_at: float) -> None:
        """Charges a tenant for a request that is served while nothing waits, as `add` and then `remove` would."""
        queue, name = self._classes[request.priority], request.tenant
        queue.virtual_clock = max(queue.served_of_idle.get(name, 0.0), queue.virtual_clock)
        queue.served_of_idle[name] = queue.virtual_clock + cost
        queue.last_served_at = served_at

    def in_order(self) -> Iterator[Attempt]:
        """The iterator is valid until the backlog changes."""
        for queue in self._classes:
            for tenant in queue.by_served:
                yield from islice(tenant.waiting, _LOOKAHEAD)

    def work_ahead(self, attempt: Attempt) -> Work:
        """Roughly what will be served before a waiting request."""
        priority = attempt.request.priority
        queue = self._classes[priority]
        tenant = queue.tenants[attempt.request.tenant]
        own_cost = tenant.cost * tenant.waiting.index(attempt) / len(tenant.waiting)
        # Meanwhile each other tenant is served as much as this one, if it has that much waiting.
        other_tenants = len(queue.tenants) - 1
        others_cost = min(queue.cost - tenant.cost, (own_cost + attempt.cost) * other_tenants)
        share_of_class = (own_cost + others_cost) / max(queue.cost, 1)
        ahead = Work().plus(queue.work, share_of_class)
        for more_urgent in self._classes[:priority]:
            ahead = ahead.plus(more_urgent.work)
        return ahead

    def newest_of_each_class(self, count: int) -> list[Attempt]:
        return [attempt for queue in self._classes for attempt in islice(reversed(queue.arrivals), count)]

    def first_to_shed(self) -> Attempt:
        """The last in line of the tenant with the most waiting, in the lowest class that has any."""
        queue = next(queue for queue in reversed(self._classes) if queue.sheddable)
        greediest = queue.by_sheddable[-1]
        attempt: Attempt = greediest.waiting[-1]
        return attempt

    def promote_starved(self, now: float, aging_s: float) -> list[Attempt]:
        """A class that has not been served for `aging_s` moves its oldest request to the top class.

        That counts as being served, so promotions come one at a time and cannot flood the top class.
        Returns the requests that were moved.
        """
        promoted = []
        for queue in self._classes[Priority.STANDARD :]:
            if not queue.arrivals:
                continue
            oldest = queue.arrivals[0]
            if now - max(oldest.arrived_at, queue.last_served_at) > aging_s:
                self.remove(oldest, served_at=now)
                oldest.request.priority = Priority.INTERACTIVE
                self.add(oldest)
                promoted.append(oldest)
        return promoted

    def _sort_key(self, attempt: Attempt) -> tuple[bool, float, int]:
        # Resumed requests go first: they have waited their turn once, and some have a client in mid-stream.
        return not attempt.request.resumed, self._order(attempt), attempt.serial


def _adjust_totals(queue: _PriorityClass, tenant: _Tenant, attempt: Attempt, sign: int) -> None:
    for totals in (queue, tenant):
        totals.cost += sign * attempt.cost
        if not attempt.request.resumed:
            totals.sheddable += sign
    queue.work = queue.work.plus(attempt.work, sign)
