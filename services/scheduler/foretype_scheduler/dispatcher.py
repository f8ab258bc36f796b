"""Takes each request from its arrival to its end: queues it, places it, sends it to a worker, and forgets it.

It does no I/O: it is given messages and the time, and hands its own messages to an outbox. It lasts for one epoch.
"""

import itertools
from typing import Protocol

from sortedcontainers import SortedKeyList

from foretype.broker.queues import QueueEntry
from foretype.kv import blocks_for
from foretype.protocol.messages import (
    Adopt,
    Assignment,
    Cancel,
    Message,
    Microbatch,
    Placed,
    Progress,
    QueuedRequest,
    Refused,
    Request,
    Share,
    Supersede,
    Superseded,
)
from foretype.protocol.names import Role
from foretype.protocol.prompts import SentPrompts, without_prompt
from foretype.protocol.request import Priority
from foretype.protocol.status import MemberStatus, PrefillStatus, WorkerStatus
from foretype.protocol.tombstones import Tombstones
from foretype.startup.settings import SchedulerSettings
from foretype_scheduler import admission
from foretype_scheduler.demands import Demands
from foretype_scheduler.deployments import Deployment, Deployments
from foretype_scheduler.microbatches import Microbatcher
from foretype_scheduler.routing import NoRoom, Route, blocking_role, choose_route
from foretype_scheduler.scheduled_request import ScheduledRequest
from foretype_scheduler.sessions import Session, Sessions
from foretype_scheduler.waits import Delay

_MAX_TRIED = 16  # how many waiting requests are tried in search of one that has room
_RECHECKED_PER_CLASS = 64  # how many waiting requests have their deadlines checked again at each heartbeat


class Outbox(Protocol):
    def send(self, to: str, message: Message) -> None: ...

    def remove_entry(self, entry: QueueEntry) -> None: ...


class Observer(Protocol):
    def on_dispatched(self, batch: list[ScheduledRequest], now: float) -> None: ...

    def on_refused(self, scheduled: ScheduledRequest, reason: str, short_role: Role | None, now: float) -> None: ...

    def on_wait_ended(self, scheduled: ScheduledRequest, waited: Delay) -> None: ...

    def on_blocked(self, model: str, priority: Priority, blocked: Delay) -> None: ...


