"""What a client asked for, whichever protocol brought it, and the limits on its fields."""

import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from foretype.keys.scope import Scope
from foretype.protocol.errors import Fault, RequestError, invalid
from foretype.protocol.request import MAX_LOGIT_BIASES, MAX_LOGPROBS, Priority, SamplingParams
from foretype.text.infill import Infill

MAX_BODY_BYTES = 4 << 20
MAX_PROMPT_CHARACTERS = 1_000_000  # all of a request's text together
MAX_CHOICES = 16  # prompts times n
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_CONTEXT_FILES = 256
MAX_MODEL_CHARACTERS = 1024
MAX_SESSION_CHARACTERS = 256
MAX_SALT_CHARACTERS = 256
MAX_LANGUAGE_CHARACTERS = 64
MAX_PATH_CHARACTERS = 4096
DEFAULT_RANKED_TOKENS = 4  # longer entries would differ only in their last words
MAX_RANKED_TOKENS = 32
MAX_DEADLINE_MS = 3_600_000
MAX_ITEMS = 1 << 19  # token ids in a request, and values of any kind in a JSON body
MAX_TOKENIZED = 1 << 17  # characters that a call may have tokenized or counted, and tokens that it may have spelled
_GREEDY_BELOW = 1e-4


@dataclass(frozen=True)
class Chat:
    turns: Sequence[tuple[str, str]]  # (role, content)


@dataclass(frozen=True)
class MixedPrompt:
    """One prompt, partly in token ids and partly in text."""

    parts: Sequence[int | str]


Input = str | list[int] | Infill | Chat | MixedPrompt


@dataclass
class CompletionRequest:
    """None means that the client left it to the server."""

    inputs: list[Input]
    model: str = ""
    model_is_a_hint: bool = False  # where only one model is served, any name means that one
    n: int = 1
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    min_indent: int = 0
    time_limit_ms: float = 0  # from the first token; it only ends an answer that has a line break
    temperature: float | None = None
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[int, float] = field(default_factory=dict)
    text_bias: dict[str, float] = field(default_factory=dict)  # for each token of these texts
    penalty_window: int = 0
    logprobs: int | None = None
    filtered_logprobs: bool = False  # also report them as they are after temperature and the filters
    token_healing: bool = True
    prediction: str = ""
    priority: Priority | None = None
    deadline_ms: float | None = None  # 0 also means no deadline
    call_deadline_ms: float | None = None  # gRPC's deadline; one above MAX_DEADLINE_MS is capped, not refused
    session: str = ""
    anchoring: bool = True
    echo: bool = False  # the prompt is shown with its answer, so it is served exactly as it came
    min_confidence: float | None = None
    ranked: bool = False
    cache_salt: str = ""
    language: str = ""  # of the edited file, as editors name it
    path: str = ""  # of the edited file. An Infill has its own; this tells the language of any other input.

    # The gateway sets these, never the client.
    arrived: float = field(default_factory=time.monotonic)
    id: str = ""
    traceparent: str = ""
    tenant: str = ""  # from its key
    key_name: str = ""
    scope: Scope = field(default_factory=Scope)
    peer: str = ""
    default_min_confidence: float = 0  # its route's, unless the server or its key has one
    replaces_closers: bool = False  # as in Fit
    prefetches: bool = False  # its plug-in asks what follows a suggestion before that has been accepted
    input_digest: bytes = b""  # of the first input, salted with its owner
    is_repeat: bool = False  # its editor has just sent the same window

    def __post_init__(self) -> None:
        self._input_size = sum(map(_size_of, self.inputs))  # as they were sent; raw prompts are parsed later

    def validate(self, vocabulary_size: int) -> None:
        """Counts are checked before the items, so that a request with too many is refused quickly."""
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)
        check_counts(prompts=len(self.inputs) * self.n, stops=len(self.stop))
        if not self.inputs or [] in self.inputs:
            raise invalid("prompt is an empty list; there is nothing to continue")
        check_size("the length of a stop string", max(map(len, self.stop), default=0), MAX_STOP_CHARACTERS)
        check_size("the length of session", len(self.session), MAX_SESSION_CHARACTERS)
        check_size("the length of cache_salt", len(self.cache_salt), MAX_SALT_CHARACTERS)
        check_size("the length of language", len(self.language), MAX_LANGUAGE_CHARACTERS)
        check_size("the length of path", len(self.path), MAX_PATH_CHARACTERS)
        if self.ranked:
            self._check_ranked()
        check_size("the number of logit_bias entries", len(self.logit_bias) + len(self.text_bias), MAX_LOGIT_BIASES)
        check_size("the length of a text in logit_bias", max(map(len, self.text_bias), default=0), MAX_STOP_CHARACTERS)
        check_size("the length of the prompt in characters", self.size, MAX_PROMPT_CHARACTERS)
        for token in self.logit_bias:
            check_range("a token id in logit_bias", token, 0, vocabulary_size - 1)
        for bias in (*self.logit_bias.values(), *self.text_bias.values()):
            check_range("a bias in logit_bias", bias, -100, 100)
        for given in self.inputs:
            if isinstance(given, MixedPrompt):
                check_tokens([part for part in given.parts if isinstance(part, int)], vocabulary_size)
            elif isinstance(given, list):
                check_tokens(given, vocabulary_size)

    def _check_ranked(self) -> None:
        """The list is in the order of the model's own probabilities, so it cannot honour what would change them."""
        conflicts = {
            "several prompts": len(self.inputs) > 1,
            "logprobs": self.logprobs is not None,
            "echo": self.echo,
            "logit_bias": bool(self.logit_bias or self.text_bias),
            "a penalty": self.sampling(0).penalizes,
        }
        for name, is_asked_for in conflicts.items():
            if is_asked_for:
                raise invalid(f"ranked cannot be combined with {name}")

    @property
    def size(self) -> int:
        """Its characters and token ids together."""
        return len(self.prediction) + sum(map(len, self.text_bias)) + self._input_size

    @property
    def scoped_session(self) -> str:
        return self.scope.session(self.session)

    @property
    def time_allowed_ms(self) -> float | None:
        return min(filter(None, (self.deadline_ms, self.call_deadline_ms)), default=None)

    def seconds_left(self) -> float | None:
        allowed_ms = self.time_allowed_ms
        if allowed_ms is None:
            return None
        return self.arrived + allowed_ms / 1000 - time.monotonic()

    def deadline_error(self) -> RequestError:
        return RequestError(Fault.DEADLINE, f"the deadline of {self.time_allowed_ms:.0f} ms passed")

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def sampling(self, default_temperature: float) -> SamplingParams:
        """Without the seed. Options that cannot matter are left out, so that equal answers have equal options."""
        temperature = default_temperature if self.temperature is None else self.temperature
        filters = SamplingParams(temperature, self.top_p, self.top_k, self.min_p)
        return replace(
            filters if temperature >= _GREEDY_BELOW else SamplingParams(),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            penalty_window=self.penalty_window,
            logit_bias=tuple(sorted(self.logit_bias.items())),
            reports_filtered=self.filtered_logprobs,
        )

    def seeded_sampling(self, default_temperature: float, choice: int) -> SamplingParams:
        """Each choice gets its own seed: a random one, or the client's plus the choice's number."""
        sampling = SamplingParams() if self.ranked else self.sampling(default_temperature)
        if not sampling.temperature:
            return sampling
        seed = secrets.randbits(64) if self.seed is None else (self.seed + choice) % 2**64
        return replace(sampling, seed=seed)


