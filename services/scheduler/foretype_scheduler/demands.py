"""The scheduler's side of sharing workers with other partitions. foretype.worker.shares has the rules."""

from collections.abc import Iterator
from typing import NamedTuple

from foretype.protocol.messages import Demand, Share
from foretype.protocol.request import Priority
from foretype_scheduler.attempt import Attempt
from foretype_scheduler.fleet import Fleet, WorkerLoad

# A shortage is taken to last this long after a request last found no room. That bounds how often workers are told.
_SHORTAGE_LASTS_S = 0.02


class _Shortage(NamedTuple):
    blocked: Attempt
    seen_at: float


class Demands:
    def __init__(self, epoch: str) -> None:
        self._epoch = epoch
        self._shortages: dict[Fleet, dict[Priority, _Shortage]] = {}
        self._sent: dict[WorkerLoad, Demand] = {}
        self._changed: set[WorkerLoad] = set()  # the workers whose Demand may have changed

    @property
    def are_pending(self) -> bool:
        return bool(self._shortages or self._changed)

    def add(self, worker: WorkerLoad) -> None:
        self._changed.add(worker)

    def remove(self, worker: WorkerLoad) -> None:
        self._changed.discard(worker)
        self._sent.pop(worker, None)

    def on_share(self, share: Share, worker: WorkerLoad, fleet: Fleet) -> None:
        fleet.set_share(worker, share)
        self._changed.add(worker)

    def on_blocked(self, attempt: Attempt, fleet: Fleet, now: float) -> None:
        shortages = self._shortages.setdefault(fleet, {})
        priority = attempt.request.priority
        known = shortages.get(priority)
        if known is None or known.seen_at < now:  # in each round, the first that is tried counts
            shortages[priority] = _Shortage(attempt, now)
        if known is None or known.blocked.reserved_blocks < attempt.reserved_blocks:
            self._changed.update(fleet.contended)

    def take(self, now: float) -> Iterator[tuple[str, Demand]]:
        """Call it after every round of placing."""
        for fleet, shortages in list(self._shortages.items()):
            over = [priority for priority, each in shortages.items() if each.seen_at + _SHORTAGE_LASTS_S <= now]
            for priority in over:
                del shortages[priority]
                self._changed.update(fleet.contended)
            if not shortages:
                del self._shortages[fleet]
        for worker in list(self._changed):
            held = [max(worker.slots_filled(priority), worker.slots[priority]) for priority in Priority]
            demand = Demand(self._epoch, worker.share_serial, held, self._needed(worker))
            if demand != self._sent.get(worker):
                self._sent[worker] = demand
                yield worker.id, demand
            if held == worker.slots:  # otherwise it gets a new Demand as each request beyond its share ends
                self._changed.discard(worker)

    def next_change(self, now: float) -> float | None:
        """When a shortage that has ended is to be reported."""
        seen = (shortage.seen_at for shortages in self._shortages.values() for shortage in shortages.values())
        return min((at + _SHORTAGE_LASTS_S for at in seen if at < now), default=None)

    def _needed(self, worker: WorkerLoad) -> list[int]:
        needed = [0] * len(Priority)
        for fleet, shortages in self._shortages.items():
            if worker in fleet.contended:
                for priority, shortage in shortages.items():
                    needed[priority] = worker.slots_for(shortage.blocked)
        return needed
