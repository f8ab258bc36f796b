"""What the scheduler tells Prometheus, traces and the log."""

import logging
from collections import Counter as Tally

from prometheus_client import Counter, Gauge, Histogram

from foretype.broker.membership import Cluster
from foretype.protocol.messages import Priority, Role
from foretype.telemetry.logs import about
from foretype.telemetry.metrics import COUNTS, SECONDS
from foretype.telemetry.tracing import report_stage
from foretype_scheduler.admission import Reason
from foretype_scheduler.dispatcher import Dispatcher
from foretype_scheduler.scheduled_request import ScheduledRequest
from foretype_scheduler.waits import Delay

log = logging.getLogger("foretype.scheduler")

_WORKER_ROLES = (Role.PREFILL, Role.DECODE)
_NO_ROLE = "none"

_LEADER = Gauge("foretype_scheduler_leader", "1 on the scheduler that leads.")
_DEPTH = Gauge("foretype_queue_depth", "Requests waiting.", ["model", "priority"])
_WORKERS = Gauge("foretype_workers", "Workers that take new work.", ["model", "role"])
_WAIT = Histogram(
    "foretype_queue_wait_seconds",
    "The part of a request's wait for which this role had no room. Each request counts under both roles.",
    ["model", "priority", "role"],
    buckets=SECONDS,
)
_BLOCKED = Counter(
    "foretype_queue_blocked_seconds",
    "Time in which requests were waiting because this role had no room.",
    ["model", "priority", "role"],
)
_MICROBATCH = Histogram("foretype_microbatch_requests", "Requests in a prefill microbatch.", ["model"], buckets=COUNTS)
_REFUSALS = Counter(
    "foretype_refusals",
    "Requests shed or timed out in a queue, by the role that was short.",
    ["model", "priority", "reason", "role"],
)


class Telemetry:
    def __init__(self) -> None:
        self._models: set[str] = set()  # all ever seen, so that one whose workers are gone reports 0

    def on_dispatched(self, batch: list[ScheduledRequest], now: float) -> None:
        role = Role.PREFILL if batch[0].prefill_worker else Role.DECODE
        if role is Role.PREFILL:
            _MICROBATCH.labels(batch[0].request.model).observe(len(batch))
        for scheduled in batch:
            request = scheduled.request
            waited_s = now - scheduled.arrived_at
            report_stage("queue", request.traceparent, waited_s, attempt=request.attempt, to=role.value)
            log.debug("dispatched", extra=about(request.attempt, to=role, batch=len(batch)))

    def on_refused(self, scheduled: ScheduledRequest, reason: str, short_role: Role | None, now: float) -> None:
        request = scheduled.request
        _REFUSALS.labels(request.model, request.priority.label, reason, short_role or _NO_ROLE).inc()
        report_stage("queue", request.traceparent, now - scheduled.arrived_at, attempt=request.attempt, refused=reason)
        log.debug("refused", extra=about(request.attempt, reason=reason))

    def on_wait_ended(self, scheduled: ScheduledRequest, waited: Delay) -> None:
        request = scheduled.request
        for role, seconds in waited.by_role().items():  # zeros too, so that a quantile is one of all requests
            _WAIT.labels(request.model, request.priority.label, role).observe(seconds)

    def on_blocked(self, model: str, priority: Priority, blocked: Delay) -> None:
        for role, seconds in blocked.by_role().items():
            _BLOCKED.labels(model, priority.label, role).inc(seconds)

    def on_cluster(self, cluster: Cluster, dispatcher: Dispatcher | None) -> None:
        _LEADER.set(dispatcher is not None)
        workers = Tally((status.model, status.role) for status in cluster.members.values() if not status.draining)
        for model in {model for model, _ in workers if model} - self._models:
            self._models.add(model)
            _start_at_zero(model)
        depths: Tally[tuple[str, Priority]] = Tally()
        if dispatcher:
            for deployment in dispatcher.deployments:
                for priority in Priority:
                    depths[deployment.model, priority] += deployment.backlog.count(priority)
        for model in self._models:
            for role in _WORKER_ROLES:
                _WORKERS.labels(model, role).set(workers[model, role])
            for priority in Priority:
                _DEPTH.labels(model, priority.label).set(depths[model, priority])


def _start_at_zero(model: str) -> None:
    """Prometheus's rate() misses whatever a series has counted before its first scrape, such as the first burst."""
    for priority in Priority:
        for role in _WORKER_ROLES:
            _WAIT.labels(model, priority.label, role)
            _BLOCKED.labels(model, priority.label, role)
        for reason in Reason:
            for short_role in (*_WORKER_ROLES, _NO_ROLE):
                _REFUSALS.labels(model, priority.label, reason, short_role)
