"""The scheduler's record of one attempt at a request, and the states that it goes through."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from foretype.broker.queues import QueueEntry
from foretype.kv import blocks_for
from foretype.protocol.messages import QueuedRequest
from foretype.protocol.names import Role
from foretype_scheduler.sessions import Session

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


class State(StrEnum):
    ARRIVED = auto()  # only while the message that brought it is handled
    WAITING = auto()  # in a backlog, for room on a worker
    BATCHING = auto()  # it has room on both of its workers, and waits for its microbatch to close
    RUNNING = auto()  # it has been sent to a worker, and its queue entry has been removed
    ENDED = auto()  # finished, refused, superseded or cancelled


_NEXT_STATES: dict[State, set[State]] = {
    State.ARRIVED: {State.WAITING, State.BATCHING, State.RUNNING, State.ENDED},
    State.WAITING: {State.BATCHING, State.RUNNING, State.ENDED},
    State.BATCHING: {State.RUNNING, State.ENDED},
    State.RUNNING: {State.ENDED},
    State.ENDED: set(),
}


class IllegalTransition(Exception):
    """A fault in the scheduler. No message, in any order, should cause one."""


@dataclass(eq=False, slots=True)
class Attempt:
    request: QueuedRequest
    queue_entry: QueueEntry | None  # None if it was adopted from an earlier scheduler
    session: Session
    arrived_at: float
    serial: int  # counts arrivals, and breaks ties in every ordering
    expected_steps: float  # of decoding
    id: str = field(init=False)
    prefix_hashes: list[int] = field(init=False)
    reserved_blocks: int = field(init=False)
    state: State = State.ARRIVED  # change it only with `move_to`
    uncached_tokens: int = 0  # of the prompt: those that a worker is expected to compute
    needs_prefill: bool = False  # as predicted when it began to wait
    waited_for: Role | None = None  # the role that blocked it the longest, once it has left the backlog
    # The rest is set when it becomes BATCHING or RUNNING.
    placed_at: float = 0.0
    decode_worker: str = ""
    prefill_worker: str | None = None  # None if the decode worker computes the prompt
    expendable_from: int | None = None  # the first block that its prefill worker need not keep after the hand-off

    def __post_init__(self) -> None:
        request = self.request
        self.id = request.attempt
        self.prefix_hashes = request.prefix_hashes
        self.reserved_blocks = blocks_for(request.length + min(request.tokens_left, _RESERVED_OUTPUT_TOKENS))

    def move_to(self, state: State) -> None:
        if state not in _NEXT_STATES[self.state]:
            raise IllegalTransition(f"{self.id} cannot go from {self.state} to {state}")
        self.state = state

    @property
    def cost(self) -> float:
        """In tokens through the model."""
        return self.uncached_tokens + self.expected_steps

    @property
    def work(self) -> Work:
        if self.needs_prefill:
            return Work(prefill_tokens=self.uncached_tokens, decode_steps=self.expected_steps)
        return Work(direct_tokens=self.uncached_tokens, decode_steps=self.expected_steps)
