"""What the scheduler tells Prometheus, traces and the log."""

import logging
from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram

from foretype.broker.cluster import Cluster, have_same_members, merge
from foretype.broker.diagnosis import unused_workers
from foretype.protocol.names import Role
from foretype.protocol.request import Priority
from foretype.protocol.status import WorkerStatus
from foretype.telemetry.logs import about, fields
from foretype.telemetry.metrics import COUNTS, SECONDS
from foretype.telemetry.tracing import report_stage
from foretype_scheduler.admission import Reason
from foretype_scheduler.attempt import Attempt
from foretype_scheduler.dispatcher import Dispatcher
from foretype_scheduler.waits import Delay

log = logging.getLogger("foretype.scheduler")

_WORKER_ROLES = (Role.PREFILL, Role.DECODE)
_NO_ROLE = "none"
_FORGET_MODEL_S = 5.0  # long enough for everybody to join again after a restart of Redis

_LEADER = Gauge("foretype_scheduler_leader", "1 on a scheduler that leads.")
_PARTITIONS = Gauge("foretype_scheduler_partitions", "Partitions that this scheduler leads.")
_DEPTH = Gauge("foretype_queue_depth", "Requests waiting.", ["model", "priority"])
_WORKERS = Gauge("foretype_workers", "Workers that take new work, and that gateways can use.", ["model", "role"])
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
    def __init__(self, partitions: int = 1) -> None:
        self._partitions = partitions
        self._views: list[Cluster] = []
        self._named_models: set[str] = set()
        self._worker_counts: Tally[tuple[str, Role]] = Tally()
        self._models: dict[str, float] = {}  # those that have series, and when a gateway or a worker last named each
        self._now = 0.0  # of the latest heartbeat
        self._workers: dict[str, WorkerStatus] = {}  # as they were last logged
        self._unused: dict[str, str] = {}  # and why each of those got no work
        self._waits: dict[tuple[str, Priority], list[Histogram]] = {}  # looking a series up costs more than using it

    def on_dispatched(self, batch: list[Attempt], now: float) -> None:
        role = Role.PREFILL if batch[0].prefill_worker else Role.DECODE
        if role is Role.PREFILL:
            self._ensure_series(batch[0].request.model)
            _MICROBATCH.labels(batch[0].request.model).observe(len(batch))
        for attempt in batch:
            if not (attempt.request.traceparent or log.isEnabledFor(logging.DEBUG)):
                continue
            request = attempt.request
            waited_s = now - attempt.arrived_at
            report_stage("queue", request.traceparent, waited_s, attempt=attempt.id, to=role.value)
            log.debug("dispatched", extra=about(request.attempt, to=role, batch=len(batch)))

    def on_refused(self, attempt: Attempt, reason: str, short_role: Role | None, now: float) -> None:
        request = attempt.request
        self._ensure_series(request.model)
        _REFUSALS.labels(request.model, request.priority.label, reason, short_role or _NO_ROLE).inc()
        report_stage("queue", request.traceparent, now - attempt.arrived_at, attempt=attempt.id, refused=reason)
        caller = {"tenant": request.tenant, "key": request.key_name, "peer": request.peer}
        log.debug("refused", extra=about(request.attempt, cause=reason, **caller))

    def on_wait_ended(self, attempt: Attempt, waited: Delay) -> None:
        request = attempt.request
        series = self._waits.get((request.model, request.priority))
        if series is None:
            self._ensure_series(request.model)
            series = [_WAIT.labels(request.model, request.priority.label, role) for role in waited.by_role()]
            self._waits[request.model, request.priority] = series
        for histogram, seconds in zip(series, waited, strict=True):  # zeros too, so that a quantile is of all requests
            histogram.observe(seconds)

    def on_blocked(self, model: str, priority: Priority, blocked: Delay) -> None:
        if model not in self._models:
            return
        for role, seconds in blocked.by_role().items():
            if seconds:  # averaged, so that its rate summed over the schedulers is a share of the time
                _BLOCKED.labels(model, priority.label, role).inc(seconds / self._partitions)

    def on_cluster(self, views: list[Cluster], dispatchers: list[Dispatcher]) -> None:
        """Workers are counted over all partitions, and waiting requests over those that this scheduler leads."""
        _LEADER.set(bool(dispatchers))
        _PARTITIONS.set(len(dispatchers))
        if not have_same_members(views, self._views):
            self._views = views
            cluster = merge(views, self._partitions)
            self._named_models = cluster.models
            unused = unused_workers(cluster)
            self._worker_counts = Tally(
                (status.model, status.role)
                for name, status in cluster.statuses(WorkerStatus).items()
                if not status.draining and name not in unused
            )
            if dispatchers:
                self._log_workers(cluster)
                self._log_unused(unused)
        self._update_models(self._named_models, max(view.as_of for view in views))
        depths: Tally[tuple[str, Priority]] = Tally()
        for deployment in (each for dispatcher in dispatchers for each in dispatcher.deployments):
            for priority in Priority:
                depths[deployment.model, priority] += deployment.backlog.count(priority)
        for model in self._models:
            for role in _WORKER_ROLES:
                _WORKERS.labels(model, role).set(self._worker_counts[model, role])
            for priority in Priority:
                _DEPTH.labels(model, priority.label).set(depths[model, priority])

    def _update_models(self, models: set[str], now: float) -> None:
        """Keeps the series of each model that a gateway or a worker names, and removes the others after a while."""
        self._now = now
        for model in models:
            self._ensure_series(model)
            self._models[model] = now
        for model, named_at in list(self._models.items()):
            if now - named_at > _FORGET_MODEL_S:
                del self._models[model]
                self._waits.clear()
                for metric, labels in _series_of(model):
                    metric.remove(*labels)

    def _ensure_series(self, model: str) -> None:
        """All series are made here so that all are removed later, even for a model whose last worker has gone."""
        if model not in self._models:
            self._models[model] = self._now
            # Prometheus's rate() misses whatever a series has counted before its first scrape, such as a burst.
            for metric, labels in _series_of(model):
                metric.labels(*labels)

    def _log_workers(self, cluster: Cluster) -> None:
        present = cluster.statuses(WorkerStatus)
        for name, status in present.items():
            earlier = self._workers.get(name)
            if earlier is None:
                log.info("a worker joined", extra=_about_worker(name, status))
            if status.draining and not (earlier and earlier.draining):
                log.info("a worker is draining", extra=_about_worker(name, status))
        for name in self._workers.keys() - present.keys():
            status = self._workers[name]
            if status.draining:
                log.info("a worker left", extra=_about_worker(name, status))
            else:
                log.warning("a worker left without draining", extra=_about_worker(name, status))
        self._workers = present

    def _log_unused(self, unused: dict[str, str]) -> None:
        for name, reason in unused.items() - self._unused.items():
            log.warning("%s gets no work, as %s", name, reason)
        self._unused = unused


def _about_worker(name: str, status: WorkerStatus) -> dict[str, object]:
    return fields(worker=name, host=status.host, worker_pid=status.pid, model=status.model, revision=status.revision)


def _series_of(model: str) -> Iterator[tuple[Counter | Gauge | Histogram, tuple[str, ...]]]:
    yield _MICROBATCH, (model,)
    for role in _WORKER_ROLES:
        yield _WORKERS, (model, role)
    for priority in Priority:
        yield _DEPTH, (model, priority.label)
        for role in _WORKER_ROLES:
            yield _WAIT, (model, priority.label, role)
            yield _BLOCKED, (model, priority.label, role)
        for reason in Reason:
            for short_role in (*_WORKER_ROLES, _NO_ROLE):
                yield _REFUSALS, (model, priority.label, reason, short_role)
