"""Splits a model between the ranks of a tensor-parallel worker.

Each rank has some heads and some of the MLP's width, so `out` and `down` give partial sums that the ranks add up.
Embeddings, norms and the output head are whole on every rank.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from foretype.model.config import ModelConfig
from foretype.model.weights import Tensor
from foretype.protocol.errors import StartupError


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1


def shard_config(config: ModelConfig, ranks: int) -> ModelConfig:
    """With more ranks than KV heads, several ranks keep a copy of one."""
    if config.heads % ranks or (config.kv_heads % ranks and ranks % config.kv_heads):
        raise StartupError(
            f"--tensor-parallel {ranks} does not divide the model's {config.heads} heads and {config.kv_heads} KV heads"
        )
    return replace(config, heads=config.heads // ranks, kv_heads=max(config.kv_heads // ranks, 1))


def shard_tensor(config: ModelConfig, shard: Shard, name: str, tensor: Tensor) -> Tensor:
    """`config` is the whole model's."""
    if shard.ranks == 1 or not name[0].isdigit():
        return tensor
    _, kind, *part = name.split(".")
    if kind == "qkv":
        by_head = tensor.reshape(-1, config.head_dim, *tensor.shape[1:])
        queries, keys, values = np.split(by_head, [config.heads, config.heads + config.kv_heads])
        parts = min(shard.ranks, config.kv_heads)
        own_kv = [np.split(each, parts)[shard.rank * parts // shard.ranks] for each in (keys, values)]
        return np.concatenate([np.split(queries, shard.ranks)[shard.rank], *own_kv]).reshape(-1, *tensor.shape[1:])
    if kind == "up":
        halves = np.split(tensor, 2 if config.gated else 1)
        return np.concatenate([np.array_split(half, shard.ranks)[shard.rank] for half in halves])
    if kind in ("out", "down") and not part:
        return np.array_split(tensor, shard.ranks, axis=1)[shard.rank]
    if kind in ("out", "down") and part == ["bias"] and shard.rank:
        return np.zeros_like(tensor)  # it must be in the sum once
    return tensor
