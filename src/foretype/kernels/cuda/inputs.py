"""A step's integers, in one buffer whose address never changes, as a recorded graph needs. For any device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.flatten import flatten, largest_sizes

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
SMALL_STEP = _BUCKETS[-1]


class StepView(NamedTuple):
    """FlatStep's lists, on the device."""

    tokens: Tensor
    positions: Tensor
    tables: Tensor
    wanted: Tensor
    runs: Tensor
    blocks: Tensor
    run_tokens: int


def buckets(step_tokens: int) -> list[int]:
    """The sizes that small steps are padded to."""
    largest = min(step_tokens, SMALL_STEP)
    return [bucket for bucket in _BUCKETS if bucket < largest] + [largest]


class StepInputs:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._places, size = {}, 0
        for name, length in largest_sizes(capacity).items():
            self._places[name] = slice(size, size + length)
            size += -(-length // 4) * 4  # Triton compiles a kernel again for a pointer that is aligned differently
        # The next step may overwrite the staging buffer, since every step ends by waiting for the device.
        self._staged = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def fill(self, spans: Sequence[Span], run_tokens: int, bucket: int = 0) -> StepView:
        """With `bucket`, every view has a size that depends on that alone.

        A padding row has table -1 and a padding run is empty. Kernels skip both, so padding touches no KV.
        """
        step = flatten(spans, run_tokens)
        fillers = {"tokens": 0, "positions": 0, "tables": -1, "wanted": 0, "runs": len(step.tokens)}
        staged, views = self._staged.numpy(), {}
        for name, values in step._asdict().items():
            if name in fillers:
                values += [fillers[name]] * (bucket + (name == "runs") - len(values))
            staged[self._places[name]][: len(values)] = values
            views[name] = self._buffer[self._places[name]][: None if name == "blocks" else len(values)]
        used = self._places["blocks"].start + len(step.blocks)
        self._buffer[:used].copy_(self._staged[:used], non_blocking=True)
        return StepView(**views, run_tokens=run_tokens)
