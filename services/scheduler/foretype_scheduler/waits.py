"""Splits each request's time in the backlog between the roles of worker that blocked it.

Requests are not visited while they wait. Each priority class has a clock, which runs for the role that blocks the
class, and a request reads it when it enters and when it leaves. So the cost does not depend on the backlog's length.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from foretype.protocol.names import Role
from foretype.protocol.request import Priority
from foretype_scheduler.attempt import Attempt


class Delay(NamedTuple):
    """The time that was lost because each role of worker had no room."""

    prefill_s: float = 0.0
    decode_s: float = 0.0

    def plus(self, other: "Delay") -> "Delay":
        return Delay(self.prefill_s + other.prefill_s, self.decode_s + other.decode_s)

    def minus(self, other: "Delay") -> "Delay":
        return Delay(self.prefill_s - other.prefill_s, self.decode_s - other.decode_s)

    def by_role(self) -> dict[Role, float]:
        return {Role.PREFILL: self.prefill_s, Role.DECODE: self.decode_s}

    @property
    def main_cause(self) -> Role | None:
        if self.prefill_s > self.decode_s:
            return Role.PREFILL
        return Role.DECODE if self.decode_s > 0 else None


class _Clock:
    """Adds up the time for which each role has been the blocker."""

    def __init__(self, blocker: Role | None = None) -> None:
        self.blocker = blocker
        self._total = Delay()
        self._read_at = 0.0

    def read(self, now: float) -> Delay:
        elapsed_s = now - self._read_at
        if elapsed_s > 0:  # the cluster's time can be set back, and a total must never fall
            self._read_at = now
            if self.blocker is Role.PREFILL:
                self._total = self._total.plus(Delay(prefill_s=elapsed_s))
            elif self.blocker is Role.DECODE:
                self._total = self._total.plus(Delay(decode_s=elapsed_s))
        return self._total

    def set_blocker(self, blocker: Role | None, now: float) -> None:
        self.read(now)
        self.blocker = blocker


@dataclass
class _PriorityClass:
    clock: _Clock = field(default_factory=_Clock)  # it stands still while nothing waits
    waiting: int = 0
    reported: Delay = field(default_factory=Delay)  # the clock's reading at the last `take_blocked_time`


@dataclass(slots=True)
class _Wait:
    queue: _PriorityClass
    clock: _Clock
    start: Delay  # the clock's reading when the request began to follow it
    earlier: Delay  # on the clocks that it followed before

    def read(self, now: float) -> Delay:
        return self.earlier.plus(self.clock.read(now).minus(self.start))

    def follow(self, clock: _Clock, now: float) -> None:
        self.earlier = self.read(now)
        self.clock = clock
        self.start = clock.read(now)


class Waits:
    """The waits of one backlog."""

    def __init__(self) -> None:
        self._classes = [_PriorityClass() for _ in Priority]
        self._waits: dict[Attempt, _Wait] = {}
        # For the few requests that were tried, and have another blocker than the rest of their class.
        self._role_clocks = {role: _Clock(role) for role in (Role.PREFILL, Role.DECODE)}
        self._on_role_clocks: list[_Wait] = []

    def begin(self, attempt: Attempt, now: float) -> None:
        self._enter(attempt, Delay(), now)

    def end(self, attempt: Attempt, now: float) -> Delay:
        wait = self._waits.pop(attempt)
        wait.queue.waiting -= 1
        if wait.queue.waiting == 0:
            wait.queue.clock.set_blocker(None, now)
        return wait.read(now)

    def on_promoted(self, attempt: Attempt, now: float) -> None:
        self._enter(attempt, self.end(attempt, now), now)

    def set_blockers(self, tried: dict[Attempt, Role], now: float) -> None:
        """`tried` has the requests that have just found no room, from the backlog's head on, each with its blocker.

        Every other request is charged to the blocker of the last one that was tried ahead of it or in its class.
        """
        last_tried = {attempt.request.priority: role for attempt, role in tried.items()}
        blocker = None
        for priority, queue in zip(Priority, self._classes, strict=True):
            blocker = last_tried.get(priority, blocker)
            if queue.waiting:
                queue.clock.set_blocker(blocker, now)
        for wait in self._on_role_clocks:
            wait.follow(wait.queue.clock, now)
        self._on_role_clocks.clear()
        for attempt, role in tried.items():
            wait = self._waits[attempt]
            if role is not wait.queue.clock.blocker:
                wait.follow(self._role_clocks[role], now)
                self._on_role_clocks.append(wait)

    def main_cause(self, attempt: Attempt, still_to_come: Delay, now: float) -> Role | None:
        """The role that delays a waiting request the most. For one that has only just come, the role that blocks it."""
        wait = self._waits[attempt]
        return wait.read(now).plus(still_to_come).main_cause or wait.clock.blocker

    def take_blocked_time(self, priority: Priority, now: float) -> Delay:
        """For how long each role has blocked the class since the last call. It includes waits that have not ended."""
        queue = self._classes[priority]
        before, queue.reported = queue.reported, queue.clock.read(now)
        return queue.reported.minus(before)

    def _enter(self, attempt: Attempt, earlier: Delay, now: float) -> None:
        queue = self._classes[attempt.request.priority]
        queue.waiting += 1
        self._waits[attempt] = _Wait(queue, queue.clock, queue.clock.read(now), earlier)
