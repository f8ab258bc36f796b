"""One attempt, inside a worker."""

import time
from enum import Enum, auto

from msgspec.structs import replace

from foretype.engine.healing import Healing, Stem
from foretype.kv.pool import BlockTable
from foretype.protocol.messages import Logprob, Request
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
        self.transcript = Transcript(vocabulary, request.stopping, request.tail)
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
        self.healing: Healing | None = None  # until the tail is spelled; meanwhile `tokens` ends with a trial stem
        self.uncommitted = 0  # tokens beyond the table's length whose KV is in its blocks, but may yet be replaced
        self.prompt_logprobs: list[Logprob] | None = [] if request.score_prompt else None  # until they are reported

    @property
    def computed(self) -> int:
        """Tokens that have their KV. One counter covers prefill, decode and drafts."""
        return self.table.length + self.uncommitted if self.table else 0

    @property
    def reusable(self) -> int:
        """How many tokens may take their KV from the cache. The rest must be computed, for their logits."""
        if self.prompt_logprobs is not None:
            return len(self.prompt_logprobs)
        return (self.healing.start if self.healing else len(self.tokens)) - 1

    @property
    def stem(self) -> Stem:
        return tuple(self.tokens[self.healing.start :]) if self.healing else ()

    @property
    def unspelled(self) -> bytes:
        """What `tokens` lacks of the healed tail."""
        return (self.healing.unspelled(self.stem) or b"") if self.healing else self.transcript.unspelled

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def continuation(self) -> Request:
        """The request as another worker should take it up."""
        request = self.request.continued(self.tokens[len(self.request.prompt) :])
        return replace(request, suspect=False, score_prompt=False)
