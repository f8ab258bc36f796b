"""The decoder's operations in plain float32 torch: slow, and easy to check by eye."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from foretype.engine.decoder import decode
from foretype.engine.rope import rotary_table
from foretype.engine.weights import read_weights
from foretype.kernels.backend import Capacity, Logits, Span
from foretype.kv import BLOCK_TOKENS
from foretype.kv.memory import BlockMemory
from foretype.model.checkpoint import Checkpoint


class ReferenceBackend:
    layout = "reference-float32"

    def __init__(self, checkpoint: Checkpoint, capacity: Capacity) -> None:
        self.config = config = checkpoint.config
        self.weights = {name: torch.from_numpy(array.astype(np.float32)) for name, array in read_weights(checkpoint)}
        self.rotary = torch.from_numpy(rotary_table(config, capacity.context)) if config.rope else None
        shape = (config.layers, 2, BLOCK_TOKENS, config.kv_heads, config.head_dim)
        self.memory = BlockMemory(capacity.blocks, 4 * int(np.prod(shape)), capacity.shareable)
        self.cache = torch.frombuffer(self.memory.buffer, dtype=torch.float32).view(-1, *shape)

    def forward(self, spans: Sequence[Span]) -> Logits:
        with torch.inference_mode():
            logits: Logits = decode(self.config, _Step(self, spans)).numpy()
        return logits

    def interrupt(self) -> None:
        """A step of this back end always runs to its end."""


class _Step:
    def __init__(self, backend: ReferenceBackend, spans: Sequence[Span]) -> None:
        self.config, self.weights = backend.config, backend.weights
        self.rotary, self.cache = backend.rotary, backend.cache
        self.spans = spans
        self.lengths = [len(span.tokens) for span in spans]
        self.positions = torch.cat([span.start + torch.arange(len(span.tokens)) for span in spans])

    def embed(self) -> Tensor:
        x = self.weights["embed"][[token for span in self.spans for token in span.tokens]]
        return x if self.config.rope else x + self.weights["positions"][self.positions]

    def norm(self, x: Tensor, weight: str) -> Tensor:
        scale, eps = self.weights[weight], self.config.norm_eps
        if self.config.centered_norm:
            return functional.layer_norm(x, scale.shape, scale, self.weights.get(f"{weight}.bias"), eps)
        return functional.rms_norm(x, scale.shape, scale, eps)

    def linear(self, x: Tensor, weight: str, add_to: Tensor | None = None) -> Tensor:
        y = functional.linear(x, self.weights[weight], self.weights.get(f"{weight}.bias"))
        return y if add_to is None else add_to + y

    def activated_linear(self, x: Tensor, weight: str) -> Tensor:
        y = self.linear(x, weight)
        gate, up = y.chunk(2, dim=-1) if self.config.gated else (y, 1)
        silu = self.config.activation == "silu"
        return (functional.silu(gate) if silu else functional.gelu(gate, approximate="tanh")) * up

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        config = self.config
        heads = qkv.view(len(qkv), -1, config.head_dim)
        queries, keys, values = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        if f"{layer}.query_norm" in self.weights:
            queries, keys = self.norm(queries, f"{layer}.query_norm"), self.norm(keys, f"{layer}.key_norm")
        by_span = (part.split(self.lengths) for part in (self._rotate(queries), self._rotate(keys), values))
        return torch.cat([self._attend_span(layer, *parts) for parts in zip(self.spans, *by_span, strict=True)])

    def wanted(self, x: Tensor) -> Tensor:
        parts = zip(self.spans, x.split(self.lengths), strict=True)
        return torch.cat([rows[len(rows) - span.wanted :] for span, rows in parts])

    def _rotate(self, x: Tensor) -> Tensor:
        if self.rotary is None:
            return x
        cos, sin = self.rotary[self.positions, None].chunk(2, dim=-1)
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def _attend_span(self, layer: int, span: Span, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        seen = torch.arange(span.start + len(span.tokens))
        blocks, slots = torch.tensor(span.blocks)[seen // BLOCK_TOKENS], seen % BLOCK_TOKENS
        cache = self.cache[:, layer]  # [blocks, 2, slots, kv_heads, dim]
        cache[blocks[span.start :], :, slots[span.start :]] = torch.stack([keys, values], dim=1)
        all_keys, all_values = cache[blocks, :, slots].permute(1, 2, 0, 3)  # each [kv_heads, seen, dim]
        distance = seen[span.start :, None] - seen
        visible = (distance >= 0) & (distance < (self.config.windows[layer] or len(seen)))
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1), all_keys, all_values, visible, scale=self.config.attention_scale, enable_gqa=True
        )
        return attended.transpose(0, 1).flatten(1)
