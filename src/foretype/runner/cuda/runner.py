"""Queues a step on the GPU without waiting for it.

A step is two graphs. The layers' graph is chosen by the step's rows. That of the head, the sampler and the check of
drafts is chosen by its wanted rows, so that a prompt pays for the logits of only a few.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from foretype.kernels.backend import Capacity
from foretype.kernels.cuda import operations, sampling
from foretype.kernels.cuda.attention_tiles import choose_tiles
from foretype.kernels.torch_model import TorchModel
from foretype.kv.device_memory import upload
from foretype.kv.memory import BlockMemory
from foretype.runner.base import Runner
from foretype.runner.cuda.graphs import SMALL_STEP, Recorder, buckets
from foretype.runner.cuda.slots import DeviceSlots
from foretype.runner.cuda.staging import Shape, StagedRows, StagedSamples, Staging
from foretype.runner.plan import MAX_RULES, SampleRule, SlotSetup, SlotSpan, StepPlan, StepResult
from foretype.runner.torch_team import TensorNeighbors

_KEPT_MASK_TOKENS = 4 << 20  # of healing masks that stay on the device for later requests


class _Report(NamedTuple):
    """A sample that comes with its log-probability."""

    sample: int
    alternatives: int
    with_filtered: bool
    by_prefix: bool


class _Results(NamedTuple):
    """The sampler's, or room for them on the host."""

    tokens: Tensor
    rankings: Tensor
    logprobs: Tensor


class _InFlight(NamedTuple):
    wait: Callable[[], None]
    results: _Results  # on the host. They hold their values once `wait` has returned.
    samples: int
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
        self.capacity = capacity = capacity.with_states(model.states)
        self.padded_sizes = buckets(capacity.step_tokens) if graphs else ()
        self.model = model
        self.cache = model.cache_in(memory)
        self._setups: dict[int, SlotSetup] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._spare_results: list[_Results] = []  # of collected steps, so there are no more than were ever in flight
        self._masks: LRUCache[int, tuple[np.ndarray, Tensor]] = LRUCache(_KEPT_MASK_TOKENS, _mask_size)
        self._layer_graphs: dict[Shape, Callable[[], None]] = {}
        self._head_graphs: dict[int, Callable[[], None]] = {}
        with model.computing():
            self._staging = Staging(capacity, choose_tiles(model), model.device)
            self._slots = DeviceSlots(capacity, model.device)
            self._sampler = sampling.Sampler(capacity.sampled_rows, MAX_RULES, model.config.vocab_size, model.device)
            self.logits = torch.zeros(kept_logits, model.config.vocab_size, dtype=model.dtype, device=model.device)
            # What the layers take from a pipeline's previous stage, and what they give to the next or to the head.
            residual_shape = capacity.step_tokens, model.config.hidden
            self._residual = torch.zeros(residual_shape, dtype=model.dtype, device=model.device)
            if graphs:
                self._record_graphs()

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
        self._spare_results.append(step.results)
        tokens, rankings, table = (each.numpy() for each in step.results)
        logprobs = {report.sample: sampling.read_logprob(table[report.sample], *report[1:]) for report in step.reports}
        return StepResult(tokens[: step.samples].tolist(), logprobs, rankings.__getitem__)

    def _record_graphs(self) -> None:
        """The largest first."""
        layers, heads = {}, {}
        for rows in reversed(self.padded_sizes):
            shape = self._staging.room_for(rows)
            # In a small step of decoding, launching the wide tile for no run would be a noticeable part of the time.
            for each in (shape, shape._replace(wide_runs=0)) if rows <= SMALL_STEP else (shape,):
                layers[each] = partial(self._launch_layers, self._staging.rows(each))
        if self.model.config.is_last_stage:
            for wanted in reversed(buckets(self.capacity.sampled_rows)):
                heads[wanted] = partial(self._launch_head, self._staging.samples(wanted))
        self._staging.fill([])
        recorder = Recorder(self.model.device)
        for run in (*layers.values(), *heads.values()):
            recorder.warm_up(run)
        self._layer_graphs = {shape: recorder.record(run) for shape, run in layers.items()}
        self._head_graphs = {wanted: recorder.record(run) for wanted, run in heads.items()}

    def _queue(self, plan: StepPlan) -> _InFlight:
        for setup in plan.setups:
            self._setups[setup.slot] = setup
            if setup.prefixes:
                self._sampler.set_prefixes(setup.prefixes)
        self._slots.update(plan)

        spans = plan.spans
        masks = self._send_rules([rule for span in spans if span.rules for row in span.rules for rule in row])
        shape = self._staging.fill(spans) if spans else Shape(0, 0, 0, 0)
        if spans:
            self._start(shape)
        samples, reports = self._reports(spans) if self.model.config.is_last_stage else (0, [])
        results = self._download(samples, shape.wanted, samples if reports else 0)
        return _InFlight(self._mark_queue(), results, samples, reports, masks)

    def _download(self, *lengths: int) -> _Results:
        """Queues copies of so much of each result. Pinned memory is slow to come by, so it is used again."""
        sources = _Results(self._sampler.tokens, self._sampler.rankings, self._sampler.logprobs)
        if self._spare_results:
            targets = self._spare_results.pop()
        else:
            targets = _Results(*(torch.empty_like(each, device="cpu", pin_memory=each.is_cuda) for each in sources))
        for source, target, length in zip(sources, targets, lengths, strict=True):
            if length:
                target[:length].copy_(source[:length], non_blocking=True)
        return targets

    def _start(self, shape: Shape) -> None:
        config = self.model.config
        if self.neighbors and not config.is_first_stage:
            self._residual[shape.rows :] = 0  # or padding would add up from step to step, and overflow
            self.neighbors.receive_into(self._residual[: shape.rows])
        self._layers_for(shape)()
        if config.is_last_stage and shape.wanted:
            self._head_for(shape.wanted)()
        if self.neighbors and not config.is_last_stage:
            self.neighbors.send_from(self._residual[: shape.rows])

    def _layers_for(self, shape: Shape) -> Callable[[], None]:
        if not self._layer_graphs:
            return partial(self._launch_layers, self._staging.rows(shape))
        smallest_first = reversed(self._layer_graphs.items())
        return next(
            graph for room, graph in smallest_first if room.rows >= shape.rows and room.wide_runs >= shape.wide_runs
        )

    def _head_for(self, wanted: int) -> Callable[[], None]:
        if not self._head_graphs:
            return partial(self._launch_head, self._staging.samples(wanted))
        return next(graph for room, graph in reversed(self._head_graphs.items()) if room >= wanted)

    def _launch_layers(self, staged: StagedRows) -> None:
        """Nothing here or in `_launch_head` may read a value back, or it could not be recorded."""
        step = self._slots.begin_step(staged)
        residual = operations.layers(self.model, self.cache, step, self._residual[: len(step.tokens)])
        self._residual[: len(residual)] = residual

    def _launch_head(self, staged: StagedSamples) -> None:
        logits = operations.head(self.model, self._residual[: len(staged.wanted)])
        positions = self._slots.positions_of(staged)
        rows = sampling.Rows(staged.slots, positions, staged.first_samples, staged.first_rules)
        self._sampler.sample(logits, rows, self._slots.table)
        self._slots.end_step(staged, positions, self._sampler.tokens)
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
