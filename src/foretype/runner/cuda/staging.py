"""Lays a plan's spans out as integers, in one device buffer whose address never changes, as a recorded graph needs."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foretype.kernels.backend import Capacity
from foretype.kv.device_memory import upload
from foretype.runner.plan import SlotSpan

ON_DEVICE = -1  # in place of a token that the step before has yet to sample


class StagedStep(NamedTuple):
    """Views of the buffer. Padding belongs to the spare slot, and has no samples."""

    # For each row.
    tokens: Tensor
    offsets: Tensor  # its position; in a span that continues the step before, counted from that span's start
    continues: Tensor  # 1 in such a span
    slots: Tensor
    # For each wanted row.
    wanted: Tensor  # its number among all rows
    wanted_slots: Tensor
    first_rules: Tensor  # where its rules begin, or -1 for one ordinary sample
    first_samples: Tensor  # the number of its first sample; one more entry gives the end
    runs: Tensor  # as in StepView


class Staging:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._spare_slot = capacity.sequences
        # Triton compiles a kernel again for a pointer that is aligned differently, so every row starts on 16 bytes.
        width = -(-(capacity.step_tokens + 1) // 4) * 4
        self._host = np.zeros((len(StagedStep._fields), width), np.int32)
        self._buffer = torch.zeros(self._host.shape, dtype=torch.int32, device=device)

    def view(self, rows: int, wanted: int, runs: int) -> StagedStep:
        lengths = (rows, rows, rows, rows, wanted, wanted, wanted, wanted + 1, runs + 1)
        return StagedStep(*(line[:length] for line, length in zip(self._buffer, lengths, strict=True)))

    def fill(self, spans: Sequence[SlotSpan], run_tokens: int, padded_rows: int = 0) -> int:
        """Queues the copy to the device, and returns the number of runs."""
        continues = np.array([span.start is None for span in spans], np.int32)
        counts = np.array([len(span.tokens) for span in spans], np.int32) + continues
        starts = np.array([span.start or 0 for span in spans], np.int32)
        unwanted = counts - np.array([span.wanted for span in spans], np.int32)
        span_slots = np.array([span.slot for span in spans], np.int32)

        span_of_row = np.repeat(np.arange(len(spans)), counts)
        rows = len(span_of_row)
        index_in_span = np.arange(rows) - (np.cumsum(counts) - counts)[span_of_row]
        slots = span_slots[span_of_row]
        tokens = np.full(rows, ON_DEVICE, np.int32)
        tokens[index_in_span >= continues[span_of_row]] = list(chain.from_iterable([span.tokens for span in spans]))
        wanted = np.flatnonzero(index_in_span >= unwanted[span_of_row])
        runs = np.flatnonzero(index_in_span % run_tokens == 0)
        first_rules, first_samples = _number_samples(spans, len(wanted))

        values_and_padding: tuple[tuple[np.ndarray, int], ...] = (  # in the order of StagedStep
            (tokens, 0),
            (starts[span_of_row] + index_in_span, 0),
            (continues[span_of_row], 0),
            (slots, self._spare_slot),
            (wanted, 0),
            (slots[wanted], self._spare_slot),
            (first_rules, -1),
            (first_samples, first_samples[-1]),
            (runs, rows),
        )
        for line, (values, padding) in zip(self._host, values_and_padding, strict=True):
            line[: len(values)] = values
            line[len(values) : max(padded_rows, len(values)) + 1] = padding
        # `upload` takes a copy in pinned memory, so the next step may be laid out before this one has been read.
        self._buffer.copy_(upload(self._host, torch.int32, self._buffer.device))
        return len(runs)


def _number_samples(spans: Sequence[SlotSpan], wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """StagedStep's `first_rules` and `first_samples`."""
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
    return first_rules, np.cumsum(samples)
