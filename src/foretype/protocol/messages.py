"""Everything that services say to each other. Times are seconds on the clock of the partition's Redis."""

import msgspec
from msgspec import Raw, Struct, field

from foretype.protocol.ended_requests import LogLine
from foretype.protocol.errors import Fault
from foretype.protocol.names import Role
from foretype.protocol.open_requests import RequestSummary, Selection
from foretype.protocol.request import Logprob, Outcome, Priority, Ranked, RankedList, SamplingParams, StopConditions

BODY_VERSION = 1
"""Of an entry's body as docs/queues.md describes it, for other programs that read a queue."""

PROTOCOL = 2
"""Services mix only if they agree in it. Unknown fields are ignored, so adding one that may be missed keeps it."""


class Message(Struct, tag=True, omit_defaults=True):
    pass


def cache_scope(tenant: str, cache_salt: str) -> str:
    return repr((tenant, cache_salt))


class Request(Message, kw_only=True):
    """One attempt at one choice. Gateway to scheduler, through a priority queue."""

    attempt: str  # "<request id>.<choice>.<attempt number>"
    gateway: str
    epoch: str  # the scheduler that it was meant for; no other will take it from a queue
    model: str
    revision: str
    tenant: str
    key_name: str = ""  # these two are for logs and for redis-cli
    peer: str = ""
    cache_salt: str = ""  # the `cache` of its keys.Scope, which takes in the key and the client's own salt
    priority: Priority
    created: float
    deadline: float | None = None
    session: str = ""  # as its keys.Scope names it
    editor: str = ""  # inferred, for a request without a session. It only guides routing.
    repeat: bool = False  # the same keystroke again, so what it finds cached is not counted as reuse
    prompt: list[int]
    tail: bytes = b""  # text taken back from the prompt, which the answer must spell first
    stem: list[int] = field(default_factory=list)  # how the tokenizer spells the tail, up to its last token
    generated: list[int] = field(default_factory=list)  # the answer so far, from earlier attempts or type-through
    generated_logprobs: list[float] = field(default_factory=list)  # with `min_confidence`: as in its Transcript
    draft: list[int] = field(default_factory=list)  # a guess at what follows `generated`
    sampling: SamplingParams
    ending: StopConditions
    logprobs: int | None = None  # how many alternatives to report for each token
    score_prompt: bool = False  # report them for the prompt's tokens too. It needs `logprobs`, and no `tail`.
    ranked: RankedList | None = None
    resumed: bool = False  # an earlier attempt was lost. It has been admitted, so it is not shed for lack of room.
    suspect: bool = False  # workers died under its earlier attempts, so it runs alone
    lost_workers: list[str] = field(default_factory=list)  # the scheduler may not have noticed yet
    traceparent: str = ""
    timed: bool = False  # it has a time to aim for, so a worker does not hold it back for a larger batch
    background: bool = False  # it only fills the cache. It ranks below every priority, and never waits in a backlog.

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def context(self) -> int:
        """The least that a worker must have to take it."""
        return len(self.prompt) + self.ending.room

    @property
    def cache_scope(self) -> str:
        """KV and drafts are shared only among requests that agree in this."""
        return cache_scope(self.tenant, self.cache_salt)

    @property
    def alternatives(self) -> int | None:
        """As `logprobs`, but `min_confidence` needs log-probabilities even if the client does not."""
        return 0 if self.logprobs is None and self.ending.min_confidence else self.logprobs

    @property
    def tokens_left(self) -> int:
        return max(self.ending.max_tokens - len(self.generated), 1)

    def draft_after(self, new: list[int]) -> list[int] | None:
        """What is left of the draft after these further tokens, or None if they depart from it."""
        return self.draft[len(new) :] if self.draft[: len(new)] == new else None

    def continued(self, generated: list[int], logprobs: list[float]) -> "Request":
        """A copy that goes on from a longer answer. A draft that it departed from stays whole, for its n-grams."""
        draft = self.draft_after(generated[len(self.generated) :])
        draft = self.draft if draft is None else draft
        return msgspec.structs.replace(self, generated=generated, generated_logprobs=list(logprobs), draft=draft)


class QueuedRequest(Request, tag="Request", kw_only=True):
    """A request as the scheduler sees it. To any other reader of the queue, it is a Request with two more fields."""

    prompt: Raw  # type: ignore[assignment]  # it stays encoded
    prompt_tokens: int = 0
    prefix_hashes: list[int] = field(default_factory=list)  # one for each whole block

    @property
    def length(self) -> int:
        return self.prompt_tokens + len(self.generated)


class Cancel(Message):
    """Gateway to scheduler, and either of them to workers. It can overtake its request."""

    attempt: str
    reached_workers: bool = False  # the gateway knew where it was placed, and has told them itself


class Adopt(Message):
    """Gateway to a new scheduler: its predecessor placed this, and it runs on. A Cancel will tell of its end."""

    request: QueuedRequest
    decode_worker: str


class Supersede(Message):
    """Gateway to scheduler: whatever this session asked before `created` is no longer wanted."""

    tenant: str
    session: str
    created: float


class AskEstimate(Message, kw_only=True):
    """Gateway to scheduler, before it chooses among an editor's possible prompts."""

    question: str
    gateway: str
    model: str
    revision: str
    priority: Priority
    seconds: float  # that are left for the answer
    max_tokens: int
    prompts: list[list[int]]  # the `prefix_hashes` of each


class Estimate(Message):
    """The answer."""

    question: str
    cached_tokens: list[int]  # of each prompt, in whole blocks
    affordable_tokens: int  # how many more could be computed in that time, with room for decoding


