"""Submits choices to the cluster, gives them their tokens, and recovers lost attempts.

When an attempt is lost, the dispatcher cancels it and submits the next, which continues from the tokens that have
arrived. An attempt that has been placed needs only its workers, so it survives the death of its scheduler.
"""

import logging
import time
from collections.abc import Sequence
from functools import partial

from foretype.broker import keys
from foretype.broker.link import Link
from foretype.broker.membership import Cluster
from foretype.broker.queues import QueueEntry, enqueue
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import (
    Adopt,
    Cancel,
    Isolated,
    Message,
    Output,
    Placed,
    Refused,
    Request,
    Supersede,
    Superseded,
    Tokens,
)
from foretype.telemetry.logs import about
from foretype_gateway import metrics
from foretype_gateway.dispatch.choice import Choice, Placement
from foretype_gateway.prompt.availability import Availability

log = logging.getLogger("foretype.gateway")


class Dispatcher:
    def __init__(self, link: Link, availability: Availability, recovery_s: float) -> None:
        self._link = link
        self._availability = availability
        self._recovery_s = recovery_s
        self._leader: str | None = None
        self._in_flight: dict[str, Choice] = {}  # by the id of its latest attempt
        self._parked: dict[Choice, float] = {}  # those with no scheduler or no workers to go to, and since when

    @property
    def running(self) -> int:
        return len(self._in_flight)

    def queued(self) -> dict[str, Placement]:
        """The attempts that are in a queue, and have not been placed."""
        placements = {attempt: choice.placement for attempt, choice in self._in_flight.items()}
        return {attempt: each for attempt, each in placements.items() if each.entry and not each.workers}

    def submit(self, choice: Choice) -> None:
        usable = self._usable_revisions(choice)
        if not usable or self._leader is None:
            self._parked.setdefault(choice, time.monotonic())
            return
        self._parked.pop(choice, None)
        if choice.request.revision not in usable:
            choice.move_to(usable[0])
        request = choice.next_attempt(self._link.id, self._leader)
        self._in_flight[request.attempt] = choice
        enqueue(self._link, request, partial(self._on_enqueued, request))

    def withdraw(self, choice: Choice) -> None:
        self._parked.pop(choice, None)
        attempt = choice.request.attempt
        if self._in_flight.pop(attempt, None):
            placement = choice.placement
            placement.entry = None
            for worker in placement.workers:  # directly, as their scheduler may have died unnoticed
                self._link.send(worker, Cancel(attempt))
            self._link.send(placement.scheduler, Cancel(attempt, reached_workers=bool(placement.workers)))

    def fail(self, attempt: str, error: RequestError) -> None:
        if choice := self._in_flight.get(attempt):
            self.withdraw(choice)
            choice.fail(error)

    def supersede(self, tenant: str, session: str, created: float) -> None:
        """Has the scheduler cancel whatever this session asked before `created`, at any gateway."""
        if self._leader:
            self._link.send(self._leader, Supersede(tenant, session, created))

    def on_message(self, message: Message) -> None:
        match message:
            case Tokens():
                for output in message.outputs:
                    if choice := self._in_flight.get(output.attempt):
                        self._on_output(choice, message.worker, output)
            case Placed():
                self._on_placed(message)
            case Isolated():
                if choice := self._in_flight.get(message.attempt):
                    choice.placement.isolated = True
            case Superseded():
                if choice := self._in_flight.get(message.attempt):
                    # Cancel it from here too: a scheduler that adopted it does not know its prefill worker.
                    self.withdraw(choice)
                    choice.cancel()
            case Refused():
                self.fail(message.attempt, RequestError(message.fault, message.reason, message.retry_after_s))

    def on_cluster(self, cluster: Cluster) -> None:
        self._leader = cluster.leader
        served = {revision.id for revisions in self._availability.revisions.values() for revision in revisions}
        for choice in list(self._in_flight.values()):
            self._check_placement(choice, cluster, served)
        for choice in list(self._parked):
            self.submit(choice)

    def on_disconnect(self) -> None:
        self._leader = None
        for choice in list(self._in_flight.values()):
            self._lose(choice, "redis")

    def expire_parked(self) -> None:
        """Fails the choices that have been parked for longer than a recovery may take."""
        for choice, since in list(self._parked.items()):
            model = choice.model
            if time.monotonic() - since <= self._recovery_s or self._availability.is_awaited(model.name):
                continue
            del self._parked[choice]
            if self._availability.able_to_take(model, choice.request.context):
                reason = f"the revision of {model.name} that began this answer is no longer served; send it again"
            else:
                reason = self._availability.why_unable(model, choice.request.context)
            choice.fail(RequestError(Fault.UNAVAILABLE, reason, 1))

    def _on_enqueued(self, request: Request, result: bytes | RequestError) -> None:
        if isinstance(result, RequestError):
            self.fail(request.attempt, result)
        elif choice := self._in_flight.get(request.attempt):
            choice.placement.entry = QueueEntry(keys.queue(request.model, request.priority), result)
            choice.placement.entry_seen_at = time.monotonic()

    def _on_placed(self, placed: Placed) -> None:
        workers = tuple(filter(None, (placed.prefill_worker, placed.decode_worker)))
        choice = self._in_flight.get(placed.attempt)
        if choice is None:
            # It was withdrawn before its workers were known, and the scheduler may die before it tells them.
            for worker in workers:
                self._link.send(worker, Cancel(placed.attempt))
            return
        choice.placement.workers = workers
        choice.placement.placed_at = time.monotonic()
        choice.times.placed = choice.times.placed or choice.placement.placed_at

    def _on_output(self, choice: Choice, worker: str, output: Output) -> None:
        if output.index != len(choice.tokens):
            self._lose(choice, "gap")
            return
        choice.extend(output)
        placement = choice.placement
        if output.tokens:
            choice.retries.note_progress()
            placement.isolated = False
        if worker == placement.workers[-1]:
            placement.workers = (worker,)  # the hand-off is over, so the prefill worker no longer matters
        if output.done:
            del self._in_flight[output.attempt]  # not withdrawn: a cancellation would stop a warm-up's hand-off
            if placement.scheduler != choice.request.epoch:
                # Workers report the end only to the scheduler that placed it, so one that adopted it is told here.
                self._link.send(placement.scheduler, Cancel(output.attempt, reached_workers=True))
        elif choice.finish:
            self.withdraw(choice)

    def _check_placement(self, choice: Choice, cluster: Cluster, served_revisions: set[str]) -> None:
        placement = choice.placement
        dead = [worker for worker in placement.workers if worker not in cluster.members]
        # A list of members that is older than the placement may lack a worker that has only just joined.
        if dead and placement.placed_at < cluster.as_of:
            self._lose(choice, "worker", dead)
        elif cluster.leader and cluster.leader != placement.scheduler:
            if placement.workers:
                placement.scheduler = cluster.leader
                self._link.send(cluster.leader, Adopt(choice.request, placement.workers[-1]))
            else:
                self._lose(choice, "scheduler")
        elif not placement.workers and choice.request.revision not in served_revisions:
            self._lose(choice, "unserved")

    def _lose(self, choice: Choice, cause: str, dead_workers: Sequence[str] = ()) -> None:
        attempt = choice.request.attempt
        log.info("an attempt was lost", extra=about(attempt, cause=cause))
        metrics.ATTEMPTS_LOST.labels(cause).inc()
        self.withdraw(choice)
        error = choice.retries.note_loss(cause, dead_workers, choice.placement.isolated)
        if error is None:
            self.submit(choice)
            return
        if error.fault is Fault.INTERNAL:
            log.error("%s", error, extra=about(attempt))
        choice.fail(error)

    def _usable_revisions(self, choice: Choice) -> list[str]:
        usable = self._availability.able_to_take(choice.model, choice.request.context)
        return [each for each in usable if each == choice.request.revision or not choice.has_begun]
