"""What the engine asks of a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from foretype.kernels.sampler import Sample, SampleRequest
from foretype.kv.memory import BlockMemory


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
    sequences: int
    blocks: int
    shareable: bool = False  # whether peers will map the cache


class Backend(Protocol):
    """`forward` and `sample` raise MemoryError when the device runs out, and stay usable."""

    name: str
    layout: str
    """Two back ends with the same model and layout can exchange blocks byte for byte."""
    memory: BlockMemory

    def forward(self, spans: Sequence[Span], draws: Sequence[SampleRequest] = ()) -> Any:
        """The wanted rows' logits, where they were computed, valid until the next call. None if interrupted.

        Given the draws that they are for, logits that cannot affect those may be approximate.
        """

    def sample(self, logits: Any, draws: Sequence[SampleRequest]) -> list[Sample]:
        """A token for each row. When it returns, the step's KV is in place."""

    def copy_block(self, source: int, target: int) -> None: ...

    def interrupt(self) -> None:
        """From another thread: give up the running step, if that is possible."""
