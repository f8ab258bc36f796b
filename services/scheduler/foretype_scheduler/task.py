"""What the scheduler knows about one attempt."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from foretype.broker.queues import Ticket
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.protocol.messages import Request

if TYPE_CHECKING:
    from foretype_scheduler.fleet import WorkerLoad

_RESERVED_OUTPUT = 256  # tokens; most answers stop long before max_tokens, and a worker can preempt if they do not


class Work(NamedTuple):
    """Tokens through the model, by the stage that they hold up."""

    prefilled: float = 0.0  # of prompts, on prefill workers
    direct: float = 0.0  # of prompts, on decode workers
    steps: float = 0.0

    def plus(self, other: "Work", factor: float = 1.0) -> "Work":
        return Work(*(own + factor * theirs for own, theirs in zip(self, other, strict=True)))


@dataclass(eq=False, slots=True)
class Task:
    request: Request
    ticket: Ticket | None  # until its entry has left the queue
    arrived: float
    serial: int
    steps: float  # the decode steps that it is expected to take
    uncached: int = 0  # the prompt tokens that it is expected to compute
    needs_prefill: bool = False  # as foreseen on arrival
    placed_at: float = 0.0
    decode: "WorkerLoad | None" = None
    prefill: "WorkerLoad | None" = None
    prefixes: list[int] = field(init=False)  # for each whole block, a hash of the tenant and everything up to its end

    def __post_init__(self) -> None:
        self.prefixes = []
        if self.request.score_prompt:
            return  # it computes all of its prompt, whatever is cached
        prompt, prefix = self.request.prompt, hash(self.request.tenant)
        for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
            prefix = hash((prefix, *prompt[end - BLOCK_TOKENS : end]))
            self.prefixes.append(prefix)

    @property
    def blocks(self) -> int:
        return blocks_for(self.request.length + min(self.request.tokens_left, _RESERVED_OUTPUT))

    @property
    def cost(self) -> float:
        """In tokens through the model."""
        return self.uncached + self.steps

    @property
    def work(self) -> Work:
        return Work(self.uncached, 0, self.steps) if self.needs_prefill else Work(0, self.uncached, self.steps)
