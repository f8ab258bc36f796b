"""Carries choices through the cluster, and is the one recovery path.

When an attempt is lost, the relay cancels it and submits the next, which goes on from the tokens that have arrived.
"""

import asyncio
import logging
import time
from dataclasses import dataclass

from foretype.broker.link import BEAT_S, Link
from foretype.broker.membership import Cluster
from foretype.broker.queues import enqueue
from foretype.errors import Fault, RequestError
from foretype.messages import (
    Cancel,
    Card,
    EditorFound,
    FindEditor,
    Isolated,
    Message,
    Output,
    Placed,
    Refused,
    Role,
    Superseded,
    Tokens,
)
from foretype.network import join_address
from foretype.settings import GatewaySettings
from foretype.telemetry.logs import about
from foretype_gateway import metrics
from foretype_gateway.availability import Availability
from foretype_gateway.choice import Choice
from foretype_gateway.editors import Editors
from foretype_gateway.roaming import Roaming
from foretype_gateway.suggestions import Suggestions

log = logging.getLogger("foretype.gateway")

SUSPECT_AFTER = 2  # workers that died under it, with no token in between
MAX_SOLITARY_LOSSES = 2
MAX_FRUITLESS_LOSSES = 16


@dataclass(eq=False)
class Attempt:
    id: str
    choice: Choice
    epoch: str
    workers: tuple[str, ...] = ()  # those that it still needs; none until it is placed
    placed_at: float = 0.0
    isolated: bool = False


