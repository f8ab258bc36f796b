"""A worker with a model. It connects its step loop, its membership of the cluster and its role."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from foretype.broker.cluster import Cluster
from foretype.broker.diagnosis import why_no_gateway_can_use
from foretype.broker.link import BEAT_S
from foretype.engine.sequence import Sequence, State
from foretype.handoff.config import make_handoff_config, prepare_handoff
from foretype.phrases.lists import PhraseLists, parse_phrases
from foretype.protocol.errors import Fault
from foretype.protocol.messages import Cancel, Message, Microbatch, Request
from foretype.protocol.names import Role, partition_of
from foretype.protocol.status import DecodeStatus, PrefillStatus, SchedulerStatus, WorkerStatus
from foretype.protocol.tombstones import Tombstones
from foretype.startup.service import until
from foretype.startup.settings import WorkerSettings, private_folder
from foretype.telemetry.logs import about
from foretype.telemetry.metrics import Health, Monitor
from foretype.telemetry.tracing import report_stage
from foretype.worker.draft_model import DraftModel
from foretype.worker.loading import LoadedModel, load_model
from foretype.worker.loop import StepLoop
from foretype.worker.member import WorkerMember
from foretype.worker.metrics import WorkerMetrics
from foretype.worker.role import WorkerRole
from foretype.worker.validation import problem_with
from foretype.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

_GIVE_BACK_EVERY_S = 2.0  # so a block that is freed and taken again within a burst keeps its pages
_STATE_STEPS = 16  # in which it reports how much of its cache is saved states


class Worker:
    def __init__(self, settings: WorkerSettings, kind: Role, make_role: Callable[["Worker"], WorkerRole]) -> None:
        prepare_handoff(settings)
        self.settings = settings
        self._kind = kind
        self._monitor = Monitor(settings, self._health)
        phrase_files = parse_phrases(settings.phrases) if kind is Role.DECODE else {}
        self.model = model = load_model(settings, kind)
        self._source = model.checkpoint.source
        self._adapter = model.checkpoint.adapter.location.source if model.checkpoint.adapter else ""
        self.phrases = PhraseLists(phrase_files, model.checkpoint, private_folder(settings.run_dir))
        self._engine = model.engine
        self._sequences = model.engine.batcher.sequences
        self.member = WorkerMember(settings, kind, model.engine.capacity.sequences, handler=self)
        self.handoff_config = make_handoff_config(settings, model.revision, model.runner.layout, model.runner.memory)
        self.metrics = WorkerMetrics(model.engine, model.name, kind, model.gpus, model.is_degraded)
        self.loop = StepLoop(
            model.engine,
            model.runner,
            self.member.links,
            settings.aging_s,
            settings.stream_interval_ms / 1000,
            on_step=self.metrics.on_step,
            on_removed=self._on_removed,
            draft_model=model.draft,
        )
        self._models: list[LoadedModel | DraftModel] = [model, model.draft] if model.draft else [model]
        self._watchdogs = [Watchdog(each.engine, settings.hang_s) for each in self._models]
        self._tombstones = Tombstones()
        self._kv_idle_s = settings.kv_idle_s if model.runner.memory.device == "host" else 0
        self._next_give_back = 0.0
        self._give_back_memory()  # tells the pools the time
        self._draining = False
        self._checked_leader: SchedulerStatus | None = None
        self._why_unusable = ""
        self.role = make_role(self)

    async def run(self) -> None:
        self.model.followers.expect_heartbeats()
        try:
            with self.role.running():
                async with self._monitor.serving(), asyncio.TaskGroup() as tasks:
                    tasks.create_task(self.member.serve())
                    tasks.create_task(self.loop.run(self.role))
                    tasks.create_task(self.phrases.keep_reloading())
        finally:
            self.model.followers.close()

    async def drain(self) -> None:
        self._draining = True
        await asyncio.sleep(3 * BEAT_S)  # until the scheduler has heard
        await until(self.is_idle)

    def is_idle(self) -> bool:
        return not self._sequences and not self.role.partitions_with_offers()

    def requests(self) -> Iterable[Request]:
        return (sequence.request for sequence in self._sequences.values())

    def is_done_with(self, partition: int) -> bool:
        has_requests = any(partition_of(request.gateway) == partition for request in self.requests())
        return not has_requests and partition not in self.role.partitions_with_offers()

    def on_message(self, message: Message, partition: int) -> None:
        if isinstance(message, Microbatch):
            for assignment in message.assignments:
                assignment.request.prompt = self.member.prompt_of(assignment, partition)
        elif isinstance(message, Cancel):
            self._tombstones.add(message.attempt, time.monotonic())
            self._cancel(message.attempt)
        self.role.on_message(message)

    def start(self, request: Request, offered_tokens: int = 0) -> Sequence | None:
        """Returns None if the request is cancelled already, is a repeat, or is invalid."""
        if request.attempt in self._tombstones or request.attempt in self._sequences:
            return None
        problem = problem_with(request, self._engine.capacity.context, len(self._engine.vocabulary.pieces))
        name = request.ranked.phrases.name if request.ranked and request.ranked.phrases else ""
        phrases = self.phrases.get(name) if name else None
        if name and not phrases and self._kind is Role.DECODE:
            problem = f"phrases {name[:64]!r} is not in the --phrases of a decode worker of {request.model}"
        if problem:
            self.loop.outbox.refuse(request, Fault.INVALID, problem)
            self.loop.outbox.progress_of(request).finished[request.attempt] = 0  # so that the scheduler frees its slot
            self.loop.wake.set()
            return None
        sequence = Sequence(request, self._engine.vocabulary, offered_tokens)
        sequence.phrases = phrases
        self.loop.add(sequence)
        return sequence

    def on_cluster(self, cluster: Cluster) -> None:
        self._check_usable(cluster)
        # Running work belongs to its gateway, and outlives the scheduler that placed it.
        for attempt, sequence in self._sequences.items():
            if cluster.has_lost(sequence.request.gateway, sequence.arrived):
                self._cancel(attempt)
        self.role.on_cluster(cluster)

    def on_tick(self) -> None:
        for watchdog in self._watchdogs:
            watchdog.on_tick()
        self._give_back_memory()
        self.loop.wake.set()  # so that the loop notices deadlines and time-outs even when no message comes

    def on_disconnect(self, partition: int) -> None:
        for request in self.requests():
            if partition_of(request.gateway) == partition:
                self._cancel(request.attempt)
        self.role.on_disconnect(partition)

    def status(self, partition: int) -> PrefillStatus | DecodeStatus:
        engine, model = self._engine, self.model
        waiting = sum(sequence.state is State.WAITING for sequence in self._sequences.values())
        common = WorkerStatus(
            draining=self._draining,
            metrics=self._monitor.address,
            model=model.name,
            revision=model.revision,
            source=self._source,
            adapter=self._adapter,
            tokenizer=model.tokenizer,
            canonical_tokenizer=model.canonical_tokenizer,
            backend=model.runner.name,
            usable_transports=tuple(self.handoff_config.transports),
            context=engine.capacity.context,
            max_running=engine.capacity.sequences,
            step_tokens=engine.capacity.step_tokens,
            stages=model.runner.stages,
            step_s=engine.step_timer.step_s,
            token_s=engine.step_timer.token_s / model.runner.stages,  # a pipeline's stages work at the same time
            running=len(self._sequences) - waiting,
            waiting=waiting,
            kv_blocks=engine.pool.size,
            kv_blocks_in_use=engine.pool.in_use,
            kv_blocks_cached=engine.pool.cached,
            kv_host_blocks=engine.pool.host_size,
            kv_host_blocks_cached=engine.pool.host_cached,
            working_state_blocks=engine.capacity.working_state_blocks,
            kv_blocks_in_states=self._kv_blocks_in_states(),
            kv_idle_s=0 if engine.pool.host_size else self._kv_idle_s,  # the host tier takes what is idle
            counters=dict(engine.counters),
        )
        return self.role.status(common)

    def _kv_blocks_in_states(self) -> int:
        pool, recurrence = self._engine.pool, self._engine.recurrence
        unit = max((pool.size + pool.host_size) // _STATE_STEPS, 1)
        return recurrence.saved.cached_blocks() // unit * unit if recurrence else 0

    def _give_back_memory(self) -> None:
        if self._kv_idle_s and (now := time.monotonic()) >= self._next_give_back:
            self._next_give_back = now + _GIVE_BACK_EVERY_S
            for each in self._models:
                each.engine.give_back(now, self._kv_idle_s, each.runner.memory.ready_blocks)

    def _cancel(self, attempt: str) -> None:
        if sequence := self._sequences.get(attempt):
            sequence.cancelled = True  # the loop removes it before its next plan
            self.loop.wake.set()
        self.role.on_cancel(attempt)

    def _on_removed(self, sequence: Sequence) -> None:
        request, seconds = sequence.request, time.monotonic() - sequence.arrived
        facts = {"tokens": len(sequence.tokens) - request.length, "cancelled": sequence.cancelled}
        report_stage(self._kind.value, request.traceparent, seconds, attempt=request.attempt, **facts)
        log.debug("done", extra=about(request.attempt, **facts))
        self.role.on_removed(sequence)

    def _check_usable(self, cluster: Cluster) -> None:
        """The leader's status lists the models and tokenizers of all gateways."""
        leader = cluster.members.get(cluster.leader or "")
        if not isinstance(leader, SchedulerStatus) or leader is self._checked_leader:
            return
        self._checked_leader = leader
        reason = why_no_gateway_can_use(self.status(cluster.partition), leader)
        if reason and reason != self._why_unusable:
            log.warning("this worker gets no work, as %s", reason)
        self._why_unusable = reason

    def _health(self) -> Health:
        """A worker that no gateway can use is not ready, so that a rolling update keeps the usable ones."""
        health = Health.of(self.member.links, self._draining)
        return health._replace(problem=health.problem or self._why_unusable)
