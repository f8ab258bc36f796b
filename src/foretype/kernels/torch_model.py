"""A model's weights as torch tensors, and the shape of its KV. The reference and CUDA back ends share both."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from foretype.kernels import fp8
from foretype.kernels.card import INTERPRETER, Card, card_of
from foretype.kernels.packed import PackedMatrix, pack
from foretype.kv import BLOCK_TOKENS
from foretype.kv.device_memory import as_tensor
from foretype.kv.memory import BlockMemory
from foretype.kv.state_layout import StateLayout
from foretype.model.checkpoint import Checkpoint
from foretype.model.config import ModelConfig
from foretype.model.quantize import as_8_bit_codes
from foretype.model.rope import rotary_tables
from foretype.model.shards import Shard, shard_config, shard_tensor, stage_config
from foretype.model.tensors import Quantized, Weight, concatenate
from foretype.model.tensors import Tensor as Array
from foretype.model.weights import read_weights


@dataclass(frozen=True)
class TorchModel:
    config: ModelConfig  # of this rank's shard
    weights: dict[str, Tensor]  # those that are floats
    rotary: dict[int, Tensor]  # by a layer's window
    device: torch.device
    dtype: torch.dtype  # of activations, and of KV unless that is FP8
    sum_over_ranks: Callable[[Tensor], None] | None = None  # in place
    rank: int = 0
    packed: dict[str, PackedMatrix] = field(default_factory=dict)
    fp8_kv: bool = False
    has_fp8: bool = False  # whether the device computes in e4m3
    card: Card = INTERPRETER

    @property
    def layout(self) -> str:
        return f"rows-{str(self.dtype).removeprefix('torch.')}{'-e4m3' if self.fp8_kv else ''}"

    @property
    def block_shape(self) -> tuple[int, ...]:
        if self.fp8_kv:
            return self.config.kv_layers, fp8.page_bytes(self.config)
        return self.config.kv_layers, 2, BLOCK_TOKENS, self.config.kv_heads, self.config.head_dim

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * int(self._cache_dtype.itemsize)

    @property
    def states(self) -> StateLayout:
        return StateLayout.of(self.config, self.block_bytes)

    @property
    def _cache_dtype(self) -> torch.dtype:
        return torch.uint8 if self.fp8_kv else self.dtype

    def cache_in(self, memory: BlockMemory) -> Tensor:
        return as_tensor(memory).view(self._cache_dtype).view(-1, *self.block_shape)

    def state_lines(self, cache: Tensor) -> Tensor:
        """The same memory as a hybrid model's states have it: [blocks, lines, words]."""
        layout = self.states
        words = cache.flatten(1).view(torch.float32)[:, : layout.block_lines * layout.line_words]
        return words.unflatten(1, (layout.block_lines, layout.line_words))

    def matrix(self, name: str) -> Tensor | PackedMatrix:
        """As it is stored."""
        return self.packed.get(name) or self.weights[name]

    def rows(self, name: str, index: Tensor | slice) -> Tensor:
        """In `dtype`, however they are stored."""
        return (self.packed[name].rows(index) if name in self.packed else self.weights[name][index]).to(self.dtype)

    def multiplies_in_fp8(self, name: str) -> bool:
        """Whether rows are rounded to e4m3 for their product with this matrix. In float32 they never are."""
        matrix = self.packed.get(name)
        if not (matrix and matrix.is_fp8 and self.has_fp8 and self.dtype.itemsize == 2):
            return False
        return matrix.scales is None or matrix.group % fp8.LEAST_DEPTH == 0

    def add(self, residual: Tensor | None, product: Tensor) -> Tensor:
        """The products that join the residual are the ones that are split between ranks."""
        if residual is None:
            return product
        if self.sum_over_ranks and len(product):
            self.sum_over_ranks(product)
        return residual + product

    def take_from_first_rank(self, integers: Tensor) -> None:
        """In place. Ranks must go on from the same tokens, even if their logits were to differ in a last bit."""
        if self.sum_over_ranks:
            if self.rank:
                integers.zero_()
            self.sum_over_ranks(integers)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """torch keeps the current device for each thread."""
        try:
            with (
                torch.inference_mode(),
                torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext(),
            ):
                yield
        except torch.OutOfMemoryError:
            raise MemoryError(f"{self.device} is out of memory") from None


def load_torch_model(
    checkpoint: Checkpoint,
    context: int,
    device: torch.device,
    dtype: torch.dtype,
    int8: bool,
    shard: Shard,
    fp8_kv: bool = False,
) -> TorchModel:
    whole = stage_config(checkpoint.config, shard.stage, shard.stages)
    config = shard_config(whole, shard.ranks)
    tensors = (
        (name, shard_tensor(whole, shard, name, as_8_bit_codes(name, tensor) if int8 else tensor))
        for name, tensor in read_weights(checkpoint, whole)
    )
    weights, packed = {}, {}
    for name, tensor in _with_experts_stacked(tensors, config):
        if isinstance(tensor, Quantized):
            packed[name] = pack(tensor, device, dtype)
        else:
            # A norm's weight may have had 1 added or a scale folded in, and gains are reciprocals.
            # 16 bits would round that away. A delta net's recurrence is all in float32.
            is_derived = "_norm" in name or name.endswith((".gains", ".decay", ".convolution"))
            weights[name] = _from_numpy(tensor).to(device, torch.float32 if is_derived else dtype)
    rotary = {window: torch.from_numpy(table).to(device) for window, table in rotary_tables(config, context).items()}
    return TorchModel(
        config,
        weights,
        rotary,
        device,
        dtype,
        rank=shard.rank,
        packed=packed,
        fp8_kv=fp8_kv,
        has_fp8=fp8.has_fp8(device),
        card=card_of(device),
    )


def _with_experts_stacked(tensors: Iterable[tuple[str, Weight]], config: ModelConfig) -> Iterator[tuple[str, Weight]]:
    """A layer's experts become two tall matrices, `experts.up` and `experts.down`. The host holds one layer's."""
    waiting: dict[str, list[Weight]] = {}
    for name, tensor in tensors:
        if not config.experts or ".experts." not in name:
            yield name, tensor
            continue
        prefix, _expert, kind = name.rsplit(".", 2)
        stacked = f"{prefix}.{kind}"
        waiting.setdefault(stacked, []).append(tensor)
        if len(waiting[stacked]) == config.experts.count:
            yield stacked, concatenate(waiting.pop(stacked))


def _from_numpy(array: Array) -> Tensor:
    array = np.require(array, requirements=("C", "W"))
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
