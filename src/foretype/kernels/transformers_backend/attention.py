"""The attention that replaces a transformers model's own. The model sees a step as one long row of tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from foretype.kernels.backend import Span
from foretype.kv import BLOCK_TOKENS

NAME = "foretype"
_QUERIES_AT_ONCE = 128  # bounds the memory for scores


class Mask(NamedTuple):
    """Stands in for a mask tensor, which could not describe several sequences and their cached tokens."""

    is_visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # by batch, head, query position and key position


class AttentionInputs(NamedTuple):
    """What a layer asks for."""

    queries: Tensor  # [tokens, heads, dim]
    keys: Tensor  # [tokens, KV heads, dim]
    values: Tensor  # the same, though perhaps with another dim
    mask: Mask | None
    scale: float
    softcap: float | None
    sinks: Tensor | None  # for each head, a score that takes a share of the softmax and has no value


class Pages(NamedTuple):
    """One layer's part of the cache: [blocks, slots, KV heads, dim]."""

    keys: Tensor
    values: Tensor


_handler: ContextVar[Callable[[AttentionInputs], Tensor]] = ContextVar("attention")


@contextmanager
def attending_by(handler: Callable[[AttentionInputs], Tensor]) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class PagedStep:
    """A handler for one step. Layers attend in a fixed order, which tells each one's pages."""

    def __init__(self, layers: Sequence[Pages], spans: Sequence[Span]) -> None:
        self._layers = iter(layers)
        self._spans = spans
        self._lengths = [len(span.tokens) for span in spans]
        seen = [torch.arange(span.start + len(span.tokens)) for span in spans]
        self._places = [
            (torch.tensor(span.blocks)[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS)
            for span, positions in zip(spans, seen, strict=True)
        ]

    def __call__(self, inputs: AttentionInputs) -> Tensor:
        pages, results = next(self._layers), []
        by_span = (part.split(self._lengths) for part in (inputs.queries, inputs.keys, inputs.values))
        for span, (blocks, slots), queries, keys, values in zip(self._spans, self._places, *by_span, strict=True):
            new = blocks[span.start :], slots[span.start :]
            pages.keys[new], pages.values[new] = keys.to(pages.keys.dtype), values.to(pages.values.dtype)
            all_keys, all_values = pages.keys[blocks, slots], pages.values[blocks, slots]
            for first in range(0, len(queries), _QUERIES_AT_ONCE):
                part = queries[first : first + _QUERIES_AT_ONCE]
                end = span.start + first + len(part)
                results.append(_attend(inputs, part, all_keys[:end], all_values[:end]))
        return torch.cat(results)


def _attend(inputs: AttentionInputs, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The queries are those of the last keys' tokens."""
    count, heads, dim = queries.shape
    grouped = queries.to(keys.dtype).reshape(count, keys.shape[1], -1, dim)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys).float() * inputs.scale
    if inputs.softcap:
        scores = torch.tanh(scores / inputs.softcap) * inputs.softcap
    key_positions = torch.arange(len(keys))[None, :]
    query_positions = key_positions[0, -count:, None]
    visible = key_positions <= query_positions
    if inputs.mask:
        first = torch.zeros_like(query_positions)
        visible = visible & inputs.mask.is_visible(first, first, query_positions, key_positions)
    scores = scores.masked_fill(~visible, float("-inf"))
    total = scores.logsumexp(dim=-1, keepdim=True)
    if inputs.sinks is not None:
        total = torch.logaddexp(total, inputs.sinks.float().view(*total.shape[:2], 1, 1))
    weights = (scores - total).exp().to(values.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, values).reshape(count, heads, -1).to(queries.dtype)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_others: Any,
) -> tuple[Tensor, None]:
    """With the signature that transformers expects. Its tensors are [1, heads, tokens, dim]."""
    if not isinstance(attention_mask, Mask | None):
        raise TypeError("it makes its attention mask in a way of its own")
    queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
    inputs = AttentionInputs(queries, keys, values, attention_mask, scaling or query.shape[-1] ** -0.5, softcap, s_aux)
    return _handler.get()(inputs)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, lambda mask_function, **_others: Mask(mask_function))