class FindEditor(Message):
    """Gateway to gateway: what do you remember of the editor whose window has these fingerprints?"""

    question: str
    gateway: str
    fingerprints: list[bytes]


class EditorFound(Message):
    """The answer."""

    question: str
    memories: bytes  # msgpack, which only gateways read


class Report(Message):
    """What became of a suggestion. A gateway passes it on to the one that served the request."""

    request_id: str
    tenant: str
    outcome: Outcome
    index: int = 0  # of the choice that was accepted
    characters: int | None = None  # accepted so far; None for all
    is_inferred: bool = False


class Purged(Message):
    """Gateway to itself: these attempts' entries have left their queues. Any that is still unplaced was purged.

    It goes through the inbox so that it arrives after whatever the scheduler said when it removed an entry.
    """

    attempts: list[str]


class FindRequests(Message):
    """`foretype requests` and `foretype cancel` to each gateway."""

    reply_to: str
    selection: Selection
    cancel: bool = False


class RequestsFound(Message):
    """The answer."""

    gateway: str
    requests: list[RequestSummary]


class FindEnded(Message):
    """`foretype why` to each gateway: the log lines of your slowest recent requests."""

    reply_to: str
    selection: Selection
    since: float  # on the wall clock
    limit: int
    latest: bool = False  # those, instead of the slowest


class EndedFound(Message):
    """The answer."""

    gateway: str
    lines: list[LogLine]
    matched: int  # before the limit


class PromptEdit(Struct, array_like=True):
    """A prompt, as a change to the one that a worker has in a slot. It counts in bytes of the tokens' encoding."""

    slot: int
    base: str  # the attempt whose prompt that is; empty if nothing of it is kept
    kept_start: int
    new: bytes
    kept_end: int
    tokens: int


class Assignment(Struct):
    """A request, and the decode worker that the scheduler chose for it."""

    request: Request  # it travels with an empty prompt
    prompt: PromptEdit
    decode_worker: str
    # The first block of the prompt that a prefill worker may overwrite once it has been handed off. None keeps all.
    expendable_from: int | None = None


class Microbatch(Message):
    """Scheduler to worker."""

    epoch: str
    assignments: list[Assignment]
    backlog: int = 0  # this worker's part of the equally urgent requests that are still queued


class Share(Message):
    """Worker to scheduler, where there are several partitions: the slots of its batch that this one may fill.

    As the scheduler's own counts, each list has an entry for each priority, which covers the more urgent ones too.
    """

    worker: str
    serial: int
    slots: list[int]
    others: list[int]  # the sequences of other partitions that it has now
    is_contended: bool  # it serves other partitions too


class Demand(Message):
    """Scheduler to worker: it keeps to the share with this serial. The first, with 0, asks for one."""

    scheduler: str
    serial: int
    held: list[int]  # more than the share while earlier requests still fill those slots
    needed: list[int]  # by the first request that waits for room, or 0


class Address(Struct, frozen=True):
    """Where a prefill worker, or one rank of it, serves its KV."""

    worker: str
    host: str
    port: int
    socket_path: str


class Offer(Message):
    """Prefill to decode worker: go on with this request, whose first `tokens` have their KV at `addresses`."""

    request: Request
    addresses: list[Address]  # one for each rank
    transfer: str
    tokens: int
    states: list[int] = field(default_factory=list)  # the positions of a hybrid model's, whose blocks follow the KV's


class Release(Message):
    """Decode to prefill worker: this offer will not be taken."""

    transfer: str


class Progress(Message):
    """Worker to the scheduler that placed these attempts."""

    prefilled: list[str] = field(default_factory=list)  # attempts whose prompt a prefill worker has computed
    landed: list[str] = field(default_factory=list)  # attempts whose prompt is in a decode worker's cache
    finished: dict[str, int] = field(default_factory=dict)  # attempt: tokens generated


class Placed(Message):
    """Scheduler to gateway: the attempt is lost if one of these workers is."""

    attempt: str
    decode_worker: str
    prefill_worker: str | None = None
    waited_for: Role | None = None  # the role whose lack of room kept it queued the longest, if any did


class Refused(Message):
    """Scheduler or worker to gateway."""

    attempt: str
    fault: Fault
    reason: str
    retry_after_s: float | None = None


class Superseded(Message):
    """Scheduler to gateway."""

    attempt: str


class Isolated(Message):
    """Worker to gateway: this suspect is about to run alone, so a crash now is its doing."""

    attempt: str


class Output(Struct, omit_defaults=True):
    attempt: str
    index: int  # of tokens[0] in the answer
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    done: bool = False
    forced: bool = False  # these tokens spell the tail, and are not what the model would have said by itself
    # With `score_prompt`, the output of index 0 has one for each token of the prompt but the first.
    prompt_logprobs: list[Logprob] | None = None
    ranked: list[Ranked] | None = None  # the whole list, of which `tokens` is the first entry
    # These three come with a worker's first output for the attempt.
    cached_tokens: int | None = None
    handoff_s: float | None = None
    handoff_failed: bool = False  # so the decode worker has computed the prompt again


class Tokens(Message):
    """Worker to gateway: one step's output."""

    worker: str
    outputs: list[Output]


encode = msgspec.msgpack.Encoder().encode
_FromGateways = Request | Cancel | Adopt | Supersede | FindEditor | EditorFound | Report | Purged
_FromOthers = Microbatch | Offer | Release | Progress | Placed | Refused | Superseded | Isolated | Tokens
_OfShares = Share | Demand
_OfEstimates = AskEstimate | Estimate
_OfCommands = FindRequests | RequestsFound | FindEnded | EndedFound
decode = msgspec.msgpack.Decoder(_FromGateways | _FromOthers | _OfShares | _OfEstimates | _OfCommands).decode
