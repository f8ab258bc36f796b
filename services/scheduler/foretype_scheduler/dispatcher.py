"""Decides what becomes of each attempt: whether it waits, is placed, is refused or is cancelled.

It does no I/O: it is given messages and the time, and hands its own messages to an outbox. It lasts for one epoch.
"""

import itertools

from foretype.broker.queues import QueueEntry
from foretype.protocol.errors import Fault
from foretype.protocol.messages import (
    Adopt,
    AskEstimate,
    Cancel,
    Estimate,
    Message,
    Progress,
    QueuedRequest,
    Refused,
    Share,
    Supersede,
    Superseded,
)
from foretype.protocol.names import Role
from foretype.protocol.request import Priority
from foretype.protocol.status import MemberStatus, WorkerStatus
from foretype.protocol.tombstones import Tombstones
from foretype.startup.settings import SchedulerSettings
from foretype_scheduler import admission
from foretype_scheduler.attempt import Attempt, State
from foretype_scheduler.demands import Demands
from foretype_scheduler.deployments import Deployment, Deployments
from foretype_scheduler.outputs import Observer, Outbox
from foretype_scheduler.placement import Placer
from foretype_scheduler.queueing import WaitingRoom
from foretype_scheduler.routing import NoRoom, Route, blocking_role, choose_route
from foretype_scheduler.sessions import Session, Sessions

_MAX_TRIED = 16  # how many waiting attempts are tried in search of one that has room
_RECHECKED_PER_CLASS = 64  # how many waiting attempts have their deadlines checked again at each heartbeat


