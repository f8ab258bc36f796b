"""The scheduler's record about one request."""

from dataclasses import dataclass, field
from typing import NamedTuple

from foretype.broker.queues import QueueEntry
from foretype.kv import blocks_for
from foretype.protocol.messages import QueuedRequest

# KV is reserved for at most this many tokens of an answer. Most answers stop long before max_tokens, and a worker can
# preempt those that do not.
_RESERVED_OUTPUT_TOKENS = 256


class Work(NamedTuple):
    """Tokens through the model, by the stage that computes them."""

    prefill_tokens: float = 0.0  # of prompts, on prefill workers
    direct_tokens: float = 0.0  # of prompts, on decode workers
    decode_steps: float = 0.0

    def plus(self, other: "Work", factor: float = 1.0) -> "Work":
        return Work(
            self.prefill_tokens + factor * other.prefill_tokens,
            self.direct_tokens + factor * other.direct_tokens,
            self.decode_steps + factor * other.decode_steps,
        )


@dataclass(eq=False, slots=True)
class ScheduledRequest:
    """It first waits in a backlog, is then placed on workers, and is then sent to the first of them."""

    request: QueuedRequest
    queue_entry: QueueEntry | None  # None once the request has been sent or dropped
    arrived_at: float
    serial: int  # counts arrivals, and breaks ties in every ordering
    expected_steps: float  # of decoding
    uncached_tokens: int = 0  # of the prompt: those that a worker is expected to compute
    needs_prefill: bool = False  # as predicted on arrival
    placed_at: float = 0.0
    decode_worker: str | None = None  # its id, once the request is placed
    prefill_worker: str | None = None
    expendable_from: int | None = None  # the first block that its prefill worker need not keep after the hand-off
    prefix_hashes: list[int] = field(init=False)
    reserved_blocks: int = field(init=False)

    def __post_init__(self) -> None:
        self.prefix_hashes = self.request.prefix_hashes
        self.reserved_blocks = blocks_for(self.request.length + min(self.request.tokens_left, _RESERVED_OUTPUT_TOKENS))

    @property
    def is_waiting(self) -> bool:
        return self.queue_entry is not None and self.decode_worker is None

    @property
    def is_sent(self) -> bool:
        return self.queue_entry is None and self.decode_worker is not None

    @property
    def cost(self) -> float:
        """In tokens through the model."""
        return self.uncached_tokens + self.expected_steps

    @property
    def work(self) -> Work:
        if self.needs_prefill:
            return Work(prefill_tokens=self.uncached_tokens, decode_steps=self.expected_steps)
        return Work(direct_tokens=self.uncached_tokens, decode_steps=self.expected_steps)
