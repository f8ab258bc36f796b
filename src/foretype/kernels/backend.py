"""What a runner asks of the CPU and reference back ends."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from foretype.kernels.sampler import Logits, SampleRequest
from foretype.kv import BLOCK_TOKENS
from foretype.kv.memory import BlockMemory
from foretype.kv.state_layout import StateLayout, StateStep
from foretype.protocol.errors import StartupError


class Span(NamedTuple):
    """One sequence's part of a step: a prefill chunk, a decode token, or either followed by a draft."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]; everything before it is in the cache
    blocks: Sequence[int]  # covers every position up to the span's end
    wanted: int  # how many of the last tokens need logits
    # For a hybrid model. Without `state`, all of the span's tokens are final, as were those before.
    state_blocks: Sequence[int] = ()
    state: StateStep | None = None

    @property
    def state_step(self) -> StateStep:
        return self.state or StateStep(self.start, self.start + len(self.tokens))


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
    # The blocks of a hybrid model's states: one that is saved, and a running sequence's.
    saved_state_blocks: int = 0
    working_state_blocks: int = 0

    def with_states(self, layout: StateLayout) -> "Capacity":
        """Any one request must fit beside its own state, and the saved one that it resumes from."""
        if not (reserved := layout.saved_blocks + layout.working_blocks):
            return self
        if self.blocks <= reserved:
            raise StartupError(
                f"the KV pool has {self.blocks * BLOCK_TOKENS} tokens, and one request's states of this hybrid model "
                f"take the room of {reserved * BLOCK_TOKENS}; give it more memory, or a larger --kv-cache-tokens"
            )
        return replace(
            self,
            context=min(self.context, (self.blocks - reserved) * BLOCK_TOKENS),
            saved_state_blocks=layout.saved_blocks,
            working_state_blocks=layout.working_blocks,
        )

    @property
    def sampled_rows(self) -> int:
        """The most wanted rows in a step. It is never less than `sequences`."""
        return max(min(self.sampled_limit, self.step_tokens), self.sequences)


class Backend(Protocol):
    """Kernels whose logits reach the host. `forward` raises MemoryError when the device runs out, and stays usable."""

    name: str
    layout: str
    memory: BlockMemory
    states: StateLayout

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
