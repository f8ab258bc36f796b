"""Times one worker's steps, from `submit` to the end of `collect`, against what the card can read and multiply.

That includes the host's part, which a busy worker overlaps with the step before. The card's limit allows nothing for
sampling, so compare the cases that sample with the greedy one.
"""

import logging
import random
from collections.abc import Sequence
from itertools import cycle
from typing import Literal

import numpy as np

from foretype.engine.healing import find_masks
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.names import Role
from foretype.protocol.request import SamplingParams
from foretype.runner.base import Runner
from foretype.runner.plan import BlockUpdate, PrefixIndex, SampleRule, SlotSetup, SlotSpan, StepPlan, StepResult
from foretype.startup.settings import WorkerSettings
from foretype.text.vocabulary import Vocabulary
from foretype.worker.loading import load_model
from gpu_check import machine
from gpu_check.load import random_prompt
from gpu_check.model import generated_model
from gpu_check.report import Report
from gpu_check.sizes import Size, choose_size
from gpu_check.step_cases import Case, cases, least_work

_TARGET = 0.7  # for the prefill, and for the greedy decode of one sequence
_TYPED = (b" r", b"se", b" ", b" co")  # unfinished words, which editors take in turn


def plain(report: Report) -> None:
    _time_steps(report, "none", _TARGET)


def int8(report: Report) -> None:
    _time_steps(report, "int8", None)


def _time_steps(report: Report, quantize: Literal["none", "int8"], target: float | None) -> None:
    logging.basicConfig(level=logging.INFO)
    machine.check_machine(report)
    size = choose_size(report)
    # Before the pool takes the memory. A copy both reads and writes its bytes.
    bandwidth = 2 * size.copy_bytes / machine.copy_seconds(size.copy_bytes, size.runs)
    flops = machine.peak_flops(size.matrix_side, size.runs)
    text = f"{bandwidth / 1e9:.4g} GB/s in a plain copy, and {flops / 1e12:.3g} TFLOP/s in one large product"
    report.note("limits", text, bytes_per_s=bandwidth, flops=flops)

    model = str(generated_model(report.scratch, size))
    settings = WorkerSettings(
        model=model, backend="cuda", quantize=quantize, run_dir=report.scratch, **size.worker_settings
    )
    loaded = load_model(settings, Role.DECODE)
    runner = loaded.runner
    report.check("self-check", not loaded.is_degraded, f"the worker runs on {runner.name}")
    if loaded.is_degraded:
        return
    editors = Editors(runner, size, Vocabulary(Checkpoint(model)))
    capacity = runner.capacity
    text = f"{capacity.step_tokens} rows, {capacity.sampled_rows} of them sampled, and {editors.count} editors"
    report.note("largest step", text)

    def measure(name: str, plans: Sequence[StepPlan], spans: Sequence[SlotSpan], target: float | None) -> StepResult:
        """Gives the last step's result."""
        results: list[StepResult] = []
        seconds = machine.median_seconds(lambda: results.extend(_run(runner, plan) for plan in plans), size.runs)
        weight_bytes = 1 if quantize == "int8" else machine.DTYPE.itemsize
        work = least_work(size, spans, weight_bytes, runner.memory.block_bytes / BLOCK_TOKENS)
        least, bound = max((work.bytes_read / bandwidth, "reading"), (work.operations / flops, "multiplying"))
        text = f"{1e3 * seconds:.2f} ms, against {1e3 * least:.2f} ms of {bound}"
        report.measure(name, text, least / seconds, target, ms=1e3 * seconds, least_ms=1e3 * least)
        return results[-1]

    measure(f"prefill of {size.context}", editors.prefill(), [SlotSpan(0, 0, editors.context, 1)], target)
    editors.share_context()
    broken = []
    for case in cases(size):
        count = case.editors_that_fit(editors.count, capacity.step_tokens, capacity.sampled_rows)
        if not count:
            report.note(case.name, "not timed, as it exceeds this worker's step")
            continue
        plan = editors.step(case._replace(tails=case.tails[:count]))
        # These are not timed, as a sequence sends them only once.
        _run(runner, StepPlan(setups=plan.setups, block_updates=plan.block_updates))
        name = case.name if count == len(case.tails) else f"{case.name} (only {count} fit)"
        result = measure(name, [StepPlan(plan.spans)], plan.spans, target if case.name == "decode of 1" else None)
        if not _follows_rules(plan, result):
            broken.append(case.name)
    report.check("samples", not broken, f"steps that broke a mask or lacked a probability: {'; '.join(broken) or 0}")


