"""What the scheduler tells Prometheus, traces and the log."""

import logging
from collections import Counter as Tally

from prometheus_client import Counter, Gauge, Histogram

from foretype.broker.membership import Cluster
from foretype.protocol.messages import Priority, Role
from foretype.telemetry.logs import about
from foretype.telemetry.metrics import COUNTS, SECONDS
from foretype.telemetry.tracing import report_stage
from foretype_scheduler.dispatcher import Dispatcher
from foretype_scheduler.scheduled_request import ScheduledRequest

log = logging.getLogger("foretype.scheduler")

_LEADER = Gauge("foretype_scheduler_leader", "1 on the scheduler that leads.")
_DEPTH = Gauge("foretype_queue_depth", "Requests waiting.", ["model", "priority"])
_WORKERS = Gauge("foretype_workers", "Workers that take new work.", ["model", "role"])
_WAIT = Histogram(
    "foretype_queue_wait_seconds",
    "Arrival at the scheduler to dispatch, by the role of the worker that came first.",
    ["model", "priority", "role"],
    buckets=SECONDS,
)
_MICROBATCH = Histogram("foretype_microbatch_requests", "Requests in a prefill microbatch.", ["model"], buckets=COUNTS)
_REFUSALS = Counter("foretype_refusals", "Requests shed or timed out in a queue.", ["model", "priority", "reason"])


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
            _WAIT.labels(request.model, request.priority.label, role).observe(waited_s)
            report_stage("queue", request.traceparent, waited_s, attempt=request.attempt, to=role.value)
            log.debug("dispatched", extra=about(request.attempt, to=role, batch=len(batch)))

    def on_refused(self, scheduled: ScheduledRequest, reason: str, now: float) -> None:
        request = scheduled.request
        _REFUSALS.labels(request.model, request.priority.label, reason).inc()
        report_stage("queue", request.traceparent, now - scheduled.arrived_at, attempt=request.attempt, refused=reason)
        log.debug("refused", extra=about(request.attempt, reason=reason))

    def on_cluster(self, cluster: Cluster, dispatcher: Dispatcher | None) -> None:
        _LEADER.set(dispatcher is not None)
        workers = Tally((status.model, status.role) for status in cluster.members.values() if not status.draining)
        self._models.update(model for model, _ in workers if model)
        depths: Tally[tuple[str, Priority]] = Tally()
        if dispatcher:
            for deployment in dispatcher.deployments:
                for priority in Priority:
                    depths[deployment.model, priority] += deployment.backlog.count(priority)
        for model in self._models:
            for role in (Role.PREFILL, Role.DECODE):
                _WORKERS.labels(model, role).set(workers[model, role])
            for priority in Priority:
                _DEPTH.labels(model, priority.label).set(depths[model, priority])
