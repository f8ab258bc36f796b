"""What a runner asks of the CPU and reference back ends."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from foretype.kernels.sampler import Logits, SampleRequest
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
    host_blocks: int = 0  # of the second tier, which keeps what the cache evicts
    sampled_limit: int = sys.maxsize  # on a step's rows with logits, which take most of a GPU's workspace

    @property
    def sampled_rows(self) -> int:
        """The most wanted rows in a step. It is never less than `sequences`."""
        return max(min(self.sampled_limit, self.step_tokens), self.sequences)


class Backend(Protocol):
    """Kernels whose logits reach the host. `forward` raises MemoryError when the device runs out, and stays usable."""

    name: str
    layout: str
    memory: BlockMemory

    def forward(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest] = (), received: Logits | None = None
    ) -> Logits | None:
        """The wanted rows' logits, valid until the next call. None if interrupted.

        Given a request for each row, logits that cannot affect its sample may be approximate.

        In a pipeline, every stage but the last gives its residual in place of logits, as float32 [tokens, hidden].
        The next stage takes that as `received`.
        """

    def wait(self) -> None:
        """Returns once all writes to the cache are in place."""

    def interrupt(self) -> None:
        """From another thread: give up the running step, if that is possible."""
