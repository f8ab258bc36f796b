"""One attempt, inside a worker."""

import time
from enum import Enum, auto

from msgspec.structs import replace

from foretype.kv.pool import BlockTable
from foretype.messages import Request
from foretype.text.transcript import Transcript
from foretype.text.vocabulary import Vocabulary


class State(Enum):
    WAITING = auto()  # holds no blocks: new, or preempted
    AWAITING_KV = auto()  # a hand-off is writing into its blocks, so they must not be released
    RUNNING = auto()


class Sequence:
    def __init__(self, request: Request, vocabulary: Vocabulary, offered_tokens: int = 0) -> None:
        self.request = request
        self.tokens = request.prompt + request.generated
        self.transcript = Transcript(vocabulary, request.ending, request.tail)
        for token in request.generated:
            self.transcript.push(token)
        self.state = State.WAITING
        self.arrived = time.monotonic()
        self.priority = request.priority  # until it ages
        self.still_since: float | None = None
        self.table: BlockTable | None = None
        self.offered_tokens = offered_tokens  # whose KV a prefill worker has ready
        self.decode_worker = ""  # on a prefill worker: whom to offer the KV to
        self.cached_tokens: int | None = None  # found in this worker's cache when it first ran
        self.handoff_s: float | None = None
        self.has_reported = False
        self.suspect = request.suspect
        self.cancelled = False
        self.haystack = ""  # the drafter's view of `tokens`

    @property
    def computed(self) -> int:
        """Tokens that have their KV. One counter covers prefill, decode and drafts."""
        return self.table.length if self.table else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def continuation(self) -> Request:
        """The request as another worker should take it up."""
        return replace(self.request.continued(self.tokens[len(self.request.prompt) :]), suspect=False)
