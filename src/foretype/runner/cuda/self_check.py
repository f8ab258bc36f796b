"""Tries the CUDA back end against the reference, with the real weights, before it serves anything.

A pipeline's stage is tried alone. Random rows stand in for what it would receive, and what it would send is compared.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import torch

from foretype.kernels import sampler
from foretype.kernels.backend import Capacity, Span
from foretype.kernels.reference import ReferenceBackend
from foretype.kernels.sampler import Logits, SampleRequest
from foretype.kernels.torch_model import TorchModel
from foretype.kv import blocks_for, common_length
from foretype.kv.device_memory import DeviceMemory
from foretype.kv.state_layout import StateStep
from foretype.protocol.errors import StartupError
from foretype.protocol.request import SamplingParams
from foretype.runner.base import Runner
from foretype.runner.cuda.graphs import SMALL_STEP
from foretype.runner.host import HostRunner
from foretype.runner.plan import BlockUpdate, SampleRule, SlotSetup, SlotSpan, StepPlan
from foretype.runner.torch_team import TensorNeighbors

if TYPE_CHECKING:  # importing it needs Triton, whose failure is one of those to fall back from
    from foretype.runner.cuda.runner import CudaRunner

log = logging.getLogger(__name__)

_ERROR_FACTOR = 4  # times the error that plain torch makes in the same precision
_ERROR_FLOOR = 1e-3
# Rounding can turn a near tie between experts either way. Other tokens do not repeat that, as they do a real fault.
_TRIALS_WITH_EXPERTS = 3
# Round penalties would make ties with other 16-bit logits, which the last bit of a division decides.
_TRIAL_SAMPLING = SamplingParams(0.8, top_p=0.9, top_k=40, seed=1, frequency_penalty=0.413, repetition_penalty=1.137)


class Mismatch(Exception):
    pass


class _TrialNeighbors(TensorNeighbors):
    """Each gives the same rows for its nth step, however many more that step has."""

    def __init__(self, model: TorchModel) -> None:
        super().__init__(model.config.is_first_stage, model.config.hidden, model.device)
        self._steps = 0
        self.sent: list[Logits] = []

    def receive_into(self, residual: torch.Tensor) -> None:
        # Small, so that they do not hide what the layers add; and exact in every dtype.
        values = np.random.default_rng(self._steps).integers(-64, 65, tuple(residual.shape)) / 256
        residual.copy_(torch.from_numpy(values))
        self._steps += 1

    def send_from(self, residual: torch.Tensor) -> None:
        self.sent.append(residual.float().cpu().numpy().copy())


def checked_runner(
    model: TorchModel,
    memory: DeviceMemory,
    capacity: Capacity,
    graphs: bool,
    on_any_rank: Callable[[bool], bool],
    neighbors: TensorNeighbors | None = None,
) -> Runner:
    """The first that passes, of: kernels with graphs, kernels alone, and the reference on the same device."""
    exact_model = replace(model, dtype=torch.float32, fp8_kv=False)
    reference = ReferenceBackend(model, memory)
    capacity = capacity.with_states(model.states)

    @cache
    def trial(seed: int) -> tuple[list[Span], Logits, float]:
        """Its steps, their exact logits, and the error that is allowed."""
        spans = _trial_spans(capacity, model.config.vocab_size, seed)
        exact_blocks = len(spans[0].blocks) + exact_model.states.working_blocks
        exact_memory = DeviceMemory(exact_blocks, exact_model.block_bytes, model.device)
        exact = _reference_logits(ReferenceBackend(exact_model, exact_memory), spans)
        allowed = _ERROR_FACTOR * _error(_reference_logits(reference, spans), exact) + _ERROR_FLOOR
        if on_any_rank(not np.isfinite(allowed)):
            raise StartupError(f"this model overflows in {model.dtype}; choose another --dtype")
        return spans, exact, allowed

    seeds = range(_TRIALS_WITH_EXPERTS if model.config.experts else 1)
    for with_graphs, seed in product((True, False) if graphs else (False,), seeds):
        runner = None  # there is no room for one that has failed, beside the next trial
        spans, exact, allowed = trial(seed)
        problem = ""
        try:
            from foretype.kernels.cuda.fused import copy_rows
            from foretype.runner.cuda.runner import CudaRunner

            runner = CudaRunner(model, memory, capacity, with_graphs)
            # NaN, so that a missing write to the cache shows.
            memory.tensor[: len(spans[0].blocks) + capacity.working_state_blocks] = 0xFF
            logits, sampling_problem = _try_out(runner, spans)
            if not (error := _error(logits, exact)) <= allowed:
                raise Mismatch(f"the logits are off by {error:.2%}, and rounding explains {allowed:.2%}")
            if sampling_problem:
                raise Mismatch(sampling_problem)
            memory.copy_rows = copy_rows
        except StartupError:
            raise
        except Exception as error:  # a compiler, a driver or a library may each fail in its own way
            problem = f"{type(error).__name__}: {error}"
        if not on_any_rank(bool(problem)):
            assert runner
            runner.neighbors = neighbors
            return runner
        if seed != seeds[-1]:
            continue
        what = "graphs" if with_graphs else "kernels"
        instead = "kernels without graphs" if with_graphs else "plain torch, which is slow"
        log.critical(
            "SELF-CHECK FAILED for the CUDA %s (%s); falling back to %s", what, problem or "another rank", instead
        )
    return HostRunner(reference, capacity, neighbors, model.config.is_last_stage)


def _trial_spans(capacity: Capacity, vocabulary: int, seed: int) -> list[Span]:
    """A chunk, then a decode token and a draft that end in a partial page, each for a step of another size."""
    room = min(capacity.context - 1, SMALL_STEP + 50)  # one position is left for the step that continues them
    tokens = np.random.default_rng(seed).integers(vocabulary, size=room).tolist()
    blocks = list(reversed(range(blocks_for(room + 1))))
    spans, start, settled = [], 0, 0
    for count in (max(room - 4, 1), 1, 3):
        if count := min(count, capacity.step_tokens, room - start):
            # A hybrid model's wanted rows stay in the journal, where the next step reads them.
            wanted = min(count, 3)
            state = StateStep(settled, start + count - wanted)
            spans.append(Span(tokens[start : start + count], start, blocks, wanted, state=state))
            start, settled = start + count, state.settles
    return spans


def _state_blocks(span: Span, count: int) -> list[int]:
    """They follow the trial's KV."""
    return list(reversed(range(len(span.blocks), len(span.blocks) + count)))


