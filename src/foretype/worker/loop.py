"""The loop that both kinds of worker run: plan, submit, collect, commit, send. All state belongs to the event loop."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from foretype.engine.batcher import Batch
from foretype.engine.engine import Engine
from foretype.engine.sequence import Sequence, State
from foretype.engine.step import Step
from foretype.protocol.errors import Fault
from foretype.runner.base import Runner
from foretype.telemetry.logs import about
from foretype.worker.draft_model import DraftModel
from foretype.worker.executor import StepExecutor
from foretype.worker.outbox import Outbox, Sender

log = logging.getLogger(__name__)


class StepRole(Protocol):
    """The decisions that the loop leaves to a worker's role, in the order of a step."""

    def admit(self) -> None:
        """Gives slots and blocks to sequences that wait."""

    def should_wait(self, batch: Batch) -> bool:
        """Whether to hold the batch back for now."""

    def plan(self, batch: Batch) -> Step | None:
        """Turns the batch into the next step, if there is to be one."""

    def after_output(self, sequence: Sequence) -> None:
        """The sequence's new tokens are in the outbox. The role decides whether it stays in the loop."""


class StepLoop:
    def __init__(
        self,
        engine: Engine,
        runner: Runner,
        sender: Sender,
        aging_s: float,
        stream_interval_s: float = 0,
        on_step: Callable[[Step, float], None] = lambda step, seconds: None,
        on_removed: Callable[[Sequence], None] = lambda sequence: None,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.engine = engine
        self.batcher = engine.batcher
        self.runner = runner
        self.outbox = Outbox(sender, stream_interval_s)
        self.wake = asyncio.Event()
        self._now = sender.now
        self._aging_s = aging_s
        self._on_step = on_step
        self._on_removed = on_removed
        self._executor = StepExecutor(runner)
        self._may_interrupt = True
        self._draft_model = draft_model

    def add(self, sequence: Sequence) -> None:
        self.batcher.add(sequence)
        in_flight = self.engine.in_flight
        if in_flight and self._gives_way(in_flight[0], sequence):
            self.runner.interrupt()
        self.wake.set()

    async def run(self, role: StepRole) -> None:
        while True:
            self.wake.clear()
            self._drop_unwanted()
            self.batcher.age(self._now(), self._aging_s)
            role.admit()
            batch = self.engine.next_batch()
            if batch and role.should_wait(batch):
                batch = {}
            if batch and self._draft_model and not await self._draft_model.draft_for(batch):
                batch = {}
            step = role.plan(batch)
            self.outbox.send_progress()
            if self.engine.in_flight:
                await self._advance(step, role)
            else:
                if self._draft_model:
                    await self._draft_model.run_steps()
                self.runner.rest()
                await self.wake.wait()

    def finish(self, sequence: Sequence) -> None:
        """Removes it, and tells its scheduler that the attempt is over."""
        self.outbox.progress_of(sequence.request).finished[sequence.request.attempt] = sequence.transcript.count
        self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.batcher.remove(sequence)
        self._on_removed(sequence)

    def _gives_way(self, step: Step, newcomer: Sequence) -> bool:
        if step.is_background:
            return not newcomer.background
        return newcomer.priority < step.priority and self._may_interrupt

    async def _advance(self, step: Step | None, role: StepRole) -> None:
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
        # Two steps in a row are never interrupted, so that less urgent work still moves.
        self._may_interrupt = collected.result is not None
        if collected.result is None:
            self.engine.abandon_newest()
            return
        if (oldest := self.engine.in_flight[0]).parts:
            if not oldest.is_background:  # which may have stood still for other workers on the same cores
                self.engine.step_timer.observe(oldest.tokens, collected.seconds)
            self._on_step(oldest, collected.seconds)
        outputs = [pair for pair in self.engine.commit(collected.result) if not pair[0].cancelled]
        self.outbox.send_tokens(outputs)
        for sequence, _ in outputs:
            role.after_output(sequence)

    def _shed_largest(self, step: Step) -> None:
        """Refuses the largest request of a step that ran out of memory. The others run again in the next step."""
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
