"""A worker with a model: it takes requests and cancellations into its loop, and reports its status."""

import asyncio
import logging
import time
from collections.abc import Iterable

from foretype.broker.cluster import Cluster
from foretype.broker.diagnosis import why_no_gateway_can_use
from foretype.broker.link import BEAT_S
from foretype.engine.sequence import Sequence, State
from foretype.engine.step import Step
from foretype.handoff.config import make_handoff_config, prepare_handoff
from foretype.protocol.errors import Fault
from foretype.protocol.messages import Cancel, Message, Request
from foretype.protocol.names import partition_of
from foretype.protocol.status import WORKER_STATUS_TYPES, DecodeStatus, PrefillStatus, SchedulerStatus
from foretype.protocol.tombstones import Tombstones
from foretype.startup.service import until
from foretype.startup.settings import WorkerSettings
from foretype.telemetry.logs import about
from foretype.telemetry.metrics import Health, Monitor
from foretype.telemetry.tracing import report_stage
from foretype.worker.loading import load_model
from foretype.worker.loop import StepLoop
from foretype.worker.member import WorkerMember
from foretype.worker.metrics import WorkerMetrics
from foretype.worker.validation import problem_with
from foretype.worker.watchdog import Watchdog

log = logging.getLogger(__name__)


class Worker(StepLoop, WorkerMember):
    def __init__(self, settings: WorkerSettings) -> None:
        prepare_handoff(settings)
        self.settings = settings
        self._monitor = Monitor(settings, self._health)
        self.model = model = load_model(settings, self.role)
        WorkerMember.__init__(self, settings, model.engine.capacity.sequences)
        super().__init__(model.engine, model.runner, self.links, settings.aging_s, settings.stream_interval_ms / 1000)
        self.handoff_config = make_handoff_config(settings, model.revision, model.runner.layout, model.runner.memory)
        self.metrics = WorkerMetrics(model.engine, model.name, self.role, model.gpus, model.is_degraded)
        self._watchdog = Watchdog(model.engine, settings.hang_s)
        self._tombstones = Tombstones()
        self._draining = False
        self._offer: SchedulerStatus | None = None  # a leader's status, which repeats what the gateways offer
        self._why_unusable = ""

    async def run(self) -> None:
        self.model.followers.expect_heartbeats()
        try:
            async with self._monitor.serving(), asyncio.TaskGroup() as tasks:
                tasks.create_task(self.serve())
                tasks.create_task(self.keep_stepping())
        finally:
            self.model.followers.close()

    async def drain(self) -> None:
        self._draining = True
        await asyncio.sleep(3 * BEAT_S)  # until the scheduler has heard
        await until(self.is_idle)

    def is_idle(self) -> bool:
        return not self.batcher.sequences

    def requests(self) -> Iterable[Request]:
        return (sequence.request for sequence in self.batcher.sequences.values())

    def on_message(self, message: Message, partition: int) -> None:
        super().on_message(message, partition)
        if isinstance(message, Cancel):
            self._tombstones.add(message.attempt, time.monotonic())
            self.cancel(message.attempt)

    def start(self, request: Request, offered_tokens: int = 0) -> Sequence | None:
        if request.attempt in self._tombstones or request.attempt in self.batcher.sequences:
            return None
        if problem := problem_with(request, self.engine.capacity.context, len(self.engine.vocabulary.pieces)):
            self.outbox.refuse(request, Fault.INVALID, problem)
            self.outbox.progress_of(request).finished[request.attempt] = 0  # or its room would stay taken
            self.wake.set()
            return None
        sequence = Sequence(request, self.engine.vocabulary, offered_tokens)
        self.add(sequence)
        return sequence

    def cancel(self, attempt: str) -> None:
        if sequence := self.batcher.sequences.get(attempt):
            sequence.cancelled = True  # the loop removes it before its next plan
            self.wake.set()

    def after_step(self, step: Step, seconds: float) -> None:
        super().after_step(step, seconds)
        self.metrics.on_step(step, seconds)

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        request, seconds = sequence.request, time.monotonic() - sequence.arrived
        facts = {"tokens": len(sequence.tokens) - request.length, "cancelled": sequence.cancelled}
        report_stage(self.role.value, request.traceparent, seconds, attempt=request.attempt, **facts)
        log.debug("done", extra=about(request.attempt, **facts))

    def on_cluster(self, cluster: Cluster) -> None:
        super().on_cluster(cluster)
        self._check_usable(cluster)
        # Running work belongs to its gateway, and outlives the scheduler that placed it.
        for attempt, sequence in self.batcher.sequences.items():
            if cluster.has_lost(sequence.request.gateway, sequence.arrived):
                self.cancel(attempt)

    def on_tick(self) -> None:
        super().on_tick()
        self._watchdog.on_tick()
        self.wake.set()  # deadlines, leases and patience run out even when nothing else happens

    def on_disconnect(self, partition: int) -> None:
        super().on_disconnect(partition)
        for request in self.requests():
            if partition_of(request.gateway) == partition:
                self.cancel(request.attempt)

    def status(self, partition: int) -> PrefillStatus | DecodeStatus:
        engine, model = self.engine, self.model
        waiting = sum(sequence.state is State.WAITING for sequence in self.batcher.sequences.values())
        return WORKER_STATUS_TYPES[self.role](
            draining=self._draining,
            metrics=self._monitor.address,
            model=model.name,
            revision=model.revision,
            tokenizer=model.tokenizer,
            canonical_tokenizer=model.canonical_tokenizer,
            backend=self.runner.name,
            usable_transports=tuple(self.handoff_config.transports),
            context=engine.capacity.context,
            max_running=engine.capacity.sequences,
            step_tokens=engine.capacity.step_tokens,
            stages=self.runner.stages,
            step_s=engine.step_timer.step_s,
            token_s=engine.step_timer.token_s / self.runner.stages,  # they work on a batch's parts at once
            running=len(self.batcher.sequences) - waiting,
            waiting=waiting,
            kv_blocks=engine.pool.size,
            kv_blocks_in_use=engine.pool.in_use,
            kv_blocks_cached=engine.pool.cached,
            kv_host_blocks=engine.pool.host_size,
            kv_host_blocks_cached=engine.pool.host_cached,
            counters=dict(engine.counters),
        )

    def _check_usable(self, cluster: Cluster) -> None:
        offer = cluster.members.get(cluster.leader or "")
        if not isinstance(offer, SchedulerStatus) or offer is self._offer:
            return
        self._offer = offer
        reason = why_no_gateway_can_use(self.status(cluster.partition), offer)
        if reason and reason != self._why_unusable:
            log.warning("this worker gets no work, as %s", reason)
        self._why_unusable = reason

    def _health(self) -> Health:
        """A worker that no gateway can use is not ready, so a rolling update does not replace those that they can."""
        health = Health.of(self.links, self._draining)
        return health._replace(problem=health.problem or self._why_unusable)
