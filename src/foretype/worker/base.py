"""The loop that both kinds of worker run. All state belongs to the event loop; only the forward pass leaves it."""

import asyncio
import logging
import os
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

from foretype.broker.link import BEAT_S, Link
from foretype.broker.membership import Cluster
from foretype.engine.engine import Row, Step
from foretype.engine.sequence import Sequence, State
from foretype.handoff.config import cluster_secret, make_handoff_config
from foretype.protocol.errors import Fault
from foretype.protocol.messages import (
    Assignment,
    Cancel,
    Isolated,
    MemberStatus,
    Message,
    Microbatch,
    Output,
    Progress,
    Refused,
    Request,
    Role,
    Tokens,
)
from foretype.protocol.tombstones import Tombstones
from foretype.startup.network import address_towards
from foretype.startup.service import until
from foretype.startup.settings import WorkerSettings
from foretype.telemetry.logs import about
from foretype.telemetry.metrics import Monitor
from foretype.telemetry.tracing import report_stage
from foretype.worker.loading import load_model
from foretype.worker.metrics import WorkerMetrics

log = logging.getLogger(__name__)

_HANG_FACTOR = 30  # times a step's expected length


class Worker(ABC):
    role: ClassVar[Role]

    def __init__(self, settings: WorkerSettings) -> None:
        if settings.handoff_host == "auto":
            settings.handoff_host = address_towards(settings.redis_url)
        self.settings = settings
        cluster_secret(settings)  # a mistake here or in a port should not wait for the weights
        self._monitor = Monitor(settings, lambda: self.link.connected and not self._draining)
        self.model = model = load_model(settings, self.role)
        self.engine, self.batcher = model.engine, model.engine.batcher
        self.handoff_config = make_handoff_config(
            settings, model.revision, self.engine.backend.layout, self.engine.backend.memory
        )
        self.metrics = WorkerMetrics(self.engine, model.name, self.role, model.gpus, model.is_degraded)
        self.link = Link(settings, self.role, self)
        self.progress: defaultdict[str, Progress] = defaultdict(Progress)  # for each scheduler, after the step
        self.wake = asyncio.Event()
        self._tombstones = Tombstones()
        self._compute = ThreadPoolExecutor(1, thread_name_prefix="forward")
        self._step: Step | None = None
        self._beats_in_step = 0
        self._may_interrupt = True
        self._draining = False

    async def run(self) -> None:
        try:
            async with self._monitor.serving(), asyncio.TaskGroup() as tasks:
                tasks.create_task(self.link.run())
                tasks.create_task(self._keep_stepping())
        finally:
            self.model.followers.close()

    async def _keep_stepping(self) -> None:
        while True:
            self.wake.clear()
            self._drop_unwanted()
            self.batcher.age(self.link.now(), self.settings.aging_s)
            self.admit()
            step = self.engine.plan()
            self._report_progress()
            if step is None or not self.claim_cores(step):
                self.model.board.rest()
                await self.wake.wait()
            elif (drawn := await self._run(step)) is not None:
                self._publish(self.engine.commit(step, drawn))

    @abstractmethod
    def take(self, job: Assignment) -> None: ...

    @abstractmethod
    def after_output(self, sequence: Sequence) -> None:
        """Its new tokens are on their way to the gateway."""

    def admit(self) -> None:
        self.batcher.admit()

    def is_idle(self) -> bool:
        return not self.batcher.sequences

    def claim_cores(self, step: Step) -> bool:
        """False to leave them to another worker on this host for now."""
        self.model.board.claim(step.urgency)
        return True

    def start(self, request: Request, offered_tokens: int = 0) -> Sequence | None:
        if request.attempt in self._tombstones or request.attempt in self.batcher.sequences:
            return None
        if problem := self._problem_with(request):
            self.link.send(request.gateway, Refused(request.attempt, Fault.INVALID, problem))
            return None
        sequence = Sequence(request, self.engine.vocabulary, offered_tokens)
        self.batcher.add(sequence)
        # Never two steps in a row, so that less urgent work still moves.
        if self._step and request.priority < self._step.priority and self._may_interrupt:
            self.engine.backend.interrupt()
        self.wake.set()
        return sequence

    def cancel(self, attempt: str) -> None:
        if sequence := self.batcher.sequences.get(attempt):
            sequence.cancelled = True  # it may be in the running step, so it is removed after that
            self.wake.set()

    def cancel_everything(self) -> None:
        for attempt in self.batcher.sequences:
            self.cancel(attempt)

    def finish(self, sequence: Sequence) -> None:
        self.progress[sequence.request.epoch].finished[sequence.request.attempt] = sequence.transcript.count
        self.let_go(sequence)

    def let_go(self, sequence: Sequence) -> None:
        self.batcher.remove(sequence)
        request, seconds = sequence.request, time.monotonic() - sequence.arrived
        facts = {"tokens": len(sequence.tokens) - request.length, "cancelled": sequence.cancelled}
        report_stage(self.role.value, request.traceparent, seconds, attempt=request.attempt, **facts)
        log.debug("done", extra=about(request.attempt, **facts))

    async def drain(self) -> None:
        self._draining = True
        await asyncio.sleep(3 * BEAT_S)  # until the scheduler has heard
        await until(self.is_idle)

    def on_message(self, message: Message) -> None:
        if isinstance(message, Cancel):
            self._tombstones.add(message.attempt, self.link.now())
            self.cancel(message.attempt)
        elif isinstance(message, Microbatch):
            for job in message.jobs:
                self.take(job)

    def on_cluster(self, cluster: Cluster) -> None:
        # Running work belongs to its gateway, and outlives the scheduler that placed it.
        for attempt, sequence in self.batcher.sequences.items():
            if sequence.request.gateway not in cluster.alive and sequence.arrived < cluster.as_of:
                self.cancel(attempt)
        self.wake.set()  # deadlines, leases and patience run out even when nothing else happens

    def on_disconnect(self) -> None:
        self.cancel_everything()

    def status(self) -> MemberStatus:
        self._exit_if_hung()
        self.model.board.renew()
        engine, model = self.engine, self.model
        waiting = sum(sequence.state is State.WAITING for sequence in self.batcher.sequences.values())
        return MemberStatus(
            role=self.role,
            draining=self._draining,
            metrics=self._monitor.address,
            model=model.name,
            revision=model.revision,
            tokenizer=model.tokenizer,
            backend=engine.backend.name,
            context=engine.capacity.context,
            max_running=engine.capacity.sequences,
            step_tokens=engine.capacity.step_tokens,
            step_s=engine.step_timer.step_s,
            token_s=engine.step_timer.token_s,
            running=len(self.batcher.sequences) - waiting,
            waiting=waiting,
            kv_blocks=engine.pool.size,
            kv_blocks_in_use=engine.pool.in_use,
            kv_blocks_cached=engine.pool.cached,
            counters=dict(engine.counters),
        )

    async def _run(self, step: Step) -> list[Row] | None:
        if step.sequences[0].suspect:
            request = step.sequences[0].request
            self.link.send(request.gateway, Isolated(request.attempt))
            await self.link.flush()
        self._step, self._beats_in_step, began = step, 0, time.perf_counter()
        try:
            drawn = await asyncio.get_running_loop().run_in_executor(self._compute, self.engine.run, step)
        except MemoryError:
            drawn = None
            self._shed_largest(step)
        self._step, self._may_interrupt = None, drawn is not None
        if drawn is not None:
            seconds = time.perf_counter() - began
            self.engine.step_timer.observe(step.tokens, seconds)
            self.metrics.on_step(step, seconds)
        return drawn

    def _shed_largest(self, step: Step) -> None:
        """Nothing of the step was kept, so the others just go again."""
        sequence, _ = max(zip(step.sequences, step.spans, strict=True), key=lambda pair: len(pair[1].tokens))
        request = sequence.request
        log.error("out of memory in a step of %d tokens", step.tokens, extra=about(request.attempt))
        self.engine.counters["out_of_memory"] += 1
        self.link.send(request.gateway, Refused(request.attempt, Fault.OVERLOADED, "the worker ran out of memory", 1))
        self.finish(sequence)

    def _publish(self, outputs: list[tuple[Sequence, Output]]) -> None:
        outputs = [(sequence, output) for sequence, output in outputs if not sequence.cancelled]
        by_gateway = defaultdict(list)
        for sequence, output in outputs:
            by_gateway[sequence.request.gateway].append(output)
        for gateway, its_outputs in by_gateway.items():
            self.link.send(gateway, Tokens(self.link.id, its_outputs))
        for sequence, _ in outputs:
            self.after_output(sequence)

    def _report_progress(self) -> None:
        for scheduler, progress in self.progress.items():
            self.link.send(scheduler, progress)
        self.progress.clear()

    def _drop_unwanted(self) -> None:
        now = self.link.now()
        for sequence in list(self.batcher.sequences.values()):
            deadline = sequence.request.deadline
            if (sequence.cancelled or (deadline and deadline < now)) and sequence.state is not State.AWAITING_KV:
                self.engine.counters["cancelled"] += 1
                self.finish(sequence)

    def _problem_with(self, request: Request) -> str | None:
        """The gateway has checked all this, but kernels trust what they are given."""
        context, vocabulary = self.engine.capacity.context, len(self.engine.vocabulary.pieces)
        if not request.prompt or not request.length <= request.context <= context:
            return (
                f"a prompt of {len(request.prompt)} tokens and its answer do not fit this worker's context of {context}"
            )
        biased = [token for token, _ in request.sampling.logit_bias]
        tokens = request.prompt + request.stem + request.generated + request.draft + biased
        if min(tokens) < 0 or max(tokens) >= vocabulary:
            return f"a token id is outside the vocabulary of {vocabulary}"
        return None

    def _exit_if_hung(self) -> None:
        """Counts heartbeats, not seconds: a process that was merely paused has not hung."""
        if self._step:
            self._beats_in_step += 1
            patience_s = max(self.settings.hang_s, _HANG_FACTOR * self.engine.step_timer.seconds(self._step.tokens))
            if self._beats_in_step * BEAT_S > patience_s:
                log.critical("a step has run for over %.0f s; exiting, so that its requests move on", patience_s)
                os._exit(os.EX_SOFTWARE)