class Dispatcher:
    def __init__(self, epoch: str, settings: SchedulerSettings, outbox: Outbox, observer: Observer) -> None:
        self._epoch = epoch
        self._settings = settings
        self._outbox = outbox
        self._observer = observer
        self.requests: dict[str, ScheduledRequest] = {}  # waiting or running, by attempt
        self._demands = Demands(epoch) if settings.partitions > 1 else None
        self.deployments = Deployments(settings.order, self._demands)
        self._members: dict[str, MemberStatus] = {}
        self._sent_prompts = SentPrompts()
        self._gateways_first_heard: dict[str, float] = {}
        self._sessions = Sessions()
        self._inferred_editors = Sessions()  # separate, because they only guide routing and supersede nothing
        self._cancelled = Tombstones()
        self._microbatches = Microbatcher(settings)
        self._waiting_by_expiry = SortedKeyList(key=lambda each: (admission.expires_at(each, settings), each.serial))
        self._arrivals: list[ScheduledRequest] = []  # since the last call of `dispatch`
        self._serials = itertools.count()

    @property
    def waiting(self) -> int:
        return len(self._waiting_by_expiry)

    @property
    def needs_a_round(self) -> bool:
        """Whether `dispatch` might do anything."""
        has_demands = self._demands is not None and not self._demands.are_settled
        return bool(self.waiting or self._arrivals or self._microbatches.are_pending or has_demands)

    def on_request(self, request: QueuedRequest, entry: QueueEntry, now: float, is_alone: bool = False) -> None:
        """`is_alone` if no other request came with it, which it might have to let pass."""
        for worker_id in request.lost_workers:
            self._on_worker_lost(worker_id, now)
        if (known := self.requests.get(request.attempt)) and known.queue_entry == entry:
            return  # somebody destroyed the consumer group, so the queue is being read again
        if request.epoch != self._epoch or not self._is_new(request):
            self._outbox.remove_entry(entry)
            if request.epoch == self._epoch:  # its own cancellation has overtaken it, but it still ends its forerunners
                self._supersede_with(request, now)
            return
        if refusal := admission.check_form(request):
            self._outbox.send(request.gateway, refusal)
            self._outbox.remove_entry(entry)
            return
        scheduled = self._register(request, entry, now)
        deployment = self.deployments.of(request)
        if is_alone and not self.waiting and self._place_at_once(scheduled, deployment, now):
            return
        self._predict_work(scheduled, deployment)
        deployment.backlog.add(scheduled)
        deployment.waits.begin(scheduled, now)
        self._waiting_by_expiry.add(scheduled)
        self._arrivals.append(scheduled)
        self._join_session(scheduled, now)

    def on_message(self, message: Message, now: float) -> None:
        if isinstance(message, Cancel):
            self._cancelled.add(message.attempt, now)
            if scheduled := self.requests.get(message.attempt):
                self._cancel(scheduled, now, tell_workers=not message.reached_workers)
        elif isinstance(message, Adopt):
            self._adopt(message.request, message.decode_worker, now)
        elif isinstance(message, Supersede):
            self._supersede(self._sessions.get(message.tenant, message.session), message.created, now)
        elif isinstance(message, Progress):
            self._on_progress(message, now)
        elif isinstance(message, Share):
            self.deployments.on_share(message)

    def on_members(self, members: dict[str, MemberStatus], as_of: float, now: float) -> None:
        if members is not self._members:
            self._members = members
            for worker_id in self.deployments.workers.keys() - members.keys():
                self._on_worker_lost(worker_id, now)
            for member_id, status in members.items():
                if isinstance(status, WorkerStatus):
                    self.deployments.update_worker(member_id, status)
        for gateway, first_heard in list(self._gateways_first_heard.items()):
            if gateway not in members and first_heard < as_of:  # a newer one may have joined since the list was made
                self._on_gateway_lost(gateway, now)
        for deployment in self.deployments:
            for priority in Priority:
                self._observer.on_blocked(deployment.model, priority, deployment.waits.take_blocked_time(priority, now))
            # Workers may have slowed down, or more urgent work may have come. That affects the newest requests most.
            for scheduled in deployment.backlog.newest_of_each_class(_RECHECKED_PER_CLASS):
                self._refuse_if_wait_is_too_long(scheduled, admission.RECHECK_MARGIN, now)
        self.deployments.forget_unused()

    def dispatch(self, now: float) -> float | None:
        """One round of placing and shedding. Returns when the next is due, if nothing happens before."""
        self._refuse_expired(now)
        for deployment in self.deployments if self.waiting else ():
            for scheduled in deployment.backlog.promote_starved(now, self._settings.aging_s):
                deployment.waits.on_promoted(scheduled, now)
            while self._place_next(deployment, now):
                pass
            self._refuse_overflow(deployment, now)
        for scheduled in self._arrivals:
            self._refuse_if_wait_is_too_long(scheduled, admission.MARGIN, now)
        self._arrivals.clear()
        for batch in self._microbatches.take_closed(now):
            self._send(batch.worker.id, batch.requests, now)
        if self._demands is None:
            return self._microbatches.next_closing()
        for worker_id, demand in self._demands.take(now):
            self._outbox.send(worker_id, demand)
        return min(filter(None, (self._microbatches.next_closing(), self._demands.next_change(now))), default=None)

    # Arrival

    def _is_new(self, request: Request) -> bool:
        return request.attempt not in self._cancelled and request.attempt not in self.requests

    def _register(self, request: QueuedRequest, entry: QueueEntry | None, now: float) -> ScheduledRequest:
        may_stop = bool(request.ending.stops or request.ending.stop_tokens)
        expected_steps = self.deployments.of(request).answer_lengths.expected(request.tokens_left, may_stop)
        scheduled = ScheduledRequest(request, entry, now, next(self._serials), expected_steps)
        self.requests[request.attempt] = scheduled
        self._gateways_first_heard.setdefault(request.gateway, now)
        return scheduled

    def _predict_work(self, scheduled: ScheduledRequest, deployment: Deployment) -> None:
        """The backlog needs a request's cost before its route is chosen, so assume the best cache hit."""
        if holders := deployment.decoders.best_holders(scheduled):
            scheduled.uncached_tokens = deployment.decoders.uncached_tokens(scheduled, holders[0])
        else:
            scheduled.uncached_tokens = scheduled.request.length
        has_long_tail = scheduled.uncached_tokens > self._settings.direct_tail_tokens
        if deployment.prefillers.accepting:
            scheduled.needs_prefill = has_long_tail or self._settings.disaggregation == "always"

    def _adopt(self, request: QueuedRequest, decode_worker: str, now: float) -> None:
        """Counts work that is already running, so that its worker is not overfilled and its session can cancel it."""
        worker = self.deployments.workers.get(decode_worker)
        if worker is None or not self._is_new(request) or admission.check_form(request):
            return
        if (worker.status.role, worker.status.model, worker.status.revision) != (
            Role.DECODE,
            request.model,
            request.revision,
        ):
            return
        scheduled = self._register(request, None, now)
        scheduled.decode_worker = worker.id
        scheduled.placed_at = now
        decoders = self.deployments.of(request).decoders
        decoders.place(scheduled, worker)
        decoders.record_cached(scheduled, worker.id)
        self._editor_of(request).decode_worker = worker.id
        self._join_session(scheduled, now)

    def _join_session(self, scheduled: ScheduledRequest, now: float) -> None:
        session = self._session_of(scheduled.request)
        session.open_requests.add(scheduled)
        self._supersede(session, scheduled.request.created, now)

    def _session_of(self, request: Request) -> Session:
        return self._sessions.get(request.tenant, request.session)

    def _editor_of(self, request: Request) -> Session:
        if request.session:
            return self._session_of(request)
        return self._inferred_editors.get(request.tenant, request.editor)

    # Placing and sending

    def _place_at_once(self, scheduled: ScheduledRequest, deployment: Deployment, now: float) -> bool:
        """Most requests find room and nobody waiting, and so need no place in the backlog."""
        request = scheduled.request
        if not self._supersede_with(request, now):
            return False
        route = self._route(scheduled, deployment)
        if isinstance(route, NoRoom) or admission.expires_at(scheduled, self._settings) <= now:
            return False
        if admission.check_route(scheduled, route, now):
            return False
        if request.session:
            self._session_of(request).open_requests.add(scheduled)
        self._place(scheduled, deployment, route, now)
        deployment.backlog.charge(scheduled, now)
        self._observer.on_wait_ended(scheduled, Delay())
        return True

    def _route(self, scheduled: ScheduledRequest, deployment: Deployment) -> Route | NoRoom:
        editors_worker = self._editor_of(scheduled.request).decode_worker
        return choose_route(scheduled, deployment.decoders, deployment.prefillers, editors_worker, self._settings)

    def _place_next(self, deployment: Deployment, now: float) -> bool:
        """Returns whether a request has left the backlog. If none has, it records what blocks them."""
        decoders, prefillers = deployment.decoders, deployment.prefillers
        blockers: dict[ScheduledRequest, Role] = {}
        for scheduled in itertools.islice(deployment.backlog.in_order(), _MAX_TRIED):
            route = self._route(scheduled, deployment)
            if isinstance(route, NoRoom):
                blockers[scheduled] = blocking_role(route, scheduled.request.priority, decoders, prefillers)
                if self._demands:
                    self._demands.on_blocked(scheduled, decoders if route is NoRoom.DECODE else prefillers, now)
                if route is NoRoom.DECODE:
                    break
                continue
            if refusal := admission.check_route(scheduled, route, now):
                self._refuse(scheduled, refusal, now)
            else:
                self._end_wait(scheduled, deployment, now, is_served=True)
                self._place(scheduled, deployment, route, now)
            return True
        deployment.waits.set_blockers(blockers, now)
        return False

    def _end_wait(self, scheduled: ScheduledRequest, deployment: Deployment, now: float, is_served: bool) -> None:
        deployment.backlog.remove(scheduled, served_at=now if is_served else None)
        self._waiting_by_expiry.remove(scheduled)
        self._observer.on_wait_ended(scheduled, deployment.waits.end(scheduled, now))

    def _place(self, scheduled: ScheduledRequest, deployment: Deployment, route: Route, now: float) -> None:
        scheduled.decode_worker = route.decode.id
        scheduled.uncached_tokens = route.uncached_tokens
        scheduled.placed_at = now
        self._editor_of(scheduled.request).decode_worker = route.decode.id
        deployment.decoders.place(scheduled, route.decode)
        if route.prefill:
            scheduled.prefill_worker = route.prefill.id
            deployment.prefillers.place(scheduled, route.prefill)
            deployment.prefillers.record_cached(scheduled, route.prefill.id)
            status = route.prefill.status
            if isinstance(status, PrefillStatus) and status.recycles_kv and self._settings.disaggregation == "auto":
                # A start that the decode worker has already, such as a header, is one that keeps coming back.
                known_tokens = deployment.decoders.prefix_index.cached_tokens(route.decode.id, scheduled.prefix_hashes)
                scheduled.expendable_from = blocks_for(known_tokens)
            self._microbatches.add(scheduled, route.prefill, now)
        else:
            deployment.decoders.record_cached(scheduled, route.decode.id)
            self._send(route.decode.id, [scheduled], now)

    def _send(self, worker_id: str, batch: list[ScheduledRequest], now: float) -> None:
        self._observer.on_dispatched(batch, now)
        assignments = []
        for scheduled in batch:
            assert scheduled.decode_worker
            placed = Placed(scheduled.request.attempt, scheduled.decode_worker, scheduled.prefill_worker)
            self._outbox.send(scheduled.request.gateway, placed)
            self._remove_queue_entry(scheduled)
            request, edit = without_prompt(scheduled.request), self._sent_prompts.edit_for(worker_id, scheduled.request)
            assignments.append(Assignment(request, edit, scheduled.decode_worker, scheduled.expendable_from))
        first = batch[0].request
        deployment = self.deployments.of(first)
        prefill_workers = max(len(deployment.prefillers.accepting), 1)
        backlog_share = deployment.backlog.count(first.priority) // prefill_workers
        self._outbox.send(worker_id, Microbatch(self._epoch, assignments, backlog_share))

    def _on_progress(self, progress: Progress, now: float) -> None:
        for attempt in progress.prefilled:
            if scheduled := self.requests.get(attempt):
                self.deployments.of(scheduled.request).prefillers.release(scheduled)
        for attempt in progress.landed:
            scheduled = self.requests.get(attempt)
            if scheduled and scheduled.decode_worker:
                self.deployments.of(scheduled.request).decoders.record_cached(scheduled, scheduled.decode_worker)
                self.deployments.of(scheduled.request).prefillers.record_handed_off(scheduled)
        for attempt, tokens in progress.finished.items():
            if scheduled := self.requests.get(attempt):
                self.deployments.of(scheduled.request).answer_lengths.observe(tokens)
                self._forget(scheduled, now)

    # Refusing

    def _refuse_expired(self, now: float) -> None:
        while self._waiting_by_expiry:
            scheduled = self._waiting_by_expiry[0]
            if admission.expires_at(scheduled, self._settings) > now:
                return
            self._refuse(scheduled, admission.expired(scheduled.request, self._settings, now), now)

    def _refuse_overflow(self, deployment: Deployment, now: float) -> None:
        while deployment.backlog.sheddable > self._settings.max_queue:
            scheduled = deployment.backlog.first_to_shed()
            self._refuse(scheduled, admission.queue_full(scheduled, deployment, self._settings, now), now)

    def _refuse_if_wait_is_too_long(self, scheduled: ScheduledRequest, margin: float, now: float) -> None:
        if not scheduled.is_waiting:
            return
        if refusal := admission.check_waiting(scheduled, self.deployments.of(scheduled.request), margin, now):
            self._refuse(scheduled, refusal, now)

    def _refuse(self, scheduled: ScheduledRequest, refusal: admission.Refusal, now: float) -> None:
        request = scheduled.request
        self._outbox.send(request.gateway, Refused(request.attempt, refusal.fault, refusal.text, refusal.retry_after_s))
        cause = self.deployments.of(request).waits.main_cause(scheduled, refusal.delay_on_route, now)
        self._observer.on_refused(scheduled, refusal.reason, cause if refusal.is_shortage else None, now)
        self._forget(scheduled, now)

    # Cancelling and forgetting

    def _supersede(self, session: Session, created: float, now: float) -> None:
        for scheduled in session.supersede_before(created):
            self._outbox.send(scheduled.request.gateway, Superseded(scheduled.request.attempt))
            self._cancel(scheduled, now)

    def _supersede_with(self, request: Request, now: float) -> bool:
        """Returns whether it is its session's newest."""
        if not request.session:
            return True
        session = self._session_of(request)
        self._supersede(session, request.created, now)
        return request.created >= session.newest_created

    def _on_worker_lost(self, worker_id: str, now: float) -> None:
        """The gateways are not told: each notices the loss itself, and submits new attempts."""
        worker = self.deployments.remove_worker(worker_id, now)
        if worker is None or worker.status.role is not Role.DECODE:
            return
        for scheduled in list(worker.placed):
            if scheduled.is_sent:
                self._cancel(scheduled, now)

    def _on_gateway_lost(self, gateway: str, now: float) -> None:
        del self._gateways_first_heard[gateway]
        for scheduled in list(self.requests.values()):
            if scheduled.request.gateway == gateway:
                self._cancel(scheduled, now)

    def _cancel(self, scheduled: ScheduledRequest, now: float, tell_workers: bool = True) -> None:
        if scheduled.is_sent and tell_workers:
            for worker_id in (scheduled.prefill_worker, scheduled.decode_worker):
                if worker_id:
                    self._outbox.send(worker_id, Cancel(scheduled.request.attempt))
        self._forget(scheduled, now)

    def _forget(self, scheduled: ScheduledRequest, now: float) -> None:
        deployment = self.deployments.of(scheduled.request)
        if scheduled.is_waiting:
            self._end_wait(scheduled, deployment, now, is_served=False)
        deployment.decoders.release(scheduled)
        if scheduled.prefill_worker:
            deployment.prefillers.release(scheduled)
            self._microbatches.discard(scheduled, scheduled.prefill_worker)
        del self.requests[scheduled.request.attempt]
        if scheduled.request.session:
            self._session_of(scheduled.request).open_requests.discard(scheduled)
        self._remove_queue_entry(scheduled)

    def _remove_queue_entry(self, scheduled: ScheduledRequest) -> None:
        if scheduled.queue_entry:
            self._outbox.remove_entry(scheduled.queue_entry)
            scheduled.queue_entry = None
