"""Where a matrix lies within a larger one, for checkpoints that store two that read the same rows as one."""

import numpy as np

from foretype.model.config import ModelConfig
from foretype.model.tensors import Weight
from foretype.protocol.errors import StartupError


def part_of_fused(config: ModelConfig, name: str, fused: Weight, by_key_head: bool) -> Weight:
    """`name` is the part's, as in StoredTensors. With `by_key_head`, the pieces of each key head lie together."""
    module = name.split(".")[-2]
    if module in ("gate_proj", "up_proj"):
        return fused[: len(fused) // 2] if module == "gate_proj" else fused[len(fused) // 2 :]
    net = config.delta_net
    assert net
    if module in ("in_proj_qkv", "in_proj_z"):
        sizes = [net.key_width, net.key_width, net.value_width, net.value_width]
    else:
        sizes = [net.value_heads, net.value_heads]
    if len(fused) != sum(sizes):
        raise StartupError(f"the tensor that holds {name} has {len(fused)} rows, but config.json implies {sum(sizes)}")
    groups = net.key_heads if by_key_head else 1
    *first, last = np.split(np.arange(len(fused)).reshape(groups, -1), np.cumsum(sizes[:-1]) // groups, axis=1)
    pieces = [last] if module in ("in_proj_z", "in_proj_a") else first
    return fused[np.concatenate([piece.ravel() for piece in pieces])]
