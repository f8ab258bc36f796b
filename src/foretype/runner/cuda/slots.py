"""What the device remembers of each slot. With it, a step can go on from the one before without the host."""

import numpy as np
import torch
from torch import Tensor

from foretype.kernels.backend import Capacity
from foretype.kernels.cuda import slot_options
from foretype.kernels.cuda.inputs import StepView
from foretype.kv import as_words, blocks_for
from foretype.kv.device_memory import upload
from foretype.protocol.errors import StartupError
from foretype.runner.cuda.staging import ON_DEVICE, StagedRows, StagedSamples
from foretype.runner.plan import StepPlan

_TOKEN_BITS = 32
_NEVER = 1 << 62


class DeviceSlots:
    """A slot's line in `table` has its sampling options, its tokens, its state's blocks and its KV's.

    Padding has a spare line.
    """

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        lines = capacity.sequences + 1
        self._blocks_at = slot_options.OPTION_WORDS + capacity.context + capacity.working_state_blocks
        self._width = self._blocks_at + blocks_for(capacity.context)
        if lines * self._width >= 2**31:
            raise StartupError("--max-running times the context is too large for the cuda back end; lower either")
        self._spare = capacity.sequences
        self.table = torch.zeros(lines, self._width, dtype=torch.int32, device=device)
        self._words = self.table.view(-1)
        # Where each slot's latest span left off: the next position in the high half, and its token in the low half.
        self.next = torch.zeros(lines, dtype=torch.int64, device=device)
        self._positions = torch.zeros(capacity.step_tokens, dtype=torch.int32, device=device)  # of the step's rows

    def update(self, plan: StepPlan) -> None:
        """Writes all of a plan's changes with one copy and one launch."""
        writes: list[tuple[int, bytes]] = []  # the place of the first word, and the words
        for setup in plan.setups:
            line = setup.slot * self._width
            reporting = setup.alternatives, setup.prefixes is not None
            writes.append((line, slot_options.pack_options(setup.sampling, setup.prompt_length, *reporting).tobytes()))
            writes.append((line + slot_options.OPTION_WORDS, setup.history))
            if state_blocks := list(setup.state_blocks):
                writes.append((line + self._blocks_at - len(state_blocks), as_words(state_blocks)))
        for update in plan.block_updates:
            writes.append((update.slot * self._width + self._blocks_at + update.first, as_words(update.blocks)))
        if not writes:
            return
        shifts, counts, written = [], [], 0  # a shift leads from a word's index among all that are written to its place
        for at, words in writes:
            shifts.append(at - written)
            counts.append(len(words) // 4)
            written += counts[-1]
        both = np.empty((2, written), np.int32)
        np.add(np.arange(written, dtype=np.int32), np.array(shifts, np.int32).repeat(counts), out=both[0])
        both[1] = np.frombuffer(b"".join([words for _, words in writes]), np.int32)
        places, values = upload(both, torch.int32, self.table.device)
        self._words.index_copy_(0, places.long(), values)

    def begin_step(self, staged: StagedRows) -> StepView:
        """Fills in what the host could not know, and records the step's tokens for the penalties."""
        left_off = self.next.index_select(0, staged.slots)
        positions = self._positions[: len(staged.tokens)]
        torch.add(staged.offsets, staged.continues * (left_off >> _TOKEN_BITS).int(), out=positions)
        tokens = torch.where(staged.tokens == ON_DEVICE, left_off.int(), staged.tokens)
        lines = staged.slots * self._width
        self._words.index_copy_(0, (lines + positions + slot_options.OPTION_WORDS).long(), tokens)
        tables = torch.where(staged.slots == self._spare, -1, lines + self._blocks_at)
        return StepView(tokens, positions, tables, staged.wanted, staged.runs, self._words, staged.states)

    def positions_of(self, staged: StagedSamples) -> Tensor:
        """In the step that began last."""
        return self._positions.index_select(0, staged.wanted)

    def end_step(self, staged: StagedSamples, positions: Tensor, samples: Tensor) -> None:
        """Each slot goes on after its first row whose sample was not drafted."""
        sampled = samples.index_select(0, staged.first_samples[:-1])
        candidates = torch.where(sampled == staged.drafted, _NEVER, ((positions.long() + 1) << _TOKEN_BITS) + sampled)
        self.next.scatter_reduce_(0, staged.slots.long(), candidates, "amin", include_self=False)
