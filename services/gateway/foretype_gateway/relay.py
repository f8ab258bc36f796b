"""Carries choices through the cluster, and is the one recovery path.

When an attempt is lost, the relay cancels it and submits the next, which goes on from the tokens that have arrived.
An attempt that has been placed needs only its workers, so it is not lost with its scheduler.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from foretype.broker.link import BEAT_S, Link
from foretype.broker.membership import Cluster
from foretype.broker.queues import enqueue
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import (
    Adopt,
    Cancel,
    EditorFound,
    FindEditor,
    Isolated,
    MemberStatus,
    Message,
    Output,
    Placed,
    Refused,
    Request,
    Role,
    Superseded,
    Tokens,
)
from foretype.startup.network import join_address
from foretype.startup.settings import GatewaySettings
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
_CAUSES = {
    "worker": "its workers keep dying",
    "scheduler": "the scheduler keeps changing, and its log says why",
    "redis": "this gateway keeps losing Redis, and its log says why",
    "unserved": "the workers of its model keep leaving",
    "gap": "tokens keep going missing on their way",
}


@dataclass(eq=False)
class Attempt:
    id: str
    choice: Choice
    request: Request
    epoch: str  # the scheduler that knows of it: its request's, or one that has adopted it
    workers: tuple[str, ...] = ()  # those that it still needs; none until it is placed
    placed_at: float = 0.0
    isolated: bool = False


class Relay:
    def __init__(
        self,
        settings: GatewaySettings,
        availability: Availability,
        editors: Editors,
        suggestions: Suggestions,
        keys_problem: Callable[[], str],
    ) -> None:
        self._settings, self._availability, self._keys_problem = settings, availability, keys_problem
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
        usable = self._usable_revisions(choice)
        if not usable or self._leader is None:
            self._parked.setdefault(choice, time.monotonic())
            return
        self._parked.pop(choice, None)
        if choice.request.revision not in usable:
            choice.move_to(usable[0])
        record, request = choice.record, choice.request.continued(choice.tokens.tolist())
        record.attempts += 1
        choice.stages.submitted = choice.stages.submitted or time.monotonic()
        attempt = Attempt(f"{request.attempt}.{record.attempts}", choice, request, self._leader)
        self._attempts[attempt.id] = self._current[choice] = attempt
        request.attempt, request.gateway, request.epoch = attempt.id, self.link.id, attempt.epoch
        request.resumed, request.lost_workers = record.attempts > 1, record.lost_workers
        request.suspect = record.worker_losses >= SUSPECT_AFTER
        enqueue(self.link, request, partial(self._fail, attempt))

    def withdraw(self, choice: Choice) -> None:
        self._parked.pop(choice, None)
        if attempt := self._current.get(choice):
            self._forget(attempt)
            for worker in attempt.workers:  # directly, as their scheduler may have died unnoticed
                self.link.send(worker, Cancel(attempt.id))
            self.link.send(attempt.epoch, Cancel(attempt.id, reached_workers=bool(attempt.workers)))

    def tell_scheduler(self, message: Message) -> None:
        if self._leader:
            self.link.send(self._leader, message)

    def status(self) -> MemberStatus:
        return MemberStatus(
            role=Role.GATEWAY,
            draining=self.draining,
            metrics=join_address(self._settings.host, self._settings.http_port),
            running=len(self._current),
            recent=metrics.recent(),
            keys_problem=self._keys_problem(),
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
            if isinstance(message, Placed):  # its cancellation went to the scheduler, which may not pass it on
                for worker in _workers_of(message):
                    self.link.send(worker, Cancel(message.attempt))
            return
        choice = attempt.choice
        if isinstance(message, Placed):
            attempt.workers = _workers_of(message)
            attempt.placed_at = time.monotonic()
            choice.stages.placed = choice.stages.placed or attempt.placed_at
        elif isinstance(message, Isolated):
            attempt.isolated = True
        elif isinstance(message, Superseded):
            self.withdraw(choice)  # a scheduler that adopted it does not know its prefill worker
            choice.cancel()
        elif isinstance(message, Refused):
            self._fail(attempt, RequestError(message.fault, message.reason, message.retry_after_s))

    def on_cluster(self, cluster: Cluster) -> None:
        self._leader = cluster.leader
        self._availability.update(cluster)
        self.roaming.on_cluster(cluster)
        served = {revision.id for revisions in self._availability.revisions.values() for revision in revisions}
        for attempt in list(self._attempts.values()):
            dead = [worker for worker in attempt.workers if worker not in cluster.members]
            if dead and attempt.placed_at < cluster.as_of:
                self._lose(attempt, "worker", dead)
            elif cluster.leader and cluster.leader != attempt.epoch and attempt.workers:
                attempt.epoch = cluster.leader
                self.link.send(attempt.epoch, Adopt(attempt.request, attempt.workers[-1]))
            elif cluster.leader and cluster.leader != attempt.epoch:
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
            if attempt.epoch != attempt.request.epoch:  # the workers report its end only to the one that placed it
                self.link.send(attempt.epoch, Cancel(attempt.id, reached_workers=True))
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
            choice.fail(
                RequestError(
                    Fault.UNAVAILABLE, f"{MAX_FRUITLESS_LOSSES} attempts in a row were lost: {_CAUSES[cause]}", 1
                )
            )
        else:
            self.submit(choice)

    def _fail(self, attempt: Attempt, error: RequestError) -> None:
        if attempt.id in self._attempts:
            self.withdraw(attempt.choice)
            attempt.choice.fail(error)

    def _usable_revisions(self, choice: Choice) -> list[str]:
        usable = self._availability.able_to_take(choice.model, choice.request.context)
        return [each for each in usable if each == choice.request.revision or not choice.has_begun]

    def _give_up_on_parked(self) -> None:
        for choice, since in list(self._parked.items()):
            model, context = choice.model, choice.request.context
            if time.monotonic() - since > self._settings.recovery_s and not self._availability.is_awaited(model.name):
                del self._parked[choice]
                if self._availability.able_to_take(model, context):
                    reason = f"the weights of {model.name} that began this answer are no longer served; send it again"
                else:
                    reason = self._availability.why_unable(model, context)
                choice.fail(RequestError(Fault.UNAVAILABLE, reason, 1))

    def _forget(self, attempt: Attempt) -> None:
        del self._attempts[attempt.id], self._current[attempt.choice]


def _workers_of(placed: Placed) -> tuple[str, ...]:
    return tuple(filter(None, (placed.prefill_worker, placed.decode_worker)))
