"""Lays a plan's spans out as integers, in one device buffer whose address never changes, as a recorded graph needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foretype.kernels.backend import Capacity
from foretype.kernels.cuda.attention_tiles import Tiles
from foretype.kernels.cuda.inputs import Runs, StateView
from foretype.kv import as_words
from foretype.kv.device_memory import upload
from foretype.runner.cuda.state_staging import StateStaging
from foretype.runner.plan import SlotSpan

ON_DEVICE = -1  # in place of a token that the step before has yet to sample
_NOT_DRAFTED = -1


class Shape(NamedTuple):
    """How many of each a step has, or a graph has room for."""

    rows: int
    narrow_runs: int
    wide_runs: int
    wanted: int


class StagedRows(NamedTuple):
    """Views of the buffer, for the layers. Padding belongs to the spare slot."""

    tokens: Tensor
    offsets: Tensor  # a row's position; in a span that continues the step before, counted from that span's start
    continues: Tensor  # 1 in such a span
    slots: Tensor
    wanted: Tensor  # the numbers of the rows that are sampled
    runs: tuple[Runs, ...]
    states: StateView | None


class StagedSamples(NamedTuple):
    """Views of the buffer, for the head and the sampler, with an entry for each wanted row. Padding has no samples."""

    wanted: Tensor
    slots: Tensor
    drafted: Tensor  # the token that its span has next, or _NOT_DRAFTED
    first_rules: Tensor  # where its rules begin, or -1 for one ordinary sample
    first_samples: Tensor  # the number of its first sample; one more entry gives the end


_ROW_LINES, _RUN_LINES, _SAMPLE_LINES = slice(0, 4), slice(4, 8), slice(8, 13)


class Staging:
    def __init__(self, capacity: Capacity, tiles: Tiles, device: torch.device) -> None:
        self._capacity = capacity
        self._tiles = tiles
        # Triton compiles a kernel again for a pointer that is aligned differently, so every line starts on 16 bytes.
        width = -(-(capacity.step_tokens + 1) // 4) * 4
        self._host = np.zeros((_SAMPLE_LINES.stop, width), np.int32)
        self._buffer = torch.zeros(self._host.shape, dtype=torch.int32, device=device)
        self._states = StateStaging(capacity, device) if capacity.working_state_blocks else None

    def room_for(self, rows: int) -> Shape:
        """What a step of up to so many rows can have."""
        narrow, wide = self._tiles
        sequences = self._capacity.sequences
        long_spans = min(rows // (narrow.tokens + 1), sequences)
        wide_runs = long_spans and long_spans + (rows - long_spans) // wide.tokens
        return Shape(rows, min(rows, sequences), wide_runs, min(rows, self._capacity.sampled_rows))

    def rows(self, shape: Shape) -> StagedRows:
        tokens, offsets, continues, slots = self._buffer[_ROW_LINES, : shape.rows]
        narrow_firsts, narrow_counts, wide_firsts, wide_counts = self._buffer[_RUN_LINES]
        both = (
            Runs(self._tiles.narrow, narrow_firsts[: shape.narrow_runs], narrow_counts[: shape.narrow_runs]),
            Runs(self._tiles.wide, wide_firsts[: shape.wide_runs], wide_counts[: shape.wide_runs]),
        )
        runs = tuple(each for each in both if len(each.firsts))
        states = self._states.view(shape.rows) if self._states else None
        return StagedRows(tokens, offsets, continues, slots, self.samples(shape.wanted).wanted, runs, states)

    def samples(self, count: int) -> StagedSamples:
        wanted, slots, drafted, first_rules, first_samples = self._buffer[_SAMPLE_LINES]
        return StagedSamples(
            wanted[:count], slots[:count], drafted[:count], first_rules[:count], first_samples[: count + 1]
        )

    def fill(self, spans: Sequence[SlotSpan]) -> Shape:
        """Queues the copy to the device. The rest of each line is padding, so that any larger graph can read it."""
        fields: list[int] = []
        known_tokens: list[int] = []
        for span in spans:
            fields += span.slot, span.start is None, span.start or 0, len(span.tokens), span.wanted
            known_tokens += span.tokens
        span_slots, continues, starts, known, wanted_in_span = _as_array(fields).reshape(-1, 5).T
        counts = known + continues

        span_of_row = np.arange(len(spans)).repeat(counts)
        rows = len(span_of_row)
        first_rows = counts.cumsum() - counts
        index_in_span = np.arange(rows) - first_rows[span_of_row]
        left_in_span = counts[span_of_row] - index_in_span
        slots = span_slots[span_of_row]
        tokens = np.full(rows, ON_DEVICE, np.int32)
        row_continues = continues[span_of_row]
        tokens[index_in_span >= row_continues] = _as_array(known_tokens)

        narrow, wide = self._tiles
        is_short = counts <= narrow.tokens
        narrow_firsts = first_rows[is_short]
        wide_firsts = np.flatnonzero(~is_short[span_of_row] & (index_in_span % wide.tokens == 0))

        wanted = np.flatnonzero(left_in_span <= wanted_in_span[span_of_row])
        if len(wanted) > self._capacity.sampled_rows:
            raise ValueError(f"a step samples {len(wanted)} rows, and there is room for {self._capacity.sampled_rows}")
        drafted = np.where(left_in_span[wanted] > 1, tokens.take(wanted + 1, mode="clip"), _NOT_DRAFTED)
        first_rules, first_samples = _number_samples(spans, len(wanted))

        spare_slot = self._capacity.sequences
        values_and_padding: tuple[tuple[np.ndarray, int], ...] = (  # in the order of the buffer's lines
            (tokens, 0),
            (starts[span_of_row] + index_in_span, 0),
            (row_continues, 0),
            (slots, spare_slot),
            (narrow_firsts, 0),
            (counts[is_short], 0),
            (wide_firsts, 0),
            (np.minimum(left_in_span[wide_firsts], wide.tokens), 0),
            (wanted, 0),
            (slots[wanted], spare_slot),
            (drafted, _NOT_DRAFTED),
            (first_rules, -1),
            (first_samples, first_samples[-1]),
        )
        self._host[:] = [[padding] for _, padding in values_and_padding]
        for line, (values, _) in enumerate(values_and_padding):
            self._host[line, : len(values)] = values
        # `upload` takes a copy in pinned memory, so the next step may be laid out before this one has been read.
        self._buffer.copy_(upload(self._host, torch.int32, self._buffer.device))
        if self._states:
            self._states.fill(spans)
        return Shape(rows, len(narrow_firsts), len(wide_firsts), len(wanted))


def _as_array(numbers: list[int]) -> np.ndarray:
    return np.frombuffer(as_words(numbers), np.int32).astype(np.intp)


def _number_samples(spans: Sequence[SlotSpan], wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """StagedSamples' `first_rules` and `first_samples`."""
    first_rules = np.full(wanted, -1, np.int32)
    samples = np.ones(wanted + 1, np.int32)  # of the row before
    samples[0] = 0
    first_row = rule_count = 0
    for span in spans:
        if span.rules:
            for row, rules in enumerate(span.rules, start=first_row):
                first_rules[row] = rule_count
                samples[row + 1] = len(rules)
                rule_count += len(rules)
        first_row += span.wanted
    return first_rules, samples.cumsum()