class Dispatcher:
    def __init__(self, epoch: str, settings: SchedulerSettings, outbox: Outbox, observer: Observer) -> None:
        self._epoch = epoch
        self._settings = settings
        self._outbox = outbox
        self._observer = observer
        self.attempts: dict[str, Attempt] = {}  # all that have not ended, by id
        self._ended = Tombstones()  # so that a request that is repeated, or overtaken by its Cancel, starts nothing
        self._demands = Demands(epoch) if settings.partitions > 1 else None
        self.deployments = Deployments(settings.order, self._demands)
        self._waiting_room = WaitingRoom(settings, observer)
        self._placer = Placer(epoch, settings, self.deployments, outbox, observer)
        self._sessions = Sessions()
        self._members: dict[str, MemberStatus] = {}
        self._gateways_first_heard: dict[str, float] = {}
        self._newly_waiting: list[Attempt] = []  # since the last call of `dispatch`
        self._serials = itertools.count()

    @property
    def waiting(self) -> int:
        return len(self._waiting_room)

    @property
    def needs_a_round(self) -> bool:
        """Whether `dispatch` might do anything."""
        has_demands = self._demands is not None and self._demands.are_pending
        return bool(self._waiting_room or self._newly_waiting or self._placer.microbatches.are_pending or has_demands)

    def on_request(self, request: QueuedRequest, entry: QueueEntry, now: float, is_alone: bool = False) -> None:
        """`is_alone` if no other request was read with it, which might be more urgent."""
        for worker_id in request.lost_workers:
            self._on_worker_lost(worker_id, now)
        if not self._admit(request, entry, now):
            return
        deployment = self.deployments.of(request)
        attempt = self._open(request, entry, deployment, now)
        if request.background:
            self._place_in_background(attempt, deployment, now)
            return
        self._join_session(attempt, now)
        if attempt.state is State.ENDED:
            return
        # Most attempts find room and nobody waiting. Passing through the backlog would add half to their cost.
        if is_alone and not self._waiting_room and admission.expires_at(attempt, self._settings) > now:
            self._place_or_refuse(attempt, deployment, now)
        if attempt.state is State.ARRIVED:
            self._waiting_room.enter(attempt, deployment, now)
            self._newly_waiting.append(attempt)

    def on_message(self, message: Message, now: float) -> None:
        if isinstance(message, Progress):
            self._on_progress(message, now)
        elif isinstance(message, Cancel):
            self._ended.add(message.attempt, now)
            if attempt := self.attempts.get(message.attempt):
                self._cancel(attempt, now, tell_workers=not message.reached_workers)
        elif isinstance(message, Adopt):
            self._adopt(message.request, message.decode_worker, now)
        elif isinstance(message, Supersede):
            self._supersede(self._sessions.named(message.tenant, message.session), message.created, now)
        elif isinstance(message, Share):
            self.deployments.on_share(message)
        elif isinstance(message, AskEstimate):
            self._outbox.send(message.gateway, self._estimate(message, now))

    def on_members(self, members: dict[str, MemberStatus], as_of: float, now: float) -> None:
        if members is not self._members:
            self._members = members
            for worker_id in self.deployments.workers.keys() - members.keys():
                self._on_worker_lost(worker_id, now)
            for member_id, status in members.items():
                if isinstance(status, WorkerStatus):
                    self.deployments.update_worker(member_id, status, now)
        for gateway, first_heard in list(self._gateways_first_heard.items()):
            if gateway not in members and first_heard < as_of:  # a newer one may have joined since the list was made
                self._on_gateway_lost(gateway, now)
        for deployment in self.deployments:
            for priority in Priority:
                self._observer.on_blocked(deployment.model, priority, deployment.waits.take_blocked_time(priority, now))
            # Workers may have slowed down, or more urgent work may have come. That affects the newest attempts most.
            for attempt in deployment.backlog.newest_of_each_class(_RECHECKED_PER_CLASS):
                self._refuse_if_wait_is_too_long(attempt, admission.RECHECK_MARGIN, now)
        self.deployments.forget_unused()

    def dispatch(self, now: float) -> float | None:
        """One round of placing and shedding. Returns when the next is due, if nothing happens before."""
        while attempt := self._waiting_room.first_expired(now):
            self._refuse(attempt, admission.expired(attempt.request, self._settings, now), now)
        for deployment in self.deployments if self._waiting_room else ():
            for attempt in deployment.backlog.promote_starved(now, self._settings.aging_s):
                deployment.waits.on_promoted(attempt, now)
            while self._serve_next(deployment, now):
                pass
            self._refuse_overflow(deployment, now)
        for attempt in self._newly_waiting:
            if attempt.state is State.WAITING:
                self._refuse_if_wait_is_too_long(attempt, admission.MARGIN, now)
        self._newly_waiting.clear()
        self._placer.send_closed_microbatches(now)
        next_closing = self._placer.microbatches.next_closing()
        if self._demands is None:
            return next_closing
        for worker_id, demand in self._demands.take(now):
            self._outbox.send(worker_id, demand)
        return min(filter(None, (next_closing, self._demands.next_change(now))), default=None)

    # Arriving

    def _admit(self, request: QueuedRequest, entry: QueueEntry, now: float) -> bool:
        """Returns whether the request starts an attempt. If not, its queue entry has been dealt with."""
        known = self.attempts.get(request.attempt)
        if known and known.state is not State.RUNNING and known.queue_entry == entry:
            return False  # somebody destroyed the consumer group, so the queue is being read again
        if request.epoch == self._epoch and not known:
            if refusal := admission.check_numbers(request):
                self._outbox.send(request.gateway, refusal)
            elif request.attempt not in self._ended:
                return True
            elif request.session and not request.background:  # though cancelled on its way, it supersedes older ones
                self._supersede(self._sessions.of(request), request.created, now)
        self._outbox.remove_entry(entry)
        return False

    def _open(self, request: QueuedRequest, entry: QueueEntry | None, deployment: Deployment, now: float) -> Attempt:
        may_stop = bool(request.ending.stops or request.ending.stop_tokens)
        expected_steps = deployment.answer_lengths.expected(request.tokens_left, may_stop)
        attempt = Attempt(request, entry, self._sessions.of(request), now, next(self._serials), expected_steps)
        self.attempts[attempt.id] = attempt
        self._gateways_first_heard.setdefault(request.gateway, now)
        return attempt

    def _join_session(self, attempt: Attempt, now: float) -> None:
        """It supersedes the older attempts of its session, or is itself superseded if a newer one came first."""
        if attempt.request.session and not attempt.request.background:
            attempt.session.open_attempts[attempt.id] = attempt.request.created
            self._supersede(attempt.session, attempt.request.created, now)

    def _adopt(self, request: QueuedRequest, decode_worker: str, now: float) -> None:
        """Counts work that is already running, so that its worker is not overfilled and its session can cancel it."""
        worker = self.deployments.workers.get(decode_worker)
        is_known = request.attempt in self.attempts or request.attempt in self._ended
        if worker is None or is_known or admission.check_numbers(request):
            return
        status = worker.status
        if (status.role, status.model, status.revision) == (Role.DECODE, request.model, request.revision):
            deployment = self.deployments.of(request)
            attempt = self._open(request, None, deployment, now)
            self._placer.adopt(attempt, deployment, worker, now)
            self._join_session(attempt, now)

    def _estimate(self, question: AskEstimate, now: float) -> Estimate:
        if deployment := self.deployments.find(question.model, question.revision):
            return deployment.estimate(question, self._settings.disaggregation == "always", now)
        return Estimate(question.question, [0] * len(question.prompts), 0)

    # Placing and running

    def _place_in_background(self, attempt: Attempt, deployment: Deployment, now: float) -> None:
        """Now or not at all. Its gateway tries again, so it is in no backlog, and its refusal is no shortage."""
        route = choose_route(attempt, deployment.decoders, deployment.prefillers, self._settings)
        if (
            isinstance(route, Route)
            and not deployment.has_backlog
            and (route.prefill or route.decode).has_room_for_background()
        ):
            self._placer.place(attempt, deployment, route, now)
        else:
            self._outbox.send(
                attempt.request.gateway, Refused(attempt.id, Fault.OVERLOADED, "no worker has spare time")
            )
            self._end(attempt, now)

    def _serve_next(self, deployment: Deployment, now: float) -> bool:
        """Returns whether an attempt has left the backlog. If none has, it records what blocks them."""
        decoders, prefillers = deployment.decoders, deployment.prefillers
        blockers: dict[Attempt, Role] = {}
        for attempt in itertools.islice(deployment.backlog.in_order(), _MAX_TRIED):
            no_room = self._place_or_refuse(attempt, deployment, now)
            if no_room is None:
                return True
            blockers[attempt] = blocking_role(no_room, attempt.request.priority, decoders, prefillers)
            if self._demands:
                self._demands.on_blocked(attempt, decoders if no_room is NoRoom.DECODE else prefillers, now)
            if no_room is NoRoom.DECODE:
                break
        deployment.waits.set_blockers(blockers, now)
        return False

    def _place_or_refuse(self, attempt: Attempt, deployment: Deployment, now: float) -> NoRoom | None:
        """If there is no room, it changes nothing and says where room is lacking."""
        route = choose_route(attempt, deployment.decoders, deployment.prefillers, self._settings)
        if isinstance(route, NoRoom):
            return route
        if refusal := admission.check_route(attempt, route, now):
            self._refuse(attempt, refusal, now)
        else:
            self._waiting_room.leave(attempt, deployment, now, route)
            self._placer.place(attempt, deployment, route, now)
        return None

    def _on_progress(self, progress: Progress, now: float) -> None:
        for attempt_id in progress.prefilled:
            if attempt := self._running(attempt_id):
                prefillers = self.deployments.of(attempt.request).prefillers
                prefillers.release(attempt)
                if attempt.request.background and attempt.prefill_worker:
                    prefillers.record_cached(attempt, attempt.prefill_worker)
        for attempt_id in progress.landed:
            if attempt := self._running(attempt_id):
                deployment = self.deployments.of(attempt.request)
                deployment.decoders.record_cached(attempt, attempt.decode_worker)
                deployment.prefillers.record_handed_off(attempt)
        for attempt_id, tokens in progress.finished.items():
            if attempt := self._running(attempt_id):
                deployment = self.deployments.of(attempt.request)
                if not attempt.request.background:
                    deployment.answer_lengths.observe(tokens)
                elif not attempt.prefill_worker:
                    deployment.decoders.record_cached(attempt, attempt.decode_worker)
                self._end(attempt, now)

    def _running(self, attempt_id: str) -> Attempt | None:
        attempt = self.attempts.get(attempt_id)
        return attempt if attempt and attempt.state is State.RUNNING else None

    # Refusing

    def _refuse_overflow(self, deployment: Deployment, now: float) -> None:
        while deployment.backlog.sheddable > self._settings.max_queue:
            attempt = deployment.backlog.first_to_shed()
            self._refuse(attempt, admission.queue_full(attempt, deployment, self._settings, now), now)

    def _refuse_if_wait_is_too_long(self, attempt: Attempt, margin: float, now: float) -> None:
        if refusal := admission.check_waiting(attempt, self.deployments.of(attempt.request), margin, now):
            self._refuse(attempt, refusal, now)

    def _refuse(self, attempt: Attempt, refusal: admission.Refusal, now: float) -> None:
        request = attempt.request
        self._outbox.send(request.gateway, Refused(attempt.id, refusal.fault, refusal.text, refusal.retry_after_s))
        if attempt.state is State.WAITING:
            cause = self.deployments.of(request).waits.main_cause(attempt, refusal.delay_on_route, now)
        else:
            cause = refusal.delay_on_route.main_cause
        self._observer.on_refused(attempt, refusal.reason, cause if refusal.is_shortage else None, now)
        self._end(attempt, now)

    # Cancelling and ending

    def _supersede(self, session: Session, created: float, now: float) -> None:
        for attempt_id in session.supersede_before(created):
            attempt = self.attempts[attempt_id]
            self._outbox.send(attempt.request.gateway, Superseded(attempt_id))
            self._cancel(attempt, now)

    def _on_worker_lost(self, worker_id: str, now: float) -> None:
        """The gateways are not told: each notices the loss itself, and submits new attempts.

        An attempt in a microbatch is still sent, because its gateway does not yet know which workers it depends on.
        """
        worker = self.deployments.remove_worker(worker_id, now)
        if worker is None or worker.status.role is not Role.DECODE:
            return
        for attempt in list(worker.placed):
            if attempt.state is State.RUNNING:
                self._cancel(attempt, now)

    def _on_gateway_lost(self, gateway: str, now: float) -> None:
        del self._gateways_first_heard[gateway]
        for attempt in list(self.attempts.values()):
            if attempt.request.gateway == gateway:
                self._cancel(attempt, now)

    def _cancel(self, attempt: Attempt, now: float, tell_workers: bool = True) -> None:
        if attempt.state is State.RUNNING and tell_workers:
            for worker_id in filter(None, (attempt.prefill_worker, attempt.decode_worker)):
                self._outbox.send(worker_id, Cancel(attempt.id))
        self._end(attempt, now)

    def _end(self, attempt: Attempt, now: float) -> None:
        deployment = self.deployments.of(attempt.request)
        if attempt.state in (State.RUNNING, State.BATCHING):
            self._placer.release(attempt, deployment)
        elif not attempt.request.background:
            self._waiting_room.leave(attempt, deployment, now)
        if attempt.state is not State.RUNNING:
            assert attempt.queue_entry  # only an adopted attempt has none
            self._outbox.remove_entry(attempt.queue_entry)
        attempt.move_to(State.ENDED)
        attempt.session.open_attempts.pop(attempt.id, None)
        del self.attempts[attempt.id]
        self._ended.add(attempt.id, now)
