"""Lays out what a plan's spans do to a hybrid model's states, in device buffers whose addresses never change."""

from collections.abc import Sequence

import numpy as np
import torch

from foretype.kernels.backend import Capacity
from foretype.kernels.cuda.inputs import StateView
from foretype.kv.device_memory import upload
from foretype.runner.plan import SlotSpan


class StateStaging:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._sequences = capacity.sequences
        width = -(-capacity.step_tokens // 4) * 4  # so that every line starts on 16 bytes
        self._host = np.zeros((5, width), np.int32)
        self._buffer = torch.zeros(self._host.shape, dtype=torch.int32, device=device)
        self._saved_blocks = torch.zeros(width * capacity.saved_state_blocks, dtype=torch.int32, device=device)

    def view(self, rows: int) -> StateView:
        firsts, counts, settled, settles = self._buffer[:4, : min(rows, self._sequences)]
        return StateView(firsts, counts, settled, settles, self._buffer[4, :rows], self._saved_blocks)

    def fill(self, spans: Sequence[SlotSpan]) -> None:
        """Queues the copies to the device."""
        by_span, saves = self._host[:4], self._host[4]
        by_span[:], saves[:] = 0, -1
        saved_blocks: list[int] = []
        row = 0
        for index, span in enumerate(spans):
            state, count = span.state_step, len(span.tokens) + (span.start is None)
            by_span[:, index] = row, count, state.settled, state.settles
            for position, blocks in state.saves.items():
                assert span.start is not None
                saves[row + position - 1 - span.start] = len(saved_blocks)
                saved_blocks += blocks
            row += count
        device = self._buffer.device
        self._buffer.copy_(upload(self._host, torch.int32, device))
        if saved_blocks:
            self._saved_blocks[: len(saved_blocks)] = upload(saved_blocks, torch.int32, device)
