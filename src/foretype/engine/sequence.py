"""One attempt inside a worker, and its part in a step."""

import time
from dataclasses import KW_ONLY, InitVar, dataclass, field
from enum import Enum, auto
from itertools import zip_longest

from msgspec import Struct
from msgspec.structs import replace

from foretype.engine.healing import Healing, Stem
from foretype.engine.ngrams import CopyTracker
from foretype.engine.proposals import NOTHING, Proposal
from foretype.engine.ranked_list import Branch, Path, Search
from foretype.kv.pool import BlockTable
from foretype.kv.state_layout import JOURNAL_TOKENS
from foretype.phrases.index import PhraseIndex
from foretype.protocol.messages import Request
from foretype.protocol.request import Logprob, Priority
from foretype.text.transcript import Transcript
from foretype.text.vocabulary import Vocabulary

_STEPS_TO_A_STOP = 8
_MOST_STEPS_FORESEEN = 32


class State(Enum):
    WAITING = auto()  # holds no blocks: new, or preempted
    AWAITING_KV = auto()  # a hand-off is writing into its blocks, so they must not be released
    RUNNING = auto()
    SEARCHING = auto()  # holds no blocks: its branches run in its place


@dataclass(slots=True, eq=False)
class WorkingState:
    """A running sequence's recurrent state, in a hybrid model. The numbers are positions among its tokens."""

    table: BlockTable
    settled: int  # once the steps in flight are over
    last_saved: int
    places: list[int] = field(default_factory=list)  # where states are yet to be saved, the last first
    saving: dict[int, BlockTable] = field(default_factory=dict)  # by the steps in flight


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    """Every step reads each running sequence several times, so it has slots, and keeps what it needs of its request."""

    request: Request
    vocabulary: InitVar[Vocabulary]
    offered_tokens: int = 0  # whose KV a prefill worker has ready
    _: KW_ONLY

    scope: str = field(init=False)
    tokens: list[int] = field(init=False)
    prompt_length: int = field(init=False)
    longest: int = field(init=False)  # that `tokens` may become
    transcript: Transcript = field(init=False)
    healing: Healing | None = None  # until the tail is spelled; meanwhile `tokens` ends with a trial stem
    scored: range = range(0)  # the rows that give the log-probability of a known token: a prompt's, or a branch's last
    scores: list[Logprob] | None = None  # those so far, until they are reported
    reports_logprobs: bool = field(init=False)
    has_reported: bool = False
    has_sent_text: bool = False
    cancelled: bool = False

    # Its place in the batch.
    state: State = State.WAITING
    arrived: float = field(init=False)
    priority: Priority = field(init=False)  # the request's, until it ages
    background: bool = field(init=False)
    suspect: bool = field(init=False)
    still_since: float | None = None
    table: BlockTable | None = None
    recurrent: WorkingState | None = None
    computed: int = 0  # tokens that have their KV. The pool may not have been told of the last few.
    slot: int = -1
    is_new_to_slot: bool = False
    parts_in_flight: list["Part"] = field(default_factory=list)  # in the steps yet to be committed, the oldest first

    # Drafts.
    copies: CopyTracker = field(init=False)
    proposal: Proposal = field(init=False)  # for what follows `tokens`
    from_draft_model: Proposal | None = None  # likewise, for the step that is about to be planned
    needs_rankings: bool = field(init=False)  # of its next tokens, for later requests

    # A ranked list.
    search: Search | None = None
    phrases: PhraseIndex | None = None  # the list that its request names
    branches: list["Sequence"] = field(default_factory=list)  # one for each path of the round that is still to be run
    parent: "Sequence | None" = None  # of a branch

    # The hand-off.
    decode_worker: str = ""  # on a prefill worker: whom to offer the KV to
    expendable_from: int | None = None  # and the first block that it need not keep afterwards
    cached_tokens: int | None = None  # found in this worker's cache when it first ran
    handoff_s: float | None = None
    handoff_failed: bool = False

    def __post_init__(self, vocabulary: Vocabulary) -> None:
        request = self.request
        self.scope = request.cache_scope
        self.tokens = request.prompt + request.generated
        self.prompt_length, self.longest = len(request.prompt), request.context
        self.transcript = Transcript(vocabulary, request.ending, request.tail)
        for token, logprob in zip_longest(request.generated, request.generated_logprobs):
            self.transcript.push(token, None if logprob is None else Logprob(logprob, []))
        if request.score_prompt:
            self.scored, self.scores = range(self.prompt_length - 1), []
        self.reports_logprobs = request.alternatives is not None
        self.arrived, self.priority, self.suspect = time.monotonic(), request.priority, request.suspect
        self.background = request.background
        self.copies, self.proposal = CopyTracker(self.tokens, request.draft, vocabulary.line_ends), NOTHING
        # Only a plug-in that stops in mid-word will come back to these places with other letters.
        self.needs_rankings = bool(request.tail)

    @property
    def text(self) -> str:
        """`tokens`, as by `as_text`."""
        return self.copies.read(self.tokens)

    @property
    def root(self) -> "Sequence":
        """The sequence that the worker knows. As a field this would be a cycle, which only a slow collection frees."""
        return self.parent or self

    @property
    def reusable(self) -> int:
        """How many tokens may take their KV from the cache. The rest must be computed, for their logits."""
        if self.scores is not None:
            return self.scored.start + len(self.scores)
        return (self.healing.start if self.healing else len(self.tokens)) - 1

    @property
    def final(self) -> int:
        """How many tokens will neither be taken back nor be computed again."""
        return self.healing.start - 1 if self.healing else len(self.tokens)

    @property
    def reach(self) -> int:
        """How far `tokens` may be continued by what is not yet final."""
        return min(self.longest, self.final + JOURNAL_TOKENS) if self.recurrent else self.longest

    @property
    def stem(self) -> Stem:
        return tuple(self.tokens[self.healing.start :]) if self.healing else ()

    @property
    def path(self) -> Path:
        return tuple(self.tokens[self.prompt_length :])

    @property
    def unspelled(self) -> bytes:
        """What `tokens` lacks of the healed tail."""
        return (self.healing.unspelled(self.stem) or b"") if self.healing else self.transcript.unspelled

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def unplanned(self) -> int:
        """How many of its tokens neither have their KV nor are in a step."""
        return len(self.tokens) - self.computed - sum([part.count for part in self.parts_in_flight])

    @property
    def steps_foreseen(self) -> int:
        """A guess at how many tokens it has yet to produce."""
        return min(self.transcript.left, _STEPS_TO_A_STOP if self.request.ending.stops else _MOST_STEPS_FORESEEN)

    def disown_step(self) -> None:
        """Whatever the steps in flight give for this sequence will be ignored."""
        while self.parts_in_flight:
            self.parts_in_flight.pop().is_void = True

    def branch(self, wanted: Branch, vocabulary: Vocabulary) -> "Sequence":
        """It finds all but its last tokens in the cache, where an earlier round has left them."""
        branch = Sequence(self.request, vocabulary)
        branch.tokens += wanted.path
        if wanted.scored:
            last_row = len(branch.tokens) - 1
            branch.scored, branch.scores = range(last_row - wanted.scored, last_row), []
        branch.parent, branch.search, branch.priority = self, self.search, self.priority
        branch.has_reported, branch.suspect, branch.cached_tokens = True, False, 0
        return branch

    def continuation(self) -> Request:
        """The request as another worker should take it up."""
        request = self.request.continued(list(self.path), self.transcript.logprobs)
        return replace(request, suspect=False, score_prompt=False)


class Part(Struct, eq=False):
    """What one step does for one sequence."""

    sequence: Sequence
    count: int  # of the sequence's own tokens, which come before the draft
    reaches_end: bool  # of those tokens, so that it samples new ones
    draft: list[int]
    wanted: int  # rows that are sampled: those that score the prompt, then one for the end and for each drafted token
    rule_names: list[list[str]] | None = None  # of each such row's samples; None for one ordinary sample from each
    is_void: bool = False
