"""The decoder's operations in plain torch: slow, and easy to check by eye."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from foretype.kernels import fp8
from foretype.kernels.backend import Span
from foretype.kernels.reference_delta_net import DeltaNetLayer
from foretype.kernels.sampler import Logits, SampleRequest
from foretype.kernels.torch_model import TorchModel
from foretype.kv import BLOCK_TOKENS
from foretype.kv.memory import BlockMemory
from foretype.model.decoder import decode

_OUTPUTS_AT_ONCE = 16384  # so that an output head is never widened whole


class ReferenceBackend:
    name = "reference"

    def __init__(self, model: TorchModel, memory: BlockMemory) -> None:
        self.model, self.memory, self.layout = model, memory, model.layout
        self.states = model.states
        self._cache = model.cache_in(memory)

    def forward(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest] = (), received: Logits | None = None
    ) -> Logits:
        with self.model.computing(), self.model.device:
            step = _Step(self.model, self._cache, spans, received)
            logits: Logits = decode(self.model.config, step).float().cpu().numpy()
        return logits

    def wait(self) -> None:
        if self._cache.is_cuda:  # reading no logits has not waited for the step
            torch.cuda.current_stream(self.model.device).synchronize()

    def interrupt(self) -> None:
        """A step of this back end always runs to its end."""


class _Step:
    def __init__(self, model: TorchModel, cache: Tensor, spans: Sequence[Span], received: Logits | None) -> None:
        self.model, self.config, self.cache, self.spans = model, model.config, cache, spans
        self._received = received
        self.lengths = [len(span.tokens) for span in spans]
        self.positions = torch.cat([span.start + torch.arange(len(span.tokens)) for span in spans])

    def embed(self) -> Tensor:
        x = self.model.rows("embed", torch.tensor([token for span in self.spans for token in span.tokens]))
        x = x * self.config.embedding_scale
        return x if self.config.rope else x + self.model.rows("positions", self.positions)

    def received(self) -> Tensor:
        return torch.tensor(self._received, dtype=self.model.dtype)

    def norm(self, x: Tensor, weight: str) -> Tensor:
        scale, bias, eps = self.model.weights[weight], self.model.weights.get(f"{weight}.bias"), self.config.norm_eps
        if self.config.centered_norm:
            return functional.layer_norm(x.float(), x.shape[-1:], scale, bias, eps).to(x.dtype)
        return functional.rms_norm(x.float(), x.shape[-1:], scale, eps).to(x.dtype)

    def linear(self, x: Tensor, weight: str, add_to: Tensor | None = None) -> Tensor:
        return self.model.add(add_to, self._product(x, weight))

    def activated_linear(self, x: Tensor, weight: str) -> Tensor:
        y, gains = self._activate(self._product(x, weight)), self.model.weights.get(f"{weight}.gains")
        return y if gains is None else (y * gains).to(y.dtype)

    def mix_experts(self, x: Tensor, layer: int, add_to: Tensor) -> Tensor:
        experts = self.config.experts
        assert experts
        logits = self._product(x, f"{layer}.router").float()
        chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, : experts.active]  # of equals, the first
        weights = logits.softmax(dim=-1).gather(1, chosen)
        if experts.normalized:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        mixed = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            inner = self._activate(self._product(x[rows], f"{layer}.experts.up", expert, experts.count))
            result = self._product(inner, f"{layer}.experts.down", expert, experts.count)
            mixed[rows] += result * weights[rows, places, None]
        return self.model.add(add_to, mixed.to(x.dtype))

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        config = self.config
        heads = qkv.view(len(qkv), -1, config.head_dim)
        queries, keys, values = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        if f"{layer}.query_norm" in self.model.weights:
            queries, keys = self.norm(queries, f"{layer}.query_norm"), self.norm(keys, f"{layer}.key_norm")
        by_span = (
            part.split(self.lengths) for part in (self._rotate(queries, layer), self._rotate(keys, layer), values)
        )
        return torch.cat([self._attend_span(layer, *parts) for parts in zip(self.spans, *by_span, strict=True)])

    def recur(self, inputs: Tensor, rates: Tensor, layer: int) -> Tensor:
        net = DeltaNetLayer(self.model, self.model.state_lines(self.cache), layer)
        by_span = zip(self.spans, inputs.split(self.lengths), rates.split(self.lengths), strict=True)
        return torch.cat([net.run(*parts) for parts in by_span])

    def gate(self, x: Tensor, logits: Tensor, function: str) -> Tensor:
        return x * (functional.silu(logits) if function == "silu" else logits.sigmoid())

    def wanted(self, x: Tensor) -> Tensor:
        parts = zip(self.spans, x.split(self.lengths), strict=True)
        return torch.cat([rows[len(rows) - span.wanted :] for span, rows in parts])

    def _product(self, x: Tensor, weight: str, part: int = 0, parts: int = 1) -> Tensor:
        """With one of the matrices that are stacked under that name."""
        if self.model.multiplies_in_fp8(weight):
            x = fp8.decode(*fp8.encode(x)).to(x.dtype)
        outputs = self.model.matrix(weight).shape[0] // parts
        bias = self.model.weights.get(f"{weight}.bias")
        products = []
        for first in range(part * outputs, (part + 1) * outputs, _OUTPUTS_AT_ONCE):
            rows = slice(first, min(first + _OUTPUTS_AT_ONCE, (part + 1) * outputs))
            own_bias = None if bias is None else bias[rows].to(x.dtype)
            products.append(functional.linear(x, self.model.rows(weight, rows), own_bias))
        return torch.cat(products, dim=1)

    def _activate(self, y: Tensor) -> Tensor:
        gate, up = y.chunk(2, dim=-1) if self.config.gated else (y, 1)
        if self.config.activation == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh" if self.config.activation == "gelu_tanh" else "none") * up

    def _rotate(self, x: Tensor, layer: int) -> Tensor:
        if not self.model.rotary:
            return x
        cos, sin = self.model.rotary[self.config.windows[layer]][self.positions, None].chunk(2, dim=-1)
        low, high, unturned = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, unturned], dim=-1).to(x.dtype)

    def _attend_span(self, layer: int, span: Span, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        seen = torch.arange(span.start + len(span.tokens))
        blocks, slots = torch.tensor(span.blocks)[seen // BLOCK_TOKENS], seen % BLOCK_TOKENS
        new, fresh = torch.stack([keys, values], dim=1), (blocks[span.start :], slice(None), slots[span.start :])
        cache = self.cache[:, self.config.index_in_cache(layer)]  # [blocks, 2, slots, kv_heads, dim]
        if self.model.fp8_kv:
            codes, scales = fp8.split_pages(cache, self.config)
            codes[fresh], scales[fresh] = fp8.encode(new)
            stored = fp8.decode(codes[blocks, :, slots], scales[blocks, :, slots]).to(new.dtype)
        else:
            cache[fresh] = new
            stored = cache[blocks, :, slots]
        all_keys, all_values = stored.permute(1, 2, 0, 3)  # each [kv_heads, seen, dim]
        distance = seen[span.start :, None] - seen
        visible = (distance >= 0) & (distance < (self.config.windows[layer] or len(seen)))
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1), all_keys, all_values, visible, scale=self.config.attention_scale, enable_gqa=True
        )
        return attended.transpose(0, 1).flatten(1)
