"""Submits choices to the cluster, gives them their tokens, and recovers lost attempts.

When an attempt is lost, the dispatcher cancels it and submits the next, which continues from the tokens that have
arrived. An attempt that has been placed needs only its workers, so it survives the death of its scheduler.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

from foretype.broker.cluster import Cluster
from foretype.broker.link import Link
from foretype.broker.links import Links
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
    Supersede,
    Superseded,
    Tokens,
)
from foretype.protocol.prompts import for_scheduler
from foretype.telemetry.logs import about
from foretype_gateway import metrics
from foretype_gateway.dispatch.attempt import Attempt, AttemptState, workers_of
from foretype_gateway.dispatch.choice import Choice
from foretype_gateway.dispatch.partition import PartitionAttempts, QueuedAttempt
from foretype_gateway.dispatch.retries import LossCause
from foretype_gateway.models.availability import Availability

log = logging.getLogger("foretype.gateway")


class Dispatcher:
    def __init__(self, links: Links, availability: Availability, recovery_s: float) -> None:
        self._links = links
        self._availability = availability
        self._recovery_s = recovery_s
        self._partitions = [PartitionAttempts() for _ in links]
        self._in_flight: dict[str, tuple[Attempt, Choice]] = {}  # every attempt that has not ended, by its id
        self._parked: dict[Choice, float] = {}  # those with no scheduler or no workers to go to, and since when

    @property
    def running(self) -> int:
        return len(self._in_flight)

    def queued(self, partition: int) -> OrderedDict[str, QueuedAttempt]:
        """The attempts whose state is QUEUED. It stays up to date."""
        return self._partitions[partition].queued

    def start(self, choices: Sequence[Choice]) -> None:
        """Submits those of a request's choices that type-through has not answered."""
        for choice in choices:
            choice.submit_run = self._submit
            if not choice.finish:
                self._submit(choice.run)
        first = choices[0].request
        if first.session and not first.background and not any(choice.run.attempt for choice in choices):
            self._supersede_session(choices[0])

    def withdraw(self, choice: Choice) -> None:
        """Stops whatever the cluster still does for it."""
        self._parked.pop(choice.run, None)
        attempt = choice.run.attempt
        if attempt and attempt.state is not AttemptState.ENDED:
            for worker in attempt.workers:  # directly, as their scheduler may have died unnoticed
                self._links.send(worker, Cancel(attempt.id))
            self._links.send(attempt.scheduler, Cancel(attempt.id, reached_workers=attempt.is_on_workers))
            self._end(attempt)

    def fail(self, attempt_id: str, error: RequestError) -> None:
        if found := self._in_flight.get(attempt_id):
            _, choice = found
            self.withdraw(choice)
            choice.fail(error)

    def on_message(self, message: Message) -> None:
        match message:
            case Tokens():
                for output in message.outputs:
                    try:
                        self._on_output(message.worker, output)
                    except Exception:  # the other outputs belong to other requests, which must go on
                        log.exception("a worker's output could not be used", extra=about(output.attempt))
                        reason = "a worker sent output that could not be used; the gateway's log has the cause"
                        self.fail(output.attempt, RequestError(Fault.INTERNAL, reason))
            case Placed():
                self._on_placed(message)
            case Isolated() if message.attempt in self._in_flight:
                attempt, _ = self._in_flight[message.attempt]
                attempt.is_isolated = True
            case Superseded() if message.attempt in self._in_flight:
                _, choice = self._in_flight[message.attempt]
                self.withdraw(choice)  # a scheduler that adopted it does not know its prefill worker, and we do
                choice.cancel()
            case Refused():
                self.fail(message.attempt, RequestError(message.fault, message.reason, message.retry_after_s))

    def on_cluster(self, cluster: Cluster) -> None:
        for attempt_id in self._partitions[cluster.partition].update(cluster):
            self._check_placement(*self._in_flight[attempt_id], cluster)

    def on_disconnect(self, partition: int) -> None:
        attempts = self._partitions[partition]
        attempts.view = Cluster()
        for attempt_id in list(attempts.in_flight):
            self._lose(*self._in_flight[attempt_id], LossCause.REDIS)

    def submit_parked(self) -> None:
        """Call it when what is served has changed."""
        for choice in list(self._parked):
            self._submit(choice)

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

    def _submit(self, choice: Choice) -> None:
        destination = self._destination(choice)
        if destination is None:
            self._parked.setdefault(choice, time.monotonic())
            choice.clock.on_parked()
            return
        link, leader, revision = destination
        self._parked.pop(choice, None)
        if revision != choice.request.revision:
            choice.move_to(revision)
        choice.clock.on_submitted()
        attempt = choice.start_attempt(link, leader)
        self._in_flight[attempt.id] = attempt, choice
        self._partitions[attempt.partition].in_flight[attempt.id] = None
        enqueue(link, for_scheduler(attempt.request), partial(self._on_enqueued, attempt))

    def _destination(self, choice: Choice) -> tuple[Link, str, str] | None:
        """A partition, its leader and a revision: its editor's and its own, as far as those are served."""
        request = choice.request
        usable = self._availability.able_to_take(choice.model, request.context)
        for revision in sorted(usable, key=request.revision.__ne__):
            if revision == request.revision or not choice.has_begun:
                for link in self._links.connected_from(choice.origin.partition):
                    leader = self._partitions[link.partition].view.leader
                    if leader and self._availability.is_served_in(link.partition, request.model, revision):
                        return link, leader, revision
        return None

    def _supersede_session(self, choice: Choice) -> None:
        """Has the scheduler cancel what this session asked earlier, at any gateway, as a submitted choice would."""
        for link in self._links.connected_from(choice.origin.partition):
            if leader := self._partitions[link.partition].view.leader:
                request = choice.request
                link.send(leader, Supersede(request.tenant, request.session, choice.origin.created_in(link)))
                return

    def _on_enqueued(self, attempt: Attempt, result: QueueEntry | RequestError) -> None:
        if isinstance(result, RequestError):
            self.fail(attempt.id, result)
        elif attempt.state is AttemptState.SUBMITTED:
            attempt.move_to(AttemptState.QUEUED)
            queued = QueuedAttempt(result, attempt.scheduler, time.monotonic())
            self._partitions[attempt.partition].queued[attempt.id] = queued

    def _on_placed(self, placed: Placed) -> None:
        if placed.attempt not in self._in_flight:
            # It was withdrawn before its workers were known, and the scheduler may die before it tells them.
            for worker in workers_of(placed):
                self._links.send(worker, Cancel(placed.attempt))
            return
        attempt, choice = self._in_flight[placed.attempt]
        if attempt.is_on_workers:
            return  # the same message again
        attempt.place(placed)
        choice.times.placed = choice.times.placed or attempt.placed_at
        choice.clock.on_placed(placed, attempt.placed_at)
        partition = self._partitions[attempt.partition]
        partition.queued.pop(attempt.id, None)
        if partition.unlisted(attempt.workers):
            partition.unconfirmed[attempt.id] = None

    def _on_output(self, worker: str, output: Output) -> None:
        if output.attempt not in self._in_flight:
            return
        attempt, choice = self._in_flight[output.attempt]
        if not attempt.is_on_workers or output.index != len(choice.tokens):  # its Placed was lost, or some tokens
            self._lose(attempt, choice, LossCause.GAP)
            return
        choice.clock.on_output(output)
        choice.extend(output)
        attempt.note_output(worker, bool(output.tokens))
        if output.tokens:
            choice.retries.note_progress()
        if output.done:
            self._end(attempt)  # not withdrawn: a cancellation would stop a warm-up's hand-off
            if attempt.is_adopted:  # workers report the end only to the scheduler that placed it
                self._links.send(attempt.scheduler, Cancel(attempt.id, reached_workers=True))
        elif choice.finish:
            self.withdraw(choice)

    def _check_placement(self, attempt: Attempt, choice: Choice, cluster: Cluster) -> None:
        has_new_leader = cluster.leader not in (None, attempt.scheduler)
        if not attempt.is_on_workers:
            if has_new_leader:
                self._lose(attempt, choice, LossCause.SCHEDULER)
            elif not self._availability.is_served_in(cluster.partition, choice.model.name, choice.request.revision):
                self._lose(attempt, choice, LossCause.UNSERVED)
            return
        partition = self._partitions[attempt.partition]
        if dead := partition.unlisted(attempt.workers):
            if attempt.placed_at < cluster.as_of:
                self._lose(attempt, choice, LossCause.WORKER, dead)
                return
            # A list of members that is older than the placement may lack a worker that has only just joined.
            partition.unconfirmed[attempt.id] = None
        if cluster.leader and has_new_leader:
            attempt.scheduler = cluster.leader
            self._links.send(cluster.leader, Adopt(for_scheduler(attempt.request), attempt.workers[-1]))

    def _lose(self, attempt: Attempt, choice: Choice, cause: LossCause, dead_workers: Sequence[str] = ()) -> None:
        if choice.request.background:  # as a suspect it would hold others up. Its editor's next request renews it.
            self.fail(attempt.id, RequestError(Fault.UNAVAILABLE, f"its attempt was lost: {cause}"))
            return
        log.info("an attempt was lost", extra=about(attempt.id, cause=cause))
        metrics.ATTEMPTS_LOST.labels(cause).inc()
        choice.clock.on_lost(cause, dead_workers, choice.times.last_token)
        self.withdraw(choice)
        error = choice.retries.note_loss(cause, dead_workers, attempt.is_isolated)
        if error is None:
            self._submit(choice)
            return
        if error.fault is Fault.INTERNAL:
            log.error("%s", error, extra=about(attempt.id))
        choice.fail(error)

    def _end(self, attempt: Attempt) -> None:
        attempt.move_to(AttemptState.ENDED)
        del self._in_flight[attempt.id]
        self._partitions[attempt.partition].remove(attempt.id)
