"""Queues a step on the GPU without waiting for it. Inputs, model, sampling and the check of drafts are one graph."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from foretype.kernels.backend import Capacity
from foretype.kernels.cuda import attention, operations, sampling
from foretype.kernels.torch_model import TorchModel
from foretype.kv.device_memory import upload
from foretype.kv.memory import BlockMemory
from foretype.runner.base import Runner
from foretype.runner.cuda.graphs import SMALL_STEP, Recorder, buckets, is_mostly_prompt
from foretype.runner.cuda.slots import DeviceSlots
from foretype.runner.cuda.staging import StagedStep, Staging
from foretype.runner.plan import MAX_RULES, SampleRule, SlotSetup, SlotSpan, StepPlan, StepResult
from foretype.runner.torch_team import TensorNeighbors

_KEPT_MASK_TOKENS = 4 << 20  # of healing masks that stay on the device for later requests


class _Report(NamedTuple):
    """A sample that comes with its log-probability."""

    sample: int
    alternatives: int
    with_filtered: bool
    by_prefix: bool


class _InFlight(NamedTuple):
    """The tensors are on the host, and hold their values once `wait` has returned."""

    wait: Callable[[], None]
    tokens: Tensor
    rankings: Tensor
    logprobs: Tensor
    reports: list[_Report]
    masks: list[Tensor]  # the kernels know these only by address, so they are held until then


class CudaRunner(Runner):
    max_in_flight = 2

    def __init__(
        self, model: TorchModel, memory: BlockMemory, capacity: Capacity, graphs: bool, kept_logits: int = 4
    ) -> None:
        """`logits` shows that many rows of the latest step, for checks. A pipeline's stage also needs `neighbors`."""
        self.neighbors: TensorNeighbors | None = None
        self.name = "cuda" if graphs else "cuda-without-graphs"
        self.layout = model.layout
        self.memory = memory
        self.capacity = capacity
        self.padded_sizes = buckets(capacity.step_tokens, capacity.sequences) if graphs else ()
        self.model = model
        self.cache = model.cache_in(memory)
        self._setups: dict[int, SlotSetup] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._masks: LRUCache[int, tuple[np.ndarray, Tensor]] = LRUCache(_KEPT_MASK_TOKENS, _mask_size)
        self._graphs: dict[int, Callable[[], None]] = {}
        with model.computing():
            self._staging = Staging(capacity, model.device)
            self._slots = DeviceSlots(capacity, model.device)
            self._sampler = sampling.Sampler(capacity.step_tokens, MAX_RULES, model.config.vocab_size, model.device)
            self.logits = torch.zeros(kept_logits, model.config.vocab_size, dtype=model.dtype, device=model.device)
            # What a stage receives, and then what it sends. Both happen outside its graphs.
            rows = 0 if model.config.is_first_stage and model.config.is_last_stage else capacity.step_tokens
            self._residual = torch.zeros(rows, model.config.hidden, dtype=model.dtype, device=model.device)
            recorder = Recorder(model.device)
            for bucket in reversed(self.padded_sizes):
                run_tokens = self._run_tokens(bucket)
                self._staging.fill([], run_tokens, bucket)
                staged = self._staging.view(bucket, bucket, bucket)
                self._graphs[bucket] = recorder.record(partial(self._launch, staged, run_tokens))

    def submit(self, plan: StepPlan) -> None:
        # The pool counts on these copies, so their failure must end the worker, and not pass for a dropped step.
        self.memory.copy_blocks(plan.block_copies)
        try:
            with self.model.computing():
                self._in_flight.append(self._queue(plan))
        except MemoryError:
            self._mark_queue()()  # nobody will collect this step, and its blocks are about to be given to others
            raise

    def collect(self) -> StepResult:
        step = self._in_flight.popleft()
        step.wait()
        rankings, table = step.rankings.numpy(), step.logprobs.numpy()
        logprobs = {report.sample: sampling.read_logprob(table[report.sample], *report[1:]) for report in step.reports}
        return StepResult(step.tokens.tolist(), logprobs, lambda row: rankings[row].copy())

    def graph_for(self, rows: int, wanted: int) -> int | None:
        """The size of the graph that replays such a step. None if it is launched piece by piece."""
        if is_mostly_prompt(rows, wanted):
            return None
        return next((size for size in self.padded_sizes if size >= rows), None)

    def _queue(self, plan: StepPlan) -> _InFlight:
        for setup in plan.setups:
            self._setups[setup.slot] = setup
            if setup.prefixes:
                self._sampler.set_prefixes(setup.prefixes)
        self._slots.update(plan)

        spans, sampler = plan.spans, self._sampler
        wanted = sum([span.wanted for span in spans])
        masks = self._send_rules([rule for span in spans if span.rules for row in span.rules for rule in row])
        if spans:
            self._start(spans, wanted)
        samples, reports = self._reports(spans) if self.model.config.is_last_stage else (0, [])
        tokens = _download(sampler.tokens[:samples])
        rankings = _download(sampler.rankings[:wanted])
        logprobs = _download(sampler.logprobs[: samples if reports else 0])
        return _InFlight(self._mark_queue(), tokens, rankings, logprobs, reports, masks)

    def _start(self, spans: list[SlotSpan], wanted: int) -> None:
        rows = sum([len(span.tokens) + (span.start is None) for span in spans])
        bucket, config = self.graph_for(rows, wanted), self.model.config
        if self.neighbors and not config.is_first_stage:
            self._residual[rows : bucket or rows] = 0  # or padding would add up from step to step, and overflow
            self.neighbors.receive_into(self._residual[:rows])
        if bucket:
            self._staging.fill(spans, self._run_tokens(bucket), bucket)
            self._graphs[bucket]()
        else:
            run_tokens = self._run_tokens(rows)
            runs = self._staging.fill(spans, run_tokens)
            self._launch(self._staging.view(rows, wanted, runs), run_tokens)
        if self.neighbors and not config.is_last_stage:
            self.neighbors.send_from(self._residual[:rows])

    def _run_tokens(self, rows: int) -> int:
        return attention.run_tokens(self.model.config, is_large=rows > SMALL_STEP)

    def _launch(self, staged: StagedStep, run_tokens: int) -> None:
        """All of a step's work on the device. Nothing here may read a value back, or it could not be recorded."""
        step = self._slots.begin_step(staged, run_tokens)
        residual = self._residual[: len(step.tokens)]
        if not self.model.config.is_last_stage:
            residual.copy_(operations.forward(self.model, self.cache, step, residual))
            return
        logits = operations.forward(self.model, self.cache, step, residual)
        if not len(logits):
            return
        positions = step.positions.index_select(0, staged.wanted)
        rows = sampling.Rows(staged.wanted_slots, positions, staged.first_samples, staged.first_rules)
        self._sampler.sample(logits, rows, self._slots.table)
        self._slots.end_step(staged, step, self._sampler.tokens)
        self.model.take_from_first_rank(self._slots.next)
        kept = min(len(logits), len(self.logits))
        self.logits[:kept] = logits[:kept]

    def _send_rules(self, rules: list[SampleRule]) -> list[Tensor]:
        masks = [None if rule.allowed is None else self._mask_on_device(rule.allowed) for rule in rules]
        if rules:
            pairs = zip(rules, masks, strict=True)
            self._sampler.set_rules(
                [(mask, rule.alternatives, rule.greedy, rule.ranks_allowed) for rule, mask in pairs]
            )
        return [mask for mask in masks if mask is not None]

    def _mask_on_device(self, allowed: np.ndarray) -> Tensor:
        """The engine reuses the array of a common mask. An entry holds its array, so that no other can get its id."""
        if id(allowed) not in self._masks:
            self._masks[id(allowed)] = allowed, upload(allowed, torch.int32, self.model.device)
        return self._masks[id(allowed)][1]

    def _reports(self, spans: list[SlotSpan]) -> tuple[int, list[_Report]]:
        """The number of samples, and those of them that report a log-probability."""
        samples, reports = 0, []
        for span in spans:
            setup = self._setups[span.slot]
            if span.rules is None and setup.alternatives is None:
                samples += span.wanted
                continue
            rules_by_row = span.rules_by_row(setup)
            for rule in (rule for rules in rules_by_row for rule in rules):
                if rule.alternatives is not None:
                    by_prefix = setup.prefixes is not None
                    reports.append(_Report(samples, rule.alternatives, setup.sampling.reports_filtered, by_prefix))
                samples += 1
        return samples, reports

    def _mark_queue(self) -> Callable[[], None]:
        """Gives a function that waits for what has been queued so far, and for nothing that is queued later."""
        if self.model.device.type != "cuda":
            return lambda: None
        wait: Callable[[], None] = torch.cuda.current_stream(self.model.device).record_event().synchronize
        return wait


def _mask_size(entry: tuple[np.ndarray, Tensor]) -> int:
    return max(len(entry[0]), 1024)  # so that the number of entries is bounded too


def _download(tensor: Tensor) -> Tensor:
    """Queues a copy into pinned memory."""
    return tensor.to("cpu", non_blocking=True, copy=True)
