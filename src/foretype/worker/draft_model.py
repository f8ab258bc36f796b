"""Runs a draft model's steps between those of the served model."""

from foretype.engine.batcher import Batch
from foretype.engine.drafter import Drafter
from foretype.runner.base import Runner
from foretype.worker.executor import StepExecutor


class DraftModel:
    def __init__(self, drafter: Drafter, runner: Runner) -> None:
        self.engine, self.runner = drafter.engine, runner
        self._drafter = drafter
        self._executor = StepExecutor(runner)

    async def draft_for(self, batch: Batch) -> bool:
        """False if the batch must wait: a draft needs the tokens of the step in flight, so nothing is planned ahead."""
        sequences = self._drafter.choose(batch)
        if any(sequence.parts_in_flight for sequence in sequences):
            return False
        self._drafter.begin(sequences)
        await self.run_steps()
        return True

    async def run_steps(self) -> None:
        """Those of the round, or else one that gives memory back."""
        while step := self._drafter.plan():
            try:
                collected = await self._executor.advance(step.plan) or await self._executor.advance(None)
            except MemoryError:
                self._drafter.abandon()
            else:
                assert collected and collected.result  # it is never interrupted
                self._drafter.commit(collected.result, collected.seconds)
