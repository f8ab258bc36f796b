"""A step as the flat lists of integers that the kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

from foretype.kernels.backend import Capacity, Span
from foretype.kv import blocks_for


class FlatStep(NamedTuple):
    tokens: list[int]
    positions: list[int]
    tables: list[int]  # for each row, where its sequence's part of `blocks` begins
    wanted: list[int]  # the rows that need logits
    runs: list[int]  # the first row of each run of one sequence's rows that attends together, and then the end
    blocks: list[int]


def flatten(spans: Sequence[Span], run_tokens: int) -> FlatStep:
    step, row = FlatStep([], [], [], [], [], []), 0
    for span in spans:
        count = len(span.tokens)
        step.tokens.extend(span.tokens)
        step.positions.extend(range(span.start, span.start + count))
        step.tables.extend([len(step.blocks)] * count)
        step.blocks.extend(span.blocks)
        step.runs.extend(range(row, row + count, run_tokens))
        row += count
        step.wanted.extend(range(row - span.wanted, row))
    step.runs.append(row)
    return step


def largest_sizes(capacity: Capacity) -> dict[str, int]:
    """The most that each list can hold."""
    sizes = dict.fromkeys(FlatStep._fields, capacity.step_tokens + 1)
    return sizes | {"blocks": capacity.sequences * blocks_for(capacity.context)}
