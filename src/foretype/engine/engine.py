"""The engine's face to a worker: choose a batch, plan its step, and commit the result. It calls no device."""

import sys
from collections import Counter, deque
from collections.abc import Collection

from foretype.engine.batcher import Batch, Batcher, Features
from foretype.engine.committer import Committer
from foretype.engine.draft_budget import DraftBudget
from foretype.engine.planner import Planner
from foretype.engine.proposer import DraftProposer
from foretype.engine.recurrence import Recurrence
from foretype.engine.sequence import Sequence
from foretype.engine.step import Step, urgency_of
from foretype.kv.pool import BlockPool
from foretype.protocol.messages import Output
from foretype.protocol.request import Priority
from foretype.protocol.step_timer import StepTimer
from foretype.runner.base import Capacity
from foretype.runner.plan import StepPlan, StepResult
from foretype.text.vocabulary import Vocabulary


class Engine:
    """While steps are in flight, sequences may be added or removed, and the next step planned."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        capacity: Capacity,
        features: Features,
        step_timer: StepTimer,
        padded_sizes: Collection[int] = (),
        stages: int = 1,
    ) -> None:
        self.vocabulary = vocabulary
        self.capacity = capacity
        self.step_timer = step_timer
        self.counters: Counter[str] = Counter()
        self._block_copies: list[tuple[int, int]] = []  # for the next plan
        self._has_memory_to_give_back = False  # likewise
        self.pool = BlockPool(capacity.blocks, self._queue_copy, capacity.host_blocks)
        is_hybrid = capacity.working_state_blocks > 0
        self.recurrence = Recurrence(self.pool, capacity, vocabulary, self._queue_copy) if is_hybrid else None
        self.batcher = Batcher(self.pool, capacity, features, self.counters, stages, self.recurrence)
        self.proposer = proposer = DraftProposer(vocabulary) if features.speculate else None
        self.budget = budget = DraftBudget(step_timer, capacity, sorted(padded_sizes))
        self._planner = Planner(self.pool, vocabulary, proposer, budget, self.recurrence)
        self._committer = Committer(self.batcher, vocabulary, proposer, budget, self.counters)
        self.in_flight: deque[Step] = deque()  # the oldest first
        self._steps_planned = 0

    def next_batch(self) -> Batch:
        return self.batcher.next_batch(self.step_timer, len(self.in_flight))

    def plan(self, batch: Batch) -> Step | None:
        """The step must be submitted, and later committed or abandoned. None if there is nothing to do."""
        if not (batch or self._block_copies or self._has_memory_to_give_back):
            return None
        priority = min([sequence.priority for sequence in batch], default=Priority.BATCH)
        plan = StepPlan(urgency=urgency_of(priority))
        parts = self._planner.fill(plan, batch)
        # Only now, as making room for a draft can evict a block, which must be saved before this step writes to it.
        plan.block_copies, self._block_copies = self._block_copies, []
        if self._has_memory_to_give_back:
            plan.unbacked_blocks, self._has_memory_to_give_back = self.pool.unbacked(), False
        self._steps_planned += 1
        tokens = sum([part.count + len(part.draft) for part in parts])
        self.in_flight.append(Step(self._steps_planned, plan, parts, tokens, priority))
        self.counters["most_steps_in_flight"] = max(self.counters["most_steps_in_flight"], len(self.in_flight))
        return self.in_flight[-1]

    def commit(self, result: StepResult) -> list[tuple[Sequence, Output]]:
        """The result of the oldest step in flight."""
        step = self.in_flight.popleft()
        if step.parts:
            self.counters["steps"] += 1
            self.counters["largest_batch"] = max(self.counters["largest_batch"], len(step.parts))
        return self._committer.commit(step.parts, result)

    def abandon_newest(self) -> Step:
        """It was interrupted or has failed. Its sequences are as if it had never been planned."""
        step = self.in_flight.pop()
        for part in step.parts:
            if not part.is_void:
                part.sequence.parts_in_flight.remove(part)
                if part.sequence.recurrent:  # some layers may have taken the step, so the batcher starts it afresh
                    part.sequence.recurrent.settled = sys.maxsize
        return step

    def give_back(self, now: float, idle_s: float, kept_blocks: int) -> None:
        """As in the pool. The next step returns the memory, so that every rank does, and in order with its copies."""
        self._has_memory_to_give_back |= self.pool.give_back(now, idle_s, kept_blocks)

    def last_step_to_touch(self, blocks: Collection[int]) -> int:
        """For blocks that have just been allocated, and that something other than a step is to write.

        Their last holder may have left them to a step in flight, or to a copy that is yet to be made. They are safe
        once `is_over` the step with this number.
        """
        if any(block in blocks for copy in self._block_copies for block in copy):
            return self._steps_planned + 1
        return self._steps_planned

    def is_over(self, step_number: int) -> bool:
        oldest = self.in_flight[0].number if self.in_flight else self._steps_planned + 1
        return step_number < oldest

    def _queue_copy(self, source: int, target: int) -> None:
        self._block_copies.append((source, target))
        if target >= self.pool.size:
            self.counters["blocks_saved"] += 1
        elif source >= self.pool.size:
            self.counters["blocks_restored"] += 1