_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, MAX_CHOICES),
    "max_tokens": (0, math.inf),
    "min_indent": (0, 4096),
    "time_limit_ms": (0, math.inf),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "min_confidence": (0, 1),
    "seed": (-(2**63), 2**64 - 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "logprobs": (0, MAX_LOGPROBS),
    "penalty_window": (0, 2**31 - 1),
    "deadline_ms": (0, MAX_DEADLINE_MS),
}


def check_counts(prompts: int = 0, stops: int = 0, files: int = 0) -> None:
    """Front ends call this early, before they do any work for each prompt, stop or file."""
    check_size("the number of prompts times n", prompts, MAX_CHOICES)
    check_size("the number of stop strings", stops, MAX_STOPS)
    check_size("the number of context files", files, MAX_CONTEXT_FILES)


def check_tokens(tokens: Sequence[int], vocabulary_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        check_range("a token id in the prompt", token, 0, vocabulary_size - 1)


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not (low <= value <= high and value != math.inf):  # NaN fails every comparison
        allowed = f"{low} or more" if high == math.inf else f"between {low} and {high}"
        raise invalid(f"{name} must be {allowed}, not {str(value)[:32]}")


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise invalid(f"{what} is {size}, and the limit is {limit}")


def _size_of(given: Input) -> int:
    if isinstance(given, Infill):
        files = sum(len(file.path) + len(file.text) for file in given.files)
        return len(given.prefix) + len(given.suffix) + len(given.path) + files
    if isinstance(given, Chat):
        return sum(len(role) + len(content) + 1 for role, content in given.turns)
    if isinstance(given, MixedPrompt):
        return sum(len(part) + 1 if isinstance(part, str) else 1 for part in given.parts)
    return len(given)
