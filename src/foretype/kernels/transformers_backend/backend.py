"""Runs steps through a transformers model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foretype.kernels.backend import Span
from foretype.kernels.sampler import Logits, SampleRequest
from foretype.kernels.transformers_backend.attention import NAME, AttentionInputs, PagedStep, Pages, attending_by
from foretype.kv import BLOCK_TOKENS
from foretype.kv.device_memory import as_tensor
from foretype.kv.memory import BlockMemory
from foretype.kv.state_layout import StateLayout
from foretype.model.config import ModelConfig


class PagedModel:
    """A model whose attention has been replaced. One trial token shows the shape of each layer's keys and values."""

    def __init__(self, model: Any, config: ModelConfig) -> None:
        model.set_attn_implementation(NAME)
        self._model = model
        self.config = config
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self._shapes: list[tuple[int, ...]] = []  # in a block: a layer's keys, its values, and so on for each layer
        with torch.inference_mode(), self.device, attending_by(self._note_shapes):
            self._logits([Span([0], 0, [], 1)])
        if not self._shapes:
            raise TypeError("its attention cannot be replaced")
        self.block_bytes = sum(map(math.prod, self._shapes)) * int(self.dtype.itemsize)

    def backend_over(self, memory: BlockMemory) -> "TransformersBackend":
        return TransformersBackend(self, memory)

    def pages_in(self, memory: BlockMemory) -> list[Pages]:
        parts = as_tensor(memory).view(self.dtype).split([math.prod(shape) for shape in self._shapes], dim=1)
        views = [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]
        return list(map(Pages, views[0::2], views[1::2]))

    def forward(self, pages: list[Pages], spans: Sequence[Span]) -> Logits:
        with torch.inference_mode(), self.device, attending_by(PagedStep(pages, spans)):
            logits: Logits = self._logits(spans).float().cpu().numpy()
        return logits

    def _logits(self, spans: Sequence[Span]) -> Tensor:
        tokens = torch.tensor([[token for span in spans for token in span.tokens]])
        positions = torch.cat([span.start + torch.arange(len(span.tokens)) for span in spans])
        ends = np.cumsum([len(span.tokens) for span in spans]).tolist()
        wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.wanted, end)]
        output = self._model(
            input_ids=tokens,
            position_ids=positions[None],
            attention_mask=torch.ones_like(tokens),  # without one, transformers would mask by where positions restart
            use_cache=False,
            logits_to_keep=torch.tensor(wanted or [0]),
        )
        return output.logits[0, : len(wanted), : self.config.vocab_size]

    def _note_shapes(self, inputs: AttentionInputs) -> Tensor:
        self._shapes += [(BLOCK_TOKENS, *inputs.keys.shape[1:]), (BLOCK_TOKENS, *inputs.values.shape[1:])]
        return inputs.queries.new_zeros(*inputs.queries.shape[:2], inputs.values.shape[2])


class TransformersBackend:
    name = "transformers"
    states = StateLayout()

    def __init__(self, model: PagedModel, memory: BlockMemory) -> None:
        self.layout = f"transformers-{str(model.dtype).removeprefix('torch.')}"
        self.memory = memory
        self._model = model
        self._pages = model.pages_in(memory)

    def forward(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest] = (), received: Logits | None = None
    ) -> Logits:
        try:
            return self._model.forward(self._pages, spans)
        except torch.OutOfMemoryError:
            raise MemoryError(f"{self._model.device} is out of memory") from None

    def wait(self) -> None:
        if self._model.device.type == "cuda":  # reading no logits has not waited for the step
            torch.cuda.current_stream(self._model.device).synchronize()

    def interrupt(self) -> None:
        """A step of this back end always runs to its end."""
