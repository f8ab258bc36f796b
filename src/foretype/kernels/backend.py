"""What the engine asks of a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from foretype.kv.memory import BlockMemory

Logits = NDArray[np.float32]


class Span(NamedTuple):
    """One sequence's part of a step: a prefill chunk, a decode token, or either followed by a draft."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]; everything before it is in the cache
    blocks: Sequence[int]  # covers every position up to the span's end
    wanted: int  # how many of the last tokens need logits


@dataclass(frozen=True)
class Capacity:
    """The largest step and cache that a back end will be asked for."""

    context: int
    step_tokens: int
    blocks: int
    shareable: bool = False  # whether peers will map the cache


class Backend(Protocol):
    layout: str
    """Two back ends with the same model and layout can exchange blocks byte for byte."""
    memory: BlockMemory

    def forward(self, spans: Sequence[Span]) -> Logits | None:
        """The wanted rows' logits, valid until the next call; None if the step was interrupted."""

    def interrupt(self) -> None:
        """From another thread: give up the running step, if that is possible."""
