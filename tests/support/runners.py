"""Runners in the shapes that tests need."""

from collections import deque

from msgspec.structs import replace

from foretype.kv import common_length
from foretype.protocol.request import SamplingParams
from foretype.runner.host import HostRunner
from foretype.runner.plan import BlockUpdate, SlotSetup, SlotSpan, StepPlan


class OverlappingRunner(HostRunner):
    """Takes spans that continue the step before, as the CUDA runner does, at the speed of the CPU kernels.

    A step runs when it is submitted, so one that the engine later disowns has written its KV all the same.
    """

    max_in_flight = 2

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._results, self._left_off = deque(), {}
        self.continued_spans = 0

    def submit(self, plan):
        spans = []
        for span in plan.spans:
            if span.start is None:
                start, token = self._left_off[span.slot]
                span = replace(span, start=start, tokens=[token, *span.tokens])
                self.continued_spans += 1
            spans.append(span)
        super().submit(replace(plan, spans=spans))
        for span in spans:
            assert span.start + len(span.tokens) <= min(self.capacity.context, 32 * len(self._slots[span.slot].blocks))
        result, samples = super().collect(), 0
        for span in spans:
            firsts = []
            for rules in span.rules or [[None]] * span.wanted:
                firsts.append(result.tokens[samples])
                samples += len(rules)
            if firsts:
                first_row = len(span.tokens) - span.wanted
                held = common_length(span.tokens[first_row + 1 :], firsts)
                self._left_off[span.slot] = span.start + first_row + held + 1, firsts[held]
        rankings = [result.ranking(row) for row in range(sum(span.wanted for span in spans))]
        self._results.append(replace(result, ranking=rankings.__getitem__))

    def collect(self):
        return self._results.popleft()


class CudaLogits:
    """The CUDA runner as a back end, so that its logits can be compared with the reference's."""

    def __init__(self, runner):
        self.runner, self.cache, self.model, self.memory = runner, runner.cache, runner.model, runner.memory

    def forward(self, spans):
        plan = StepPlan()
        for slot, span in enumerate(spans):
            plan.setups.append(SlotSetup(slot, SamplingParams(), 0, None, state_blocks=span.state_blocks))
            plan.block_updates.append(BlockUpdate(slot, 0, list(span.blocks)))
            plan.spans.append(SlotSpan(slot, span.start, list(span.tokens), span.wanted, state=span.state))
        self.runner.submit(plan)
        self.runner.collect()
        return self.runner.logits[: sum(span.wanted for span in spans)].clone()

    def copy_block(self, source, target):
        self.runner.submit(StepPlan(block_copies=[(source, target)]))
        self.runner.collect()