class Relay:
    def __init__(
        self, settings: GatewaySettings, availability: Availability, editors: Editors, suggestions: Suggestions
    ) -> None:
        self._settings, self._availability = settings, availability
        self.link = Link(settings, Role.GATEWAY, self)
        self.roaming = Roaming(self.link, settings.lease_s, editors, suggestions)
        self.draining = False
        self._leader: str | None = None
        self._attempts: dict[str, Attempt] = {}
        self._current: dict[Choice, Attempt] = {}
        self._parked: dict[Choice, float] = {}  # since when each has had nowhere to go

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.link.run())
            while True:  # on a timer of its own, as there are no heartbeats while Redis is away
                await asyncio.sleep(BEAT_S)
                self._give_up_on_parked()

    def submit(self, choice: Choice) -> None:
        request = choice.request
        usable = self._availability.able_to_take(choice.model, request.context)
        if not usable or self._leader is None:
            self._parked.setdefault(choice, time.monotonic())
            return
        self._parked.pop(choice, None)
        request.revision = request.revision if request.revision in usable else usable[0]
        choice.record.attempts += 1
        choice.stages.submitted = choice.stages.submitted or time.monotonic()
        attempt = Attempt(f"{request.attempt}.{choice.record.attempts}", choice, self._leader)
        self._attempts[attempt.id] = self._current[choice] = attempt
        request = request.continued(choice.tokens.tolist())
        request.attempt, request.gateway, request.epoch = attempt.id, self.link.id, attempt.epoch
        request.suspect, request.lost_workers = choice.record.worker_losses >= SUSPECT_AFTER, choice.record.lost_workers
        enqueue(self.link, request)

    def withdraw(self, choice: Choice) -> None:
        self._parked.pop(choice, None)
        if attempt := self._current.get(choice):
            self._forget(attempt)
            self.link.send(attempt.epoch, Cancel(attempt.id))

    def tell_scheduler(self, message: Message) -> None:
        if self._leader:
            self.link.send(self._leader, message)

    def card(self) -> Card:
        return Card(
            role=Role.GATEWAY,
            draining=self.draining,
            metrics=join_address(self._settings.host, self._settings.http_port),
            running=len(self._current),
            recent=metrics.recent(),
        )

    def on_message(self, message: Message) -> None:
        if isinstance(message, Tokens):
            for output in message.outputs:
                if attempt := self._attempts.get(output.attempt):
                    self._on_output(attempt, message.worker, output)
            return
        if isinstance(message, FindEditor | EditorFound):
            self.roaming.on_message(message)
            return
        attempt = self._attempts.get(getattr(message, "attempt", ""))
        if attempt is None:
            return
        choice = attempt.choice
        if isinstance(message, Placed):
            attempt.workers = tuple(filter(None, (message.prefill_worker, message.decode_worker)))
            attempt.placed_at = time.monotonic()
            choice.stages.placed = choice.stages.placed or attempt.placed_at
        elif isinstance(message, Isolated):
            attempt.isolated = True
        elif isinstance(message, Superseded):
            self._forget(attempt)
            choice.cancel()
        elif isinstance(message, Refused):
            self.withdraw(choice)
            choice.fail(RequestError(message.fault, message.reason, message.retry_after_s))

    def on_cluster(self, cluster: Cluster) -> None:
        self._leader = cluster.leader
        self._availability.update(cluster)
        self.roaming.on_cluster(cluster)
        served = {revision.id for revisions in self._availability.revisions.values() for revision in revisions}
        for attempt in list(self._attempts.values()):
            dead = [worker for worker in attempt.workers if worker not in cluster.members]
            if dead and attempt.placed_at < cluster.as_of:
                self._lose(attempt, "worker", dead)
            elif cluster.leader not in (None, attempt.epoch):  # with no leader at all, what was placed runs on
                self._lose(attempt, "scheduler")
            elif not attempt.workers and attempt.choice.request.revision not in served:
                self._lose(attempt, "unserved")
        for choice in list(self._parked):
            self.submit(choice)

    def on_disconnect(self) -> None:
        self._leader = None
        self._availability.update(None)
        for attempt in list(self._attempts.values()):
            self._lose(attempt, "redis")

    def _on_output(self, attempt: Attempt, worker: str, output: Output) -> None:
        choice = attempt.choice
        if output.index != len(choice.tokens):
            self._lose(attempt, "gap")
            return
        choice.extend(output)
        if output.tokens:
            choice.record.fruitless_losses = choice.record.worker_losses = 0
            attempt.isolated = False
        if worker == attempt.workers[-1]:
            attempt.workers = (worker,)  # the hand-off is over, so the prefill worker no longer matters
        if output.done:
            self._forget(attempt)  # with no cancellation, which would stop a warm-up's hand-off
        elif choice.finish:
            self.withdraw(choice)

    def _lose(self, attempt: Attempt, cause: str, dead_workers: list[str] | None = None) -> None:
        choice, record = attempt.choice, attempt.choice.record
        log.info("an attempt was lost", extra=about(attempt.id, cause=cause))
        metrics.ATTEMPTS_LOST.labels(cause).inc()
        self.withdraw(choice)
        record.fruitless_losses += 1
        if dead_workers:
            record.lost_workers = dead_workers
            record.worker_losses += 1
            record.solitary_losses += attempt.isolated
        if record.solitary_losses >= MAX_SOLITARY_LOSSES:
            reason = f"{record.solitary_losses} workers died while running this request alone, so it is not tried again"
            log.error(reason, extra=about(attempt.id))
            choice.fail(RequestError(Fault.INTERNAL, reason))
        elif record.fruitless_losses >= MAX_FRUITLESS_LOSSES:
            choice.fail(RequestError(Fault.UNAVAILABLE, f"{MAX_FRUITLESS_LOSSES} attempts in a row were lost", 1))
        else:
            self.submit(choice)

    def _give_up_on_parked(self) -> None:
        for choice, since in list(self._parked.items()):
            if time.monotonic() - since > self._settings.recovery_s:
                del self._parked[choice]
                reason = self._availability.why_unable(choice.model, choice.request.context)
                choice.fail(RequestError(Fault.UNAVAILABLE, reason, 1))

    def _forget(self, attempt: Attempt) -> None:
        del self._attempts[attempt.id], self._current[attempt.choice]