def _reference_logits(backend: ReferenceBackend, spans: list[Span]) -> Logits:
    trial = _TrialNeighbors(backend.model)
    spans = [span._replace(state_blocks=_state_blocks(span, backend.states.working_blocks)) for span in spans]
    return np.concatenate([backend.forward([span], (), trial.receive(len(span.tokens))) for span in spans])


def _error(logits: Logits, exact: Logits) -> float:
    """Relative to the spread of a row, as a shift of all its logits changes nothing."""
    return float((np.std(logits - exact, axis=1) / np.std(exact, axis=1)).max())


def _filled_up(plan: StepPlan, capacity: Capacity) -> StepPlan:
    """Beside a second sequence that makes the step a full one, as large steps have kernels of their own.

    Nothing reads that sequence's results, so all that it stores goes to the pool's spare block.
    """
    count = min(capacity.step_tokens - len(plan.spans[0].tokens), capacity.context)
    if not count or capacity.sequences < 2:
        return plan
    return StepPlan(
        [*plan.spans, SlotSpan(1, 0, [0] * count, 0)],
        [
            *plan.setups,
            SlotSetup(1, SamplingParams(), 0, None, state_blocks=[capacity.blocks] * capacity.working_state_blocks),
        ],
        [*plan.block_updates, BlockUpdate(1, 0, [capacity.blocks] * blocks_for(count))],
    )


def _try_out(runner: "CudaRunner", spans: list[Span]) -> tuple[Logits, str]:
    """Their logits, and what was wrong with the samples. It always runs all steps, as other ranks take part in them."""
    trial = runner.neighbors = _TrialNeighbors(runner.model)
    mask = np.arange(0, runner.model.config.vocab_size, 7)
    rules = [SampleRule(None, None), SampleRule(mask, None), SampleRule(None, None, greedy=True)]
    state_blocks = _state_blocks(spans[0], runner.capacity.working_state_blocks)
    setup = SlotSetup(0, _TRIAL_SAMPLING, 0, None, state_blocks=state_blocks)
    plan = StepPlan(setups=[setup], block_updates=[BlockUpdate(0, 0, list(spans[0].blocks))])

    def run(span: SlotSpan) -> tuple[Logits, list[int]]:
        step = msgspec.structs.replace(plan, spans=[span])
        runner.submit(_filled_up(step, runner.capacity) if span.start == 0 else step)
        samples = runner.collect().tokens
        return runner.logits[: span.wanted].float().cpu().numpy().copy(), samples

    def sample_on_host(logits: Logits, before: list[int], rule: SampleRule) -> int:
        sampling = msgspec.structs.replace(_TRIAL_SAMPLING, temperature=0) if rule.greedy else _TRIAL_SAMPLING
        return sampler.sample(logits, SampleRequest(sampling, before, 0, rule.allowed, None)).token

    if not runner.model.config.is_last_stage:
        for span in spans:
            run(SlotSpan(0, span.start, list(span.tokens), span.wanted))
        return np.concatenate([sent[: len(span.tokens)] for sent, span in zip(trial.sent, spans, strict=True)]), ""

    all_logits: list[Logits] = []
    tokens: list[int] = []
    problem = ""
    for span in spans:
        logits, samples = run(
            SlotSpan(0, span.start, list(span.tokens), span.wanted, [rules] * span.wanted, span.state)
        )
        all_logits.append(logits)
        tokens += span.tokens
        lengths = range(len(tokens) - span.wanted + 1, len(tokens) + 1)
        rows = zip(logits, lengths, strict=True)
        if samples != [sample_on_host(row, tokens[:length], rule) for row, length in rows for rule in rules]:
            problem = "the device samples other tokens than the host"

    if not runner.model.config.is_first_stage:  # in a pipeline, no span continues another
        return np.concatenate(all_logits), problem

    # A span that continues on the device must give what it gives when the host names its token and position.
    held = common_length(tokens[lengths[0] :], samples[:: len(rules)])
    unmoved = StateStep(spans[-1].state_step.settles, spans[-1].state_step.settles)
    continued, _ = run(SlotSpan(0, None, [], 1, state=unmoved))
    named, _ = run(SlotSpan(0, lengths[held], [samples[held * len(rules)]], 1, state=unmoved))
    if runner.model.rank == 0 and not _error(continued, named) <= _ERROR_FLOOR:  # the others go on from its tokens
        problem = "a step does not continue from the tokens of the one before"
    return np.concatenate(all_logits), problem
