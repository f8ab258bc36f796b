"""A gateway's attempts in one partition, indexed so that a heartbeat which brings no news looks at none of them."""

from collections import OrderedDict
from dataclasses import dataclass, field

from foretype.broker.cluster import Cluster
from foretype.broker.queues import QueueEntry


@dataclass(slots=True)
class QueuedAttempt:
    entry: QueueEntry
    scheduler: str
    seen_at: float  # when the entry was last known to be in its queue, on the monotonic clock


@dataclass
class PartitionAttempts:
    view: Cluster = field(default_factory=Cluster)  # by its latest heartbeat; empty while it is out of reach
    # All by the attempt's id, and in the order of arrival, so that lost attempts are submitted again in that order.
    in_flight: dict[str, None] = field(default_factory=dict)
    unconfirmed: dict[str, None] = field(default_factory=dict)  # placed on a worker that `view` does not list
    queued: OrderedDict[str, QueuedAttempt] = field(default_factory=OrderedDict)  # first, the one seen longest ago

    def remove(self, attempt: str) -> None:
        del self.in_flight[attempt]
        self.unconfirmed.pop(attempt, None)
        self.queued.pop(attempt, None)

    def update(self, view: Cluster) -> list[str]:
        """Returns the attempts that have to be checked against the new view."""
        has_changed = view.differs_from(self.view) or view.leader != self.view.leader
        affected = list(self.in_flight if has_changed else self.unconfirmed)
        self.view, self.unconfirmed = view, {}
        return affected

    def unlisted(self, workers: tuple[str, ...]) -> list[str]:
        return [worker for worker in workers if worker not in self.view.members]
