"""Divides a worker's GPU memory between its steps and its KV pool.

A worker decides by this with the memory that it finds, and `foretype up` and `foretype inspect` with an estimate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from foretype.kernels.backend import Capacity
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.startup.gpus import pool_bytes
from foretype.startup.settings import WorkerSettings


class Batch(NamedTuple):
    sequences: int
    step_tokens: int
    sampled_rows: int  # four for each sequence: its latest token, and a draft


# The largest first. A step never has less than 256 tokens, so that most keystrokes' tails take one.
BATCHES = (Batch(256, 2048, 1024), Batch(128, 1024, 512), Batch(64, 512, 256), Batch(32, 256, 128), Batch(16, 256, 64))
_STEPS_SHARE = 1 / 8  # the most that a batch may take of what the pool would otherwise have


class Workspace(NamedTuple):
    """The bytes that a rank needs on its card beside weights and KV."""

    fixed: int
    for_token: int  # of a step
    for_sampled_row: int
    for_sequence: int
    at_start: int  # needed before the first step, in place of all the others

    def bytes_for(self, batch: Batch) -> int:
        rows = batch.step_tokens * self.for_token + batch.sampled_rows * self.for_sampled_row
        return max(self.fixed + rows + batch.sequences * self.for_sequence, self.at_start)


class Wishes(NamedTuple):
    """A rank's settings. A pipeline's nodes may differ in them."""

    gpu_memory_fraction: float
    max_running: int | None
    step_tokens: int | None
    kv_cache_tokens: int | None

    @classmethod
    def of(cls, settings: WorkerSettings) -> "Wishes":
        return cls(*(getattr(settings, name) for name in cls._fields))


class RankMemory(NamedTuple):
    """One rank's card in bytes, once the weights are on it."""

    total: int
    free: int
    weights: int
    block_bytes: int
    workspace: Workspace
    wishes: Wishes

    def room(self, workspace: int) -> int:
        """What its share leaves beside this."""
        return pool_bytes(self.total, self.free, self.weights, self.wishes.gpu_memory_fraction, workspace)


def fit_capacity(planned: Capacity, ranks: Sequence[RankMemory]) -> Capacity:
    """All ranks run the same steps over the same block numbers, so the one with the least room decides.

    It has no blocks if the worker does not fit.
    """
    batch = Batch(*map(min, zip(*map(_batch_for, ranks), strict=True)))
    blocks = min(_blocks_beside(batch, rank) for rank in ranks)
    return replace(
        planned,
        context=min(planned.context, blocks * BLOCK_TOKENS),
        step_tokens=batch.step_tokens,
        sequences=batch.sequences,
        sampled_limit=batch.sampled_rows,
        blocks=blocks,
    )


def _batch_for(rank: RankMemory) -> Batch:
    workspace = rank.workspace
    room = rank.room(workspace.fixed)
    if tokens := rank.wishes.kv_cache_tokens:
        allowed = room - _pool_size(blocks_for(tokens), rank)
    else:
        allowed = int(room * _STEPS_SHARE)
    # What the start needs is set aside in any case, so steps may use it.
    most = max(workspace.fixed + allowed, workspace.at_start)
    batches = list(_batches_with(rank.wishes))
    return next((batch for batch in batches if workspace.bytes_for(batch) <= most), batches[-1])


def _batches_with(wishes: Wishes) -> Iterator[Batch]:
    """Every sequence needs a token and a sampled row in each step."""
    for usual in BATCHES:
        sequences = wishes.max_running or min(usual.sequences, wishes.step_tokens or usual.sequences)
        step_tokens = max(wishes.step_tokens or usual.step_tokens, sequences)
        sampled_rows = int(usual.sampled_rows * max(sequences / BATCHES[0].sequences, 1))
        yield Batch(sequences, step_tokens, max(min(sampled_rows, step_tokens), sequences))


def _blocks_beside(batch: Batch, rank: RankMemory) -> int:
    workspace = rank.workspace.bytes_for(batch)
    if tokens := rank.wishes.kv_cache_tokens:  # a pool that was asked for may exceed the share, if the memory is free
        blocks = blocks_for(tokens)
        return blocks if _pool_size(blocks, rank) + workspace <= rank.free else 0
    return max(rank.room(workspace) // rank.block_bytes - 1, 0)


def _pool_size(blocks: int, rank: RankMemory) -> int:
    return (blocks + 1) * rank.block_bytes  # a pool has one spare block
