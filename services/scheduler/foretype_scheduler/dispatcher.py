"""The scheduler's decisions, for one epoch. It takes messages and a clock, and hands what it says to an outbox."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Protocol

from sortedcontainers import SortedKeyList

from foretype.broker.queues import Ticket
from foretype.protocol.errors import Fault
from foretype.protocol.messages import (
    Adopt,
    Assignment,
    Cancel,
    MemberStatus,
    Message,
    Microbatch,
    Placed,
    Progress,
    Refused,
    Request,
    Role,
    Supersede,
    Superseded,
)
from foretype.protocol.tombstones import Tombstones
from foretype.startup.settings import SchedulerSettings
from foretype_scheduler import admission
from foretype_scheduler.backlog import Backlog
from foretype_scheduler.fleet import Fleet, WorkerLoad
from foretype_scheduler.microbatches import Microbatcher
from foretype_scheduler.routing import NoRoom, Route, route
from foretype_scheduler.sessions import Session, Sessions
from foretype_scheduler.task import Task, Work

_MOST_PASSED_OVER = 16  # requests without room that one round looks beyond
_CHECKED_AGAIN = 64  # of each class's waiting requests, at each heartbeat


class Outbox(Protocol):
    def send(self, to: str, message: Message) -> None: ...

    def remove_entry(self, ticket: Ticket) -> None: ...


class Observer(Protocol):
    def on_dispatched(self, tasks: list[Task], now: float) -> None: ...

    def on_refused(self, task: Task, reason: str, now: float) -> None: ...


@dataclass
class Deployment:
    """One revision of one model."""

    backlog: Backlog
    decoders: Fleet = field(default_factory=Fleet)
    prefillers: Fleet = field(default_factory=Fleet)
    lengths: admission.AnswerLengths = field(default_factory=admission.AnswerLengths)

    def fleet(self, role: Role) -> Fleet:
        return self.prefillers if role is Role.PREFILL else self.decoders

    def seconds_until_answered(self, task: Task, ahead: Work, now: float) -> float:
        return admission.seconds_until_answered(task, ahead, self.decoders, self.prefillers, now)


class Dispatcher:
    def __init__(self, epoch: str, settings: SchedulerSettings, outbox: Outbox, observer: Observer) -> None:
        self._epoch, self._settings, self._outbox, self._observer = epoch, settings, outbox, observer
        self.tasks: dict[str, Task] = {}
        self.deployments: dict[tuple[str, str], Deployment] = {}
        self._workers: dict[str, WorkerLoad] = {}
        self._lost_workers = Tombstones()
        self._gateways: dict[str, float] = {}  # when each was first heard from
        self._sessions = Sessions()
        self._inferred_editors = Sessions()  # apart, as these never supersede anything
        self._cancelled = Tombstones()
        self._microbatches = Microbatcher(settings)
        self._waiting = SortedKeyList(key=lambda task: (self._expiry(task), task.serial))
        self._arrivals: list[Task] = []  # since the last round
        self._serials = itertools.count()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def on_members(self, members: dict[str, MemberStatus], as_of: float, now: float) -> None:
        for name in self._workers.keys() - members.keys():
            self._lose_worker(name, now)
        for name, status in members.items():
            if status.role in (Role.PREFILL, Role.DECODE) and name not in self._lost_workers:
                self._update_worker(name, status)
        for name in [name for name, heard in self._gateways.items() if name not in members and heard < as_of]:
            del self._gateways[name]
            for task in [task for task in self.tasks.values() if task.request.gateway == name]:
                self._cancel(task)
        # The workers' pace may have fallen, or more urgent work may have come. The last in line feel that first.
        # They have been admitted, so now the doubt is in their favour.
        for deployment in self.deployments.values():
            for task in deployment.backlog.newest(_CHECKED_AGAIN):
                self._refuse_if_it_would_wait_too_long(task, 1 / admission.MARGIN, now)

    def on_request(self, request: Request, ticket: Ticket, now: float) -> None:
        for name in request.lost_workers:
            self._lose_worker(name, now)
        if request.epoch != self._epoch or request.attempt in self._cancelled or request.attempt in self.tasks:
            self._outbox.remove_entry(ticket)
            return
        task = self._new_task(request, ticket, now)
        deployment, settings = self._deployment_of(task), self._settings
        holders = deployment.decoders.cache.best_holders(task.prefixes)
        task.uncached = deployment.decoders.uncached(self._workers[holders[0]], task) if holders else request.length
        is_long = settings.disaggregation == "always" or task.uncached > settings.direct_tail_tokens
        task.needs_prefill = is_long and bool(deployment.prefillers.open)
        deployment.backlog.add(task)
        self._waiting.add(task)
        self._arrivals.append(task)
        self._join_session(task)

    def _adopt(self, request: Request, decode_worker: str, now: float) -> None:
        """Counts work that is already running, so that its worker is not overfilled and its session can cancel it."""
        worker = self._workers.get(decode_worker)
        if worker and request.attempt not in self._cancelled and request.attempt not in self.tasks:
            task = self._new_task(request, None, now)
            task.decode, task.placed_at = worker, now
            decoders = self._deployment_of(task).decoders
            decoders.place(worker, task)
            decoders.remember(worker, task)
            self._editor(task).decode_worker = worker.id
            self._join_session(task)

    def _new_task(self, request: Request, ticket: Ticket | None, now: float) -> Task:
        may_stop = bool(request.stopping.stops or request.stopping.stop_tokens)
        steps = self._deployment(request.model, request.revision).lengths.expected(request.tokens_left, may_stop)
        task = self.tasks[request.attempt] = Task(request, ticket, now, next(self._serials), steps)
        self._gateways.setdefault(request.gateway, now)
        return task

    def _join_session(self, task: Task) -> None:
        session = self._session(task)
        session.tasks.add(task)
        self._supersede(session, task.request.created)

    def on_message(self, message: Message, now: float) -> None:
        if isinstance(message, Cancel):
            self._cancelled.add(message.attempt, now)
            if task := self.tasks.get(message.attempt):
                self._cancel(task, tell_workers=not message.reached_workers)
        elif isinstance(message, Adopt):
            self._adopt(message.request, message.decode_worker, now)
        elif isinstance(message, Supersede):
            self._supersede(self._sessions.get(message.tenant, message.session), message.created)
        elif isinstance(message, Progress):
            self._on_progress(message)

    def dispatch(self, now: float) -> float | None:
        """One round of placing and shedding. Returns when the next is due, if nothing happens before."""
        while self._waiting and self._expiry(self._waiting[0]) <= now:
            self._expire(self._waiting[0], now)
        for deployment in self.deployments.values():
            deployment.backlog.promote_starved(now, self._settings.aging_s)
            while self._place_next(deployment, now):
                pass
            while deployment.backlog.sheddable > self._settings.max_queue:
                task = deployment.backlog.least_important()
                wait_s = deployment.seconds_until_answered(task, Work(), now)
                text = f"the queue is full, with {self._settings.max_queue} requests"
                self._refuse(task, "queue_full", text, wait_s, now)
        for task in self._arrivals:
            self._refuse_if_it_would_wait_too_long(task, admission.MARGIN, now)
        self._arrivals.clear()
        for worker, tasks in self._microbatches.take_closed(now):
            self._send(worker, tasks, now)
        return self._microbatches.next_closing()

    def _place_next(self, deployment: Deployment, now: float) -> bool:
        for task in itertools.islice(deployment.backlog.in_order(), _MOST_PASSED_OVER):
            editors_worker = self._editor(task).decode_worker
            chosen = route(task, deployment.decoders, deployment.prefillers, editors_worker, self._settings)
            if chosen is NoRoom.DECODE:
                break
            if isinstance(chosen, Route):
                self._place(deployment, task, chosen, now)
                return True
        return False

    def _place(self, deployment: Deployment, task: Task, chosen: Route, now: float) -> None:
        if task.request.deadline and not admission.is_idle(task, chosen):
            seconds = admission.seconds_to_answer(task, chosen)
            if self._refuse_if_late(task, seconds * admission.MARGIN, now):
                return
        deployment.backlog.remove(task, served_at=now)
        self._waiting.remove(task)
        task.decode, task.prefill, task.uncached = chosen.decode, chosen.prefill, chosen.uncached
        task.placed_at = now
        self._editor(task).decode_worker = chosen.decode.id
        deployment.decoders.place(chosen.decode, task)
        if chosen.prefill:
            deployment.prefillers.place(chosen.prefill, task)
            deployment.prefillers.remember(chosen.prefill, task)
            self._microbatches.add(chosen.prefill, task, now)
        else:
            deployment.decoders.remember(chosen.decode, task)
            self._send(chosen.decode, [task], now)

    def _send(self, worker: WorkerLoad, tasks: list[Task], now: float) -> None:
        self._observer.on_dispatched(tasks, now)
        jobs = []
        for task in tasks:
            assert task.decode
            placed = Placed(task.request.attempt, task.decode.id, task.prefill.id if task.prefill else None)
            self._outbox.send(task.request.gateway, placed)
            self._remove_entry(task)
            jobs.append(Assignment(task.request, task.decode.id))
        deployment = self._deployment_of(tasks[0])
        backlog = deployment.backlog.count(tasks[0].request.priority) // max(len(deployment.prefillers.open), 1)
        self._outbox.send(worker.id, Microbatch(self._epoch, jobs, backlog))

    def _on_progress(self, progress: Progress) -> None:
        for attempt in progress.prefilled:
            if (task := self.tasks.get(attempt)) and task.prefill:
                self._deployment_of(task).prefillers.lift(task.prefill, task)
        for attempt in progress.landed:
            if (task := self.tasks.get(attempt)) and task.decode:
                self._deployment_of(task).decoders.remember(task.decode, task)
        for attempt, tokens in progress.finished.items():
            if task := self.tasks.get(attempt):
                self._deployment_of(task).lengths.observe(tokens)
                self._forget(task)

    def _supersede(self, session: Session, created: float) -> None:
        session.newest = max(session.newest, created)
        for task in [task for task in session.tasks if task.request.created < session.newest]:
            self._outbox.send(task.request.gateway, Superseded(task.request.attempt))
            self._cancel(task)

    def _refuse_if_it_would_wait_too_long(self, task: Task, margin: float, now: float) -> None:
        if task.request.deadline and task.ticket and not task.decode:
            deployment = self._deployment_of(task)
            seconds = deployment.seconds_until_answered(task, deployment.backlog.work_ahead(task), now)
            self._refuse_if_late(task, seconds * margin, now)

    def _refuse_if_late(self, task: Task, seconds: float, now: float) -> bool:
        if task.request.resumed:
            return False
        left_s = (task.request.deadline or 0) - now
        if seconds > left_s:
            text = f"the answer would take about {seconds * 1000:.0f} ms, and the deadline is in {left_s * 1000:.0f} ms"
            self._refuse(task, "would_be_late", text, seconds - left_s, now)
        return seconds > left_s

    def _expire(self, task: Task, now: float) -> None:
        if task.request.deadline and task.request.deadline <= now:
            self._refuse(task, "deadline", "the deadline passed while the request was queued", None, now)
        else:
            text = f"no worker had room within {self._settings.max_queue_wait_s:g} s"
            self._refuse(task, "queue_timeout", text, self._settings.aging_s, now)

    def _refuse(self, task: Task, reason: str, text: str, retry_after_s: float | None, now: float) -> None:
        fault = Fault.DEADLINE if reason == "deadline" else Fault.OVERLOADED
        self._outbox.send(task.request.gateway, Refused(task.request.attempt, fault, text, retry_after_s))
        self._observer.on_refused(task, reason, now)
        self._forget(task)

    def _cancel(self, task: Task, tell_workers: bool = True) -> None:
        if task.ticket is None and tell_workers:
            for worker in filter(None, (task.prefill, task.decode)):
                self._outbox.send(worker.id, Cancel(task.request.attempt))
        self._forget(task)

    def _forget(self, task: Task) -> None:
        deployment = self._deployment_of(task)
        del self.tasks[task.request.attempt]
        self._session(task).tasks.discard(task)
        self._remove_entry(task)
        if task.decode is None:
            deployment.backlog.remove(task)
            self._waiting.remove(task)
            return
        deployment.decoders.lift(task.decode, task)
        if task.prefill:
            deployment.prefillers.lift(task.prefill, task)
            self._microbatches.discard(task.prefill, task)

    def _update_worker(self, name: str, status: MemberStatus) -> None:
        fleet = self._deployment(status.model, status.revision).fleet(status.role)
        if name not in self._workers:
            self._workers[name] = WorkerLoad(name, status)
            fleet.add(self._workers[name])
        self._workers[name].status = status
        if status.draining:
            fleet.close(self._workers[name])

    def _lose_worker(self, name: str, now: float) -> None:
        """Each gateway notices the loss itself, and submits new attempts."""
        self._lost_workers.add(name, now)
        if worker := self._workers.pop(name, None):
            self._deployment(worker.status.model, worker.status.revision).fleet(worker.status.role).close(worker)
            for task in [task for task in worker.tasks if task.decode is worker and task.ticket is None]:
                self._cancel(task)

    def _remove_entry(self, task: Task) -> None:
        if task.ticket:
            self._outbox.remove_entry(task.ticket)
            task.ticket = None

    def _expiry(self, task: Task) -> float:
        give_up = math.inf if task.request.resumed else task.arrived + self._settings.max_queue_wait_s
        return min(task.request.deadline or give_up, give_up)

    def _session(self, task: Task) -> Session:
        return self._sessions.get(task.request.tenant, task.request.session)

    def _editor(self, task: Task) -> Session:
        request = task.request
        return self._session(task) if request.session else self._inferred_editors.get(request.tenant, request.editor)

    def _deployment_of(self, task: Task) -> Deployment:
        return self.deployments[task.request.model, task.request.revision]

    def _deployment(self, model: str, revision: str) -> Deployment:
        if (model, revision) not in self.deployments:
            self.deployments[model, revision] = Deployment(Backlog(self._settings.order))
        return self.deployments[model, revision]
