"""The runner for back ends whose logits reach the host: the CPU kernels, and plain torch on any device.

It runs one step at a time. Planning takes the cores that a step would use, so there is nothing to overlap.
"""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from foretype.kernels import sampler
from foretype.kernels.backend import Backend, Capacity, Span
from foretype.kernels.sampler import Logits, SampleRequest, TokenIds
from foretype.runner.base import Runner
from foretype.runner.plan import Ranking, SampleRule, SlotSetup, SlotSpan, StepPlan, StepResult
from foretype.runner.team import Neighbors

_RANKED_TOKENS = 256
_RANKING_STRIDE = 64


@dataclass
class _Slot:
    setup: SlotSetup
    tokens: TokenIds  # by position
    blocks: list[int] = field(default_factory=list)


class HostRunner(Runner):
    def __init__(
        self, backend: Backend, capacity: Capacity, neighbors: Neighbors | None = None, samples: bool = True
    ) -> None:
        """A pipeline's stages have `neighbors`, and only the last one `samples`."""
        self.backend = backend
        self._neighbors, self._samples = neighbors, samples
        self._received: Logits | None = None
        self.name = backend.name
        self.layout = backend.layout
        self.memory = backend.memory
        self.capacity = capacity.with_states(backend.states)
        self._slots: dict[int, _Slot] = {}
        self._spans: list[SlotSpan] = []

    def submit(self, plan: StepPlan) -> None:
        if plan.block_copies:
            self.memory.copy_blocks(plan.block_copies)
        if plan.unbacked_blocks:
            self.memory.give_back(plan.unbacked_blocks)
        for setup in plan.setups:
            tokens = np.empty(self.capacity.context, np.int64)
            history = np.frombuffer(setup.history, np.int32)
            tokens[: len(history)] = history
            self._slots[setup.slot] = _Slot(setup, tokens)
        for update in plan.block_updates:
            self._slots[update.slot].blocks[update.first :] = update.blocks
        self._spans = plan.spans
        if self._neighbors and plan.spans:
            self._received = self._neighbors.receive(sum([len(span.tokens) for span in plan.spans]))

    def collect(self) -> StepResult | None:
        spans: list[Span] = []
        requests_by_row: list[list[SampleRequest]] = []
        for span in self._spans:
            assert span.start is not None
            slot = self._slots[span.slot]
            end = span.start + len(span.tokens)
            slot.tokens[span.start : end] = span.tokens
            spans.append(Span(span.tokens, span.start, slot.blocks, span.wanted, slot.setup.state_blocks, span.state))
            if self._samples:
                requests_by_row += _sample_requests(slot, span, end)

        # A row's first request reads as much of it as any other does.
        logits = self._forward(spans, [row[0] for row in requests_by_row]) if spans else np.empty((0, 0), "f")
        if logits is None:
            return None
        self.backend.wait()
        samples = [
            sampler.sample(row, request)
            for row, requests in zip(logits, requests_by_row, strict=True)
            for request in requests
        ]
        logprobs = {index: sample.logprob for index, sample in enumerate(samples) if sample.logprob}
        return StepResult([sample.token for sample in samples], logprobs, lambda row: _ranking(logits[row]))

    def interrupt(self) -> None:
        self.backend.interrupt()

    def _forward(self, spans: list[Span], requests: list[SampleRequest]) -> Logits | None:
        if not self._neighbors:
            return self.backend.forward(spans, requests)
        rows = self.backend.forward(spans, requests, self._received)
        assert rows is not None  # a stage is never interrupted
        if self._samples:
            return rows
        self._neighbors.send(rows)
        return rows[:0]


def _sample_requests(slot: _Slot, span: SlotSpan, end: int) -> list[list[SampleRequest]]:
    setup = slot.setup
    rules_by_row = span.rules_by_row(setup)

    def request(rule: SampleRule, length: int) -> SampleRequest:
        sampling = replace(setup.sampling, temperature=0) if rule.greedy else setup.sampling
        reporting = rule.alternatives, rule.ranks_allowed, setup.prefixes
        return SampleRequest(sampling, slot.tokens[:length], setup.prompt_length, rule.allowed, *reporting)

    lengths = range(end - span.wanted + 1, end + 1)
    return [[request(rule, length) for rule in rules] for rules, length in zip(rules_by_row, lengths, strict=True)]


def _ranking(logits: Logits) -> Ranking:
    # A floor taken from every 64th logit lets about twice enough through, for far less than selecting from them all.
    floor = np.sort(logits[::_RANKING_STRIDE])[-2 * _RANKED_TOKENS // _RANKING_STRIDE :][0]
    best = np.flatnonzero(logits >= floor)
    return best[np.argsort(-logits[best])[:_RANKED_TOKENS]].astype(np.int32)
