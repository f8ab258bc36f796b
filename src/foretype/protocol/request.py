"""What a request asks for and what its answer is made of, whichever message carries them."""

from enum import IntEnum, StrEnum

from msgspec import Struct, field

MAX_LOGPROBS = 20  # alternatives for each token
MAX_LOGIT_BIASES = 300
MAX_ANSWER_WITHIN_MS = 3_600_000
MAX_GIVEN_PHRASES = 256  # in a request
MAX_PHRASE_BYTES = 512
WORD_TOKENS = 8  # that an entry of a ranked list may take beyond `max_tokens`, to finish its last word


class Priority(IntEnum):
    INTERACTIVE = 0
    STANDARD = 1
    BATCH = 2

    @property
    def label(self) -> str:
        return self.name.lower()


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    penalty_window: int = 0  # if set, all penalties count just this many of the latest tokens, the prompt's too
    logit_bias: tuple[tuple[int, float], ...] = ()
    reports_filtered: bool = False  # log-probabilities also come as they are after all of the above

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Fit(Struct, frozen=True, omit_defaults=True):
    """Cuts a suggestion where it becomes unlikely, or stops fitting the text around the cursor."""

    min_confidence: float
    before: str = ""  # the line above, and the cursor's line up to the cursor
    rest_of_line: str = ""
    line_below: str = ""  # the next that is not blank
    replaces_closers: bool = False  # the plug-in hides the brackets and quotes that end the line, and overwrites them
    syntax: str = ""  # a key of text.syntax.SYNTAXES
    opened_above: str = ""  # the opener of the string or comment in which the cursor's line begins
    closed_below: str = ""  # with `replaces_closers`: the closer of one in which the next line begins


class StopConditions(Struct, frozen=True, omit_defaults=True):
    """When an answer is over."""

    max_tokens: int  # of new text; tokens that only spell the healed tail again are free
    room: int  # the most tokens of any kind
    stops: tuple[bytes, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    min_indent: int = 0  # a new line that is indented less ends the answer
    fit: Fit | None = None

    @property
    def min_confidence(self) -> float:
        return self.fit.min_confidence if self.fit else 0.0


class Phrases(Struct, frozen=True, omit_defaults=True):
    """The only texts that may follow the prompt, which ends where they begin."""

    name: str = ""  # of a list that the decode workers have
    typed: str = ""  # what each of its phrases must begin with, apart from case and accents
    after_space: bool = False  # each phrase is spelled with a space before it, which the prompt then lacks
    given: tuple[tuple[int, ...], ...] = ()  # without a name: those that came with the request and begin so


class RankedList(Struct, frozen=True, omit_defaults=True):
    """Asks for the likeliest distinct completions, in place of one answer."""

    count: int
    least_probability: float = 0.0
    before: str = ""  # the end of the text that the entries follow
    blocked: tuple[str, ...] = ()  # lists of words that no entry may hold, each with one a line
    phrases: Phrases | None = None


class Logprob(Struct, array_like=True, omit_defaults=True):
    value: float
    alternatives: list[tuple[int, float]]
    filtered: "Logprob | None" = None
    by_prefix: list[float] = field(default_factory=list)  # given the token's first byte, its first two, and so on

    def given(self, typed: int) -> float:
        """The log-probability, given that this many of the token's bytes have been typed."""
        return self.by_prefix[min(typed, len(self.by_prefix)) - 1] if typed and self.by_prefix else self.value


class Ranked(Struct, array_like=True):
    tokens: list[int]
    probability: float
    is_phrase: bool = False  # its tokens spell one of the request's Phrases whole


class Outcome(StrEnum):
    SHOWN = "shown"
    ACCEPTED = "accepted"
    DISMISSED = "dismissed"
