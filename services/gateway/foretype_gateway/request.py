"""What a client asked for, whichever protocol brought it. None means that the client left it to the server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct, field

from foretype.protocol.request import Priority
from foretype.text.infill import Infill
from foretype_gateway.workspace.counts import Workspace

# The answer_within_ms of a client that is plainly an editor. It is the longest time that keeps 95% of answers within
# 300 ms under load. A shorter one leaves a large model little time for an excerpt or for words.
LIVE_EDITOR_MS = 250


@dataclass(frozen=True)
class Chat:
    turns: Sequence[tuple[str, str]]  # (role, content)


@dataclass(frozen=True)
class MixedPrompt:
    """One prompt, partly in token ids and partly in text."""

    parts: Sequence[int | str]


Input = str | list[int] | Infill | Chat | MixedPrompt


class SamplingOptions(Struct, frozen=True, kw_only=True):
    temperature: float | None = None
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    penalty_window: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    text_bias: Mapping[str, float] = field(default_factory=dict)  # for each token of these texts
    filtered_logprobs: bool = False  # also report them as they are after temperature and the filters

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class StopOptions(Struct, frozen=True, kw_only=True):
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    min_indent: int = 0
    time_limit_ms: float = 0  # from the first token; it only ends an answer that has a line break
    min_confidence: float | None = None
    min_confidence_is_default: bool = False  # it gives way to the key's setting and the server's
    answer_within_ms: float | None = None  # 0 is off


class PhraseOptions(Struct, frozen=True, kw_only=True):
    """The answers must be phrases of a list: the one with this name, or `guided_choice`."""

    name: str = ""
    guided_choice: Sequence[str] = ()
    typed: str | None = None  # the end of the prompt that they begin with


class PluginTraits(Struct, frozen=True, kw_only=True):
    """What is known of the plug-ins that use a route, and that they cannot say in a request."""

    sends_any_model_name: bool = False  # so where only one model is served, any name means that one
    default_min_confidence: float = 0  # these three apply unless the server or the key has one
    default_answer_within_ms: float = 0
    default_workspace: bool = False
    replaces_closers: bool = False  # it overwrites the brackets and quotes that end the cursor's line
    prefetches: bool = False  # it asks what follows a suggestion before that has been accepted


class CompletionRequest(Struct, frozen=True):
    inputs: Sequence[Input]
    model: str = ""
    n: int = 1
    sampling: SamplingOptions = SamplingOptions()
    ending: StopOptions = StopOptions()
    plugin: PluginTraits = PluginTraits()
    logprobs: int | None = None
    echo: bool = False  # the prompt is shown with its answer, so it is served exactly as it came
    ranked: bool = False
    phrases: PhraseOptions | None = None
    bad_words: Sequence[str] = ()
    token_healing: bool = True
    anchoring: bool = True
    prediction: str = ""
    priority: Priority | None = None
    deadline_ms: float | None = None  # 0 also means no deadline
    session: str = ""
    cache_salt: str = ""
    language: str = ""  # of the edited file, as editors name it
    path: str = ""  # of the edited file. An Infill has its own; this tells the language of any other input.
    workspace: bool | None = None  # whether a workspace's counts are mixed with the model
    stream_workspace: Workspace | None = None  # an editing stream's. Any other request's own text serves as one.

    @property
    def size(self) -> int:
        """Its characters and token ids together."""
        size = len(self.prediction) + sum(map(len, self.sampling.text_bias)) + sum(map(_size_of, self.inputs))
        return size + sum(map(len, self.phrases.guided_choice)) if self.phrases else size

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None


def phrase_options(name: str, guided_choice: Sequence[str], typed: str | None) -> PhraseOptions | None:
    is_asked_for = name or guided_choice or typed
    return PhraseOptions(name=name.strip().lower(), guided_choice=guided_choice, typed=typed) if is_asked_for else None


def _size_of(given: Input) -> int:
    if isinstance(given, Infill):
        size = len(given.prefix) + len(given.suffix) + len(given.path)
        for file in given.files:
            size += len(file.path) + len(file.text)
        return size
    if isinstance(given, Chat):
        return sum(len(role) + len(content) + 1 for role, content in given.turns)
    if isinstance(given, MixedPrompt):
        return sum(len(part) + 1 if isinstance(part, str) else 1 for part in given.parts)
    return len(given)
