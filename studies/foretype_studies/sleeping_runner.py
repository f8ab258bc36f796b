"""The CUDA runner's host code, over a device that computes nothing and only takes a GPU's time."""

import time
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from foretype.kernels.torch_model import TorchModel
from foretype.kv.device_memory import DeviceMemory
from foretype.model.config import ModelConfig
from foretype.protocol.step_timer import StepTimer
from foretype.runner.base import Capacity
from foretype.runner.cuda.runner import CudaRunner
from foretype.runner.cuda.staging import StagedRows, StagedSamples
from foretype.runner.plan import StepPlan

# Assumed, for a model of 1.5B parameters on an H100: the time to read its weights, and to multiply for each row.
STEP_S, TOKEN_S = 2.5e-3, 6e-6
_BLOCK_BYTES = 16


class _ModelWithoutWeights(TorchModel):
    def cache_in(self, memory: object) -> torch.Tensor:
        return torch.empty(0)


class SleepingRunner(CudaRunner):
    """Only the launches and the wait are replaced. The model "samples" the next token of a script, chosen by the seed.

    Working that out takes the host a few array operations for each step, which count as its time.
    """

    def __init__(self, config: ModelConfig, capacity: Capacity, scripts: NDArray[np.int32]) -> None:
        self._scripts = scripts
        self._script_of_slot = np.zeros(capacity.sequences + 1, np.int64)
        self._next_positions = np.zeros(capacity.sequences + 1, np.int64)
        self._positions = np.zeros(0, np.int64)  # of the latest step's rows
        self._timer = StepTimer(STEP_S, TOKEN_S)
        self._busy_until = 0.0
        self.busy_s = 0.0
        device = torch.device("cpu")
        model = _ModelWithoutWeights(config, {}, {}, device, torch.bfloat16)
        super().__init__(model, DeviceMemory(capacity.blocks, _BLOCK_BYTES, device), capacity, graphs=True)

    def submit(self, plan: StepPlan) -> None:
        for setup in plan.setups:
            self._script_of_slot[setup.slot] = setup.sampling.seed
        super().submit(plan)

    def _launch_layers(self, staged: StagedRows) -> None:
        offsets, continues, slots = staged.offsets.numpy(), staged.continues.numpy(), staged.slots.numpy()
        self._positions = offsets + continues * self._next_positions[slots]
        seconds = self._timer.seconds(len(slots))  # padding included
        self._busy_until = max(self._busy_until, time.perf_counter()) + seconds
        self.busy_s += seconds

    def _launch_head(self, staged: StagedSamples) -> None:
        wanted, slots, drafted, _, first_samples = (each.numpy() for each in staged)
        samples_per_row = np.diff(first_samples)
        count = np.count_nonzero(samples_per_row)  # the rest is padding
        slots, next_positions = slots[:count], self._positions[wanted[:count]] + 1
        sampled = self._scripts[self._script_of_slot[slots], next_positions]
        self._sampler.tokens.numpy()[: first_samples[-1]] = np.repeat(sampled, samples_per_row[:count])

        is_last = drafted[:count] != sampled
        self._next_positions[slots] = self._scripts.shape[1]
        np.minimum.at(self._next_positions, slots[is_last], next_positions[is_last])

    def _mark_queue(self) -> Callable[[], None]:
        done_at = self._busy_until
        return lambda: time.sleep(max(done_at - time.perf_counter(), 0))
