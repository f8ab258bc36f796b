"""Where the dispatcher's results go. The scheduler's policy does no I/O of its own."""

from typing import Protocol

from foretype.broker.queues import QueueEntry
from foretype.protocol.messages import Message
from foretype.protocol.names import Role
from foretype.protocol.request import Priority
from foretype_scheduler.attempt import Attempt
from foretype_scheduler.waits import Delay


class Outbox(Protocol):
    def send(self, to: str, message: Message) -> None: ...

    def remove_entry(self, entry: QueueEntry) -> None: ...


class Observer(Protocol):
    def on_dispatched(self, batch: list[Attempt], now: float) -> None: ...

    def on_refused(self, attempt: Attempt, reason: str, short_role: Role | None, now: float) -> None: ...

    def on_wait_ended(self, attempt: Attempt, waited: Delay) -> None: ...

    def on_blocked(self, model: str, priority: Priority, blocked: Delay) -> None: ...
