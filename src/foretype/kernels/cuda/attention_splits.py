"""Shares attention out over the card. A run that holds much of a step's work is split into parts along its context.

A recorded graph has fixed grids and knows only its bucket, so the splits are planned on the device, once in a step.
There are never more parts than it takes to fill the card, so the scratch memory does not grow with the step.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretype.kernels.cuda.attention_tiles import padded_dim
from foretype.kernels.cuda.inputs import Runs
from foretype.model.config import ModelConfig

MOST_SPLITS = 32
_PLANNED_RUNS = 128  # that the planning kernels take at a time
_NO_WINDOW = 1 << 30


class SplitPlan(NamedTuple):
    """For the runs of one tile. It serves every layer that has this window."""

    runs: Runs
    window: int
    splits: Tensor  # [runs]: how many parts each has; 1 if it is whole, 0 if it is padding
    parts: Tensor  # [most parts, 2]: the run and the split of each, then -1. A run's parts are adjacent.
    first_parts: Tensor  # [most split runs]: the first part of each run that is split, then -1
    partial_results: Tensor  # [most parts, run tokens, heads, padded dim]
    log_sums: Tensor  # [most parts, run tokens, heads]: log2 of each partial result's softmax denominator


def plan_splits(runs: Runs, positions: Tensor, config: ModelConfig, window: int) -> SplitPlan:
    """Each run gets its share of the programs that fill the card, by the keys that it reads."""
    tile, count = runs.tile, len(runs.firsts)
    window = window or _NO_WINDOW
    most_parts = max(min(tile.programs // config.kv_heads, count * MOST_SPLITS), 2)

    tiles = positions.new_empty(count)
    _count_tiles[triton.cdiv(count, _PLANNED_RUNS),](
        runs.firsts, runs.counts, positions, tiles, count, window, KEYS=tile.keys, RUNS=_PLANNED_RUNS
    )
    splits = positions.new_empty(count)
    parts = positions.new_full((most_parts, 2), -1)
    first_parts = positions.new_full((min(most_parts // 2, count),), -1)
    _plan_splits[1,](tiles, splits, parts, first_parts, count, most_parts, RUNS=_PLANNED_RUNS, MOST_SPLITS=MOST_SPLITS)

    log_sums = positions.new_empty((most_parts, tile.tokens, config.heads), dtype=torch.float32)
    partial_results = log_sums.new_empty((*log_sums.shape, padded_dim(config)))
    return SplitPlan(runs, window, splits, parts, first_parts, partial_results, log_sums)


@triton.jit(do_not_specialize=["run_count"])
def _count_tiles(
    firsts: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    run_count: tl.tensor,
    window: tl.tensor,
    KEYS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    run = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    inside = run < run_count
    first = tl.load(firsts + run, mask=inside, other=0)
    count = tl.load(counts + run, mask=inside, other=0)
    start = tl.load(positions + first, mask=count > 0, other=0)
    oldest_tile = tl.maximum(start + 1 - window, 0) // KEYS
    tl.store(tiles + run, tl.cdiv(start + count, KEYS) - oldest_tile, mask=inside)


@triton.jit(do_not_specialize=["run_count", "most_parts"])
def _plan_splits(
    tiles: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    first_parts: tl.tensor,
    run_count: tl.tensor,
    most_parts: tl.tensor,
    RUNS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    all_tiles = 0
    for first_run in range(0, run_count, RUNS):
        run = first_run + tl.arange(0, RUNS)
        all_tiles += tl.sum(tl.load(tiles + run, mask=run < run_count, other=0), 0)

    parts_so_far = 0
    split_runs_so_far = 0
    for first_run in range(0, run_count, RUNS):
        run = first_run + tl.arange(0, RUNS)
        run_tiles = tl.load(tiles + run, mask=run < run_count, other=0)
        # Shares are rounded down, so those of 2 or more add up to `most_parts` at most.
        share = run_tiles * most_parts // tl.maximum(all_tiles, 1)
        share = tl.minimum(tl.maximum(share, 1), MOST_SPLITS)
        part_tiles = tl.maximum(tl.cdiv(run_tiles, share), 1)
        run_splits = tl.cdiv(run_tiles, part_tiles)  # so that no part is empty
        tl.store(splits + run, run_splits, mask=run < run_count)

        is_split = (run_splits > 1).to(tl.int32)
        run_parts = run_splits * is_split
        first_part = parts_so_far + tl.cumsum(run_parts, 0) - run_parts
        tl.store(first_parts + split_runs_so_far + tl.cumsum(is_split, 0) - 1, first_part, mask=run_splits > 1)
        split = tl.arange(0, MOST_SPLITS)[None, :]
        entry = parts + 2 * (first_part[:, None] + split)
        tl.store(entry, run[:, None], mask=split < run_parts[:, None])
        tl.store(entry + 1, split, mask=split < run_parts[:, None])
        parts_so_far += tl.sum(run_parts, 0)
        split_runs_so_far += tl.sum(is_split, 0)
