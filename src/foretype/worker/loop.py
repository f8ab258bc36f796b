"""The loop that both kinds of worker run: plan, submit, collect, commit, send. All state belongs to the event loop."""

import asyncio
import logging

from foretype.engine.batcher import Batch
from foretype.engine.engine import Engine
from foretype.engine.sequence import Sequence, State
from foretype.engine.step import Step
from foretype.protocol.errors import Fault
from foretype.runner.base import Runner
from foretype.telemetry.logs import about
from foretype.worker.executor import StepExecutor
from foretype.worker.outbox import Outbox, Sender

log = logging.getLogger(__name__)


class StepLoop:
    """The public methods after `keep_stepping` are what the kinds of worker extend."""

    def __init__(
        self, engine: Engine, runner: Runner, sender: Sender, aging_s: float, stream_interval_s: float = 0
    ) -> None:
        self.engine = engine
        self.batcher = engine.batcher
        self.runner = runner
        self.outbox = Outbox(sender, stream_interval_s)
        self.wake = asyncio.Event()
        self._now = sender.now
        self._aging_s = aging_s
        self._executor = StepExecutor(runner)
        self._may_interrupt = True

    def add(self, sequence: Sequence) -> None:
        self.batcher.add(sequence)
        in_flight = self.engine.in_flight
        if in_flight and sequence.priority < in_flight[0].priority and self._may_interrupt:
            self.runner.interrupt()
        self.wake.set()

    async def keep_stepping(self) -> None:
        while True:
            self.wake.clear()
            self._drop_unwanted()
            self.batcher.age(self._now(), self._aging_s)
            self.admit()
            step = self.plan(self.engine.next_batch())
            self.outbox.send_progress()
            if self.engine.in_flight:
                await self._advance(step)
            else:
                self.runner.rest()
                await self.wake.wait()

    def admit(self) -> None:
        self.batcher.admit()

    def plan(self, batch: Batch) -> Step | None:
        return self.engine.plan(batch)

    def after_step(self, step: Step, seconds: float) -> None:
        self.engine.step_timer.observe(step.tokens, seconds)

    def after_output(self, sequence: Sequence) -> None:
        """Its new tokens are on their way to the gateway."""
        if sequence.transcript.finish:
            self.finish(sequence)

    def finish(self, sequence: Sequence) -> None:
        self.outbox.progress_of(sequence.request).finished[sequence.request.attempt] = sequence.transcript.count
        self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.batcher.remove(sequence)

    async def _advance(self, step: Step | None) -> None:
        """Submits the new step, if any, and commits the oldest one if it has been collected."""
        if step and step.parts and step.parts[0].sequence.suspect:
            await self.outbox.announce_isolated(step.parts[0].sequence.request)
        try:
            collected = await self._executor.advance(step.plan if step else None)
        except MemoryError:
            self._shed_largest(self.engine.abandon_newest())
            return
        if collected is None:
            return
        self._may_interrupt = collected.result is not None  # never twice in a row, so that less urgent work still moves
        if collected.result is None:
            self.engine.abandon_newest()
            return
        if self.engine.in_flight[0].parts:
            self.after_step(self.engine.in_flight[0], collected.seconds)
        outputs = [pair for pair in self.engine.commit(collected.result) if not pair[0].cancelled]
        self.outbox.send_tokens(outputs)
        for sequence, _ in outputs:
            self.after_output(sequence)

    def _shed_largest(self, step: Step) -> None:
        """Nothing of the step was kept, so the others just go again."""
        if not step.parts:
            raise MemoryError("the device has no memory left even to copy a block")
        sequence = max(step.parts, key=lambda part: part.count + len(part.draft)).sequence.root
        log.error("out of memory in a step of %d tokens", step.tokens, extra=about(sequence.request.attempt))
        self.engine.counters["out_of_memory"] += 1
        self.outbox.refuse(sequence.request, Fault.OVERLOADED, "the worker ran out of memory", retry_after_s=1)
        self.finish(sequence)

    def _drop_unwanted(self) -> None:
        now = self._now()
        for sequence in list(self.batcher.sequences.values()):
            deadline = sequence.request.deadline
            if (sequence.cancelled or (deadline and deadline < now)) and sequence.state is not State.AWAITING_KV:
                self.engine.counters["cancelled"] += 1
                self.finish(sequence)
