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
    # A piece of attention is one run over one part of its context. These give each piece's run, and its part.
    piece_runs: list[int]
    piece_parts: list[int]


def flatten(spans: Sequence[Span], run_tokens: int, part_tokens: int) -> FlatStep:
    step, row = FlatStep([], [], [], [], [], [], [], []), 0
    for span in spans:
        count = len(span.tokens)
        step.tokens.extend(span.tokens)
        step.positions.extend(range(span.start, span.start + count))
        step.tables.extend([len(step.blocks)] * count)
        step.blocks.extend(span.blocks)
        # Part by part, so that one part's KV stays in the processor's cache for all the runs.
        runs = range(len(step.runs), len(step.runs) - (-count // run_tokens))
        for part in range(-(-(span.start + count) // part_tokens)):
            runs_that_reach_it = runs[max(part * part_tokens - span.start, 0) // run_tokens :]
            step.piece_runs.extend(runs_that_reach_it)
            step.piece_parts.extend([part] * len(runs_that_reach_it))
        step.runs.extend(range(row, row + count, run_tokens))
        row += count
        step.wanted.extend(range(row - span.wanted, row))
    step.runs.append(row)
    return step


def largest_sizes(capacity: Capacity, parts: int) -> dict[str, int]:
    """The most that each list can hold."""
    sizes = dict.fromkeys(FlatStep._fields, capacity.step_tokens + 1)
    sizes |= dict.fromkeys(("piece_runs", "piece_parts"), capacity.step_tokens * parts)
    return sizes | {"blocks": capacity.sequences * blocks_for(capacity.context)}


class FlatStates(NamedTuple):
    """What a step does to a hybrid model's states."""

    span_rows: list[int]  # each span's first row, and then the end
    span_tables: list[int]  # for each span, where its working state begins in `state_blocks`
    settled: list[int]  # these two are as in StateStep
    settles: list[int]
    saves: list[int]  # for each row, where the state that is saved after it begins in `state_blocks`, or -1
    state_blocks: list[int]


def flatten_states(spans: Sequence[Span]) -> FlatStates:
    flat = FlatStates([0], [], [], [], [], [])
    for span in spans:
        state, first_row = span.state_step, flat.span_rows[-1]
        flat.span_rows.append(first_row + len(span.tokens))
        flat.span_tables.append(len(flat.state_blocks))
        flat.state_blocks.extend(span.state_blocks)
        flat.settled.append(state.settled)
        flat.settles.append(state.settles)
        flat.saves.extend([-1] * len(span.tokens))
        for position, blocks in state.saves.items():
            flat.saves[first_row + position - 1 - span.start] = len(flat.state_blocks)
            flat.state_blocks.extend(blocks)
    return flat


def largest_state_sizes(capacity: Capacity) -> dict[str, int]:
    return dict.fromkeys(FlatStates._fields, capacity.step_tokens + 1) | {"state_blocks": capacity.blocks}