class Editors:
    """Each has a slot, and blocks of its own for the context and the longest tail."""

    def __init__(self, runner: Runner, size: Size, vocabulary: Vocabulary) -> None:
        self._runner, self._size, self._chance = runner, size, random.Random(0)
        self._blocks = blocks_for(size.context + size.tails[-1] + size.draft_tokens)
        self._prefixes = PrefixIndex(vocabulary.pieces)
        self._healing_rules = [_healing_rules(vocabulary, typed) for typed in _TYPED]
        self.count = min(runner.capacity.sequences, runner.capacity.blocks // self._blocks)
        self.context = random_prompt(self._chance, size, size.context)

    def prefill(self) -> list[StepPlan]:
        """The steps that compute the first editor's context."""
        most, length = self._runner.capacity.step_tokens, len(self.context)
        plans = [
            StepPlan([SlotSpan(0, start, self.context[start : start + most], wanted=int(start + most >= length))])
            for start in range(0, length, most)
        ]
        plans[0].setups = [SlotSetup(0, SamplingParams(), length, None)]
        plans[0].block_updates = [BlockUpdate(0, 0, self._table(0))]
        return plans

    def share_context(self) -> None:
        """Copies the first editor's KV to the others. Zeros would flatter the card, which draws less power on them."""
        for slot in range(1, self.count):
            copies = list(zip(self._table(0), self._table(slot), strict=True))
            _run(self._runner, StepPlan(block_copies=copies))

    def step(self, case: Case) -> StepPlan:
        plan, start = StepPlan(), len(self.context)
        # The engine asks for min_confidence in this way.
        alternatives, prefixes = (0, self._prefixes) if case.has_min_confidence else (None, None)
        for (slot, tail), healing in zip(enumerate(case.tails), cycle(self._healing_rules)):
            tokens = random_prompt(self._chance, self._size, tail + case.draft_tokens)
            rules = [healing, *[[SampleRule(None, alternatives)]] * case.draft_tokens] if case.heals else None
            plan.setups.append(SlotSetup(slot, case.sampling, start + tail, alternatives, prefixes=prefixes))
            plan.block_updates.append(BlockUpdate(slot, 0, self._table(slot)))
            plan.spans.append(SlotSpan(slot, start, tokens, 1 + case.draft_tokens, rules))
        return plan

    def _table(self, slot: int) -> list[int]:
        return list(range(slot * self._blocks, (slot + 1) * self._blocks))


def _healing_rules(vocabulary: Vocabulary, typed: bytes) -> list[SampleRule]:
    """The most that healing asks of a greedy row: its agreeing, free, covering and usual tokens."""
    masks = find_masks(vocabulary, typed, in_indentation=False)
    agreeing, covering = masks.agreeing, masks.covering
    assert agreeing is not None  # every byte is a token
    rules = [SampleRule(agreeing, 0), SampleRule(None, None), SampleRule(np.array(agreeing[:1]), 0)]
    return rules if covering is None else [*rules, SampleRule(covering, 0)]


def _run(runner: Runner, plan: StepPlan) -> StepResult:
    runner.submit(plan)
    result = runner.collect()
    assert result
    return result


def _follows_rules(plan: StepPlan, result: StepResult) -> bool:
    """Whether the step did the work that it is timed for."""
    spans = zip(plan.spans, plan.setups, strict=True)
    rules = [rule for span, setup in spans for row in span.rules_by_row(setup) for rule in row]
    return len(rules) == len(result.tokens) and all(
        (rule.allowed is None or token in rule.allowed) and (rule.alternatives is None or number in result.logprobs)
        for number, (rule, token) in enumerate(zip(rules, result.tokens, strict=True))
    )
