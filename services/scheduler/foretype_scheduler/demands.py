"""The scheduler's side of sharing workers with other partitions. foretype.worker.shares has the rules."""

from collections.abc import Iterator
from typing import NamedTuple

from foretype.protocol.messages import Demand, Share
from foretype.protocol.request import Priority
from foretype_scheduler.fleet import Fleet, WorkerLoad
from foretype_scheduler.scheduled_request import ScheduledRequest

_SHORT_FOR_S = 0.02  # after the last request found no room, which bounds how often the workers are told


class _Shortage(NamedTuple):
    blocked: ScheduledRequest
    seen_at: float


class Demands:
    def __init__(self, epoch: str) -> None:
        self._epoch = epoch
        self._shortages: dict[Fleet, dict[Priority, _Shortage]] = {}
        self._sent: dict[WorkerLoad, Demand] = {}
        self._unsettled: set[WorkerLoad] = set()  # those that may have to be told something

    @property
    def are_settled(self) -> bool:
        return not (self._shortages or self._unsettled)

    def add(self, worker: WorkerLoad) -> None:
        self._unsettled.add(worker)

    def remove(self, worker: WorkerLoad) -> None:
        self._unsettled.discard(worker)
        self._sent.pop(worker, None)

    def on_share(self, share: Share, worker: WorkerLoad, fleet: Fleet) -> None:
        fleet.set_share(worker, share)
        self._unsettled.add(worker)

    def on_blocked(self, scheduled: ScheduledRequest, fleet: Fleet, now: float) -> None:
        shortages = self._shortages.setdefault(fleet, {})
        priority = scheduled.request.priority
        known = shortages.get(priority)
        if known is None or known.seen_at < now:  # in each round, the first that is tried counts
            shortages[priority] = _Shortage(scheduled, now)
        if known is None or known.blocked.reserved_blocks < scheduled.reserved_blocks:
            self._unsettled.update(fleet.contended)

    def take(self, now: float) -> Iterator[tuple[str, Demand]]:
        """Call it after every round of placing."""
        for fleet, shortages in list(self._shortages.items()):
            for priority in [each for each, shortage in shortages.items() if shortage.seen_at + _SHORT_FOR_S <= now]:
                del shortages[priority]
                self._unsettled.update(fleet.contended)
            if not shortages:
                del self._shortages[fleet]
        for worker in list(self._unsettled):
            held = [max(worker.slots_filled(priority), worker.slots[priority]) for priority in Priority]
            demand = Demand(self._epoch, worker.share_serial, held, self._needed(worker))
            if demand != self._sent.get(worker):
                self._sent[worker] = demand
                yield worker.id, demand
            if held == worker.slots:  # or else it is told as the requests beyond its share end
                self._unsettled.discard(worker)

    def next_change(self, now: float) -> float | None:
        """When a shortage that has ended is to be reported."""
        seen = (shortage.seen_at for shortages in self._shortages.values() for shortage in shortages.values())
        return min((at + _SHORT_FOR_S for at in seen if at < now), default=None)

    def _needed(self, worker: WorkerLoad) -> list[int]:
        needed = [0] * len(Priority)
        for fleet, shortages in self._shortages.items():
            if worker in fleet.contended:
                for priority, shortage in shortages.items():
                    needed[priority] = worker.slots_for(shortage.blocked)
        return needed
