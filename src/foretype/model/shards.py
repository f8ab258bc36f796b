"""Splits a model between the ranks of a worker.

A pipeline's stage has some of the layers. Within a stage, a tensor-parallel rank has some heads and some of the MLP's
width, so `out` and `down` give partial sums that the ranks add up. Embeddings, norms, routers and the output head are
whole on every rank that needs them.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from foretype.model.config import ModelConfig
from foretype.model.tensors import Quantized, Tensor, Weight
from foretype.protocol.errors import StartupError


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1  # of one stage
    stage: int = 0
    stages: int = 1


def shard_config(config: ModelConfig, ranks: int) -> ModelConfig:
    """With more ranks than KV heads, several ranks keep a copy of one."""
    if config.heads % ranks or (config.kv_heads % ranks and ranks % config.kv_heads):
        raise StartupError(
            f"--tensor-parallel {ranks} does not divide the model's {config.heads} heads and {config.kv_heads} KV heads"
        )
    if net := config.delta_net:
        if net.key_heads % ranks:
            raise StartupError(f"--tensor-parallel {ranks} does not divide the delta net's {net.key_heads} key heads")
        net = replace(net, key_heads=net.key_heads // ranks, value_heads=net.value_heads // ranks)
    return replace(config, heads=config.heads // ranks, kv_heads=max(config.kv_heads // ranks, 1), delta_net=net)


def shard_tensor(config: ModelConfig, shard: Shard, name: str, tensor: Weight) -> Weight:
    """`config` is the one from before `shard_config`. Every expert is split like a dense MLP."""
    if shard.ranks == 1 or not name[0].isdigit():
        return tensor
    matrix = name.removesuffix(".bias").removesuffix(".gains")
    kind = matrix.rpartition(".")[2]
    if kind == "qkv":
        by_head = np.arange(len(tensor)).reshape(-1, config.head_dim)
        queries, keys, values = np.split(by_head, [config.heads, config.heads + config.kv_heads])
        parts = min(shard.ranks, config.kv_heads)
        own_kv = [np.split(each, parts)[shard.rank * parts // shard.ranks] for each in (keys, values)]
        return tensor[np.concatenate([np.split(queries, shard.ranks)[shard.rank], *own_kv]).ravel()]
    if runs := _runs_of_outputs(config, kind, np.arange(len(tensor))):
        return tensor[np.concatenate([np.array_split(run, shard.ranks)[shard.rank] for run in runs])]
    if kind in ("out", "down") and name == matrix:
        inputs = np.array_split(np.arange(tensor.shape[1]), shard.ranks)[shard.rank]
        first, end = int(inputs[0]), int(inputs[-1]) + 1
        return tensor.columns(first, end) if isinstance(tensor, Quantized) else tensor[:, first:end]
    if kind in ("out", "down") and name.endswith(".bias") and shard.rank:
        return np.zeros(tensor.shape, np.float32)  # it must be in the sum once
    return tensor


def _runs_of_outputs(config: ModelConfig, kind: str, outputs: Tensor) -> list[Tensor]:
    """Each rank has an equal part of each run. None for a tensor that is not split so."""
    if kind in ("delta", "convolution") and (net := config.delta_net):
        by_tap = outputs.reshape(-1, net.channels)
        return [run for channels in by_tap for run in np.split(channels, [net.key_width, 2 * net.key_width])]
    count = {"up": 2 if config.gated else 1, "gate": 1, "rates": 2, "decay": 2}.get(kind)
    return np.split(outputs, count) if count else []


def stage_config(config: ModelConfig, stage: int, stages: int) -> ModelConfig:
    """The earlier stages take any odd layers, as the last also has the output head."""
    if stages > config.layers:
        raise StartupError(f"--pipeline-parallel {stages} is more than the model's {config.layers} layers")
    if stages > 1 and config.delta_net:
        raise StartupError(
            f"--pipeline-parallel is not for hybrid models such as {config.family}; use --tensor-parallel"
        )
    own = np.array_split(np.arange(config.layers), stages)[stage].tolist()
    experts = config.experts
    if experts:
        experts = replace(experts, layers=frozenset(layer - own[0] for layer in experts.layers.intersection(own)))
    windows = tuple(config.windows[layer] for layer in own)
    return replace(config, windows=windows, experts=experts, first_layer=own[0], is_last_stage=stage == stages - 1)
