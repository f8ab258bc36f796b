"""The fields that every completion route takes, under the names that any of the APIs has for them."""

import sys
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from foretype.protocol.errors import invalid
from foretype.protocol.request import MAX_ANSWER_WITHIN_MS, Priority
from foretype.text.infill import ContextFile, Infill
from foretype_gateway.http.parsing import convert_fields, read_fields
from foretype_gateway.http.unsupported import refuse_unsupported
from foretype_gateway.request import (
    CompletionRequest,
    Input,
    PluginTraits,
    SamplingOptions,
    StopOptions,
    phrase_options,
)
from foretype_gateway.validation import check_counts

ANY_PLUGIN = PluginTraits()


class File(Struct):
    text: str | None = None
    path: str | None = None
    filename: str | None = None  # llama-server's word


class Part(Struct):
    type: str = "text"
    text: str = ""


class Prediction(Struct):
    content: str | list[Part] | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Struct, kw_only=True):
    # The names for the answer's length. Where several are sent, the first of these counts.
    length_names: ClassVar[tuple[str, ...]] = ("max_completion_tokens", "max_tokens", "n_predict", "num_predict")
    adds_special_tokens: ClassVar[bool] = True  # such as BOS. A chat's template writes them itself.

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: int = 1
    n_cmpl: int | None = None
    best_of: int = 1
    add_special_tokens: bool | None = None

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    num_predict: int | None = None
    stop: str | list[str | None] = msgspec.field(default_factory=list)
    ignore_eos: bool = False
    n_indent: int = 0
    t_max_predict_ms: float = 0
    t_max_prompt_ms: float = 0

    temperature: float | None = None
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    samplers: list[str] | str | None = None

    token_healing: bool = True
    prediction: Prediction | str = ""
    priority: Literal["interactive", "standard", "batch", 0] = 0  # vLLM's priorities are numbers, 0 by default
    deadline_ms: float | None = None
    session: str = ""
    anchoring: bool = True
    min_confidence: float | None = None
    answer_within_ms: float | None = None
    workspace: bool | None = None
    ranked: bool = False
    phrases: str = ""
    guided_choice: list[str] = msgspec.field(default_factory=list)
    typed: str | None = None
    bad_words: list[str] = msgspec.field(default_factory=list)
    cache_salt: str = ""
    language: str = ""
    path: str = ""

    def request_for(
        self, inputs: list[Input], plugin: PluginTraits = ANY_PLUGIN, logprobs: int | None = None, echo: bool = False
    ) -> CompletionRequest:
        n = self.n if self.n_cmpl is None else self.n_cmpl
        if self.best_of not in (1, n):
            raise invalid("best_of is not supported, unless it equals n")
        if self.add_special_tokens not in (None, self.adds_special_tokens) and not all(map(are_token_ids, inputs)):
            raise invalid("add_special_tokens cannot be changed; leave it out, or send a prompt of token ids")
        if self.t_max_prompt_ms > 0:  # only editors' plug-ins send it
            plugin = replace(plugin, default_answer_within_ms=min(self.t_max_prompt_ms, MAX_ANSWER_WITHIN_MS))
        return CompletionRequest(
            inputs,
            model=self.model,
            n=n,
            sampling=self.sampling(),
            ending=StopOptions(
                max_tokens=self.length(),
                stop=[stop or "" for stop in self.stop] if isinstance(self.stop, list) else [self.stop],
                ignore_eos=self.ignore_eos,
                min_indent=self.n_indent,
                time_limit_ms=max(self.t_max_predict_ms, 0),
                min_confidence=self.min_confidence,
                answer_within_ms=self.answer_within_ms,
            ),
            plugin=plugin,
            logprobs=logprobs,
            echo=echo,
            ranked=self.ranked,
            phrases=phrase_options(self.phrases, self.guided_choice, self.typed),
            bad_words=self.bad_words,
            token_healing=self.token_healing,
            anchoring=self.anchoring,
            prediction=self.prediction if isinstance(self.prediction, str) else text_of(self.prediction.content),
            priority=Priority[self.priority.upper()] if self.priority else None,
            deadline_ms=self.deadline_ms,
            session=self.session,
            cache_salt=self.cache_salt,
            language=self.language,
            path=self.path,
            workspace=self.workspace,
        )

    def length(self) -> int | None:
        for name in self.length_names:
            if (length := getattr(self, name)) is not None:
                return sys.maxsize if length in _NO_LIMIT else int(length)
        return None

    def sampling(self) -> SamplingOptions:
        options = SamplingOptions(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=0 if self.top_k == -1 else self.top_k,
            min_p=self.min_p,
            seed=None if self.seed == -1 else self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty or 1,
            penalty_window=max(self.repeat_last_n, 0),
        )
        if self.repeat_last_n == 0:
            options = _without_penalties(options)
        return options if self.samplers is None else _with_only(self.samplers, options)


_SomeBody = TypeVar("_SomeBody", bound=Body)
_NO_LIMIT = (-1, -2)  # to llama-server and Ollama, the second means "until the context is full"


def parse_body(data: bytes, kind: type[_SomeBody]) -> _SomeBody:
    return body_of(read_fields(data), kind)


def body_of(fields: dict[str, Any], kind: type[_SomeBody]) -> _SomeBody:
    refuse_unsupported(fields, honoured=kind.__struct_fields__)
    return convert_fields(fields, kind)


def clamped(options: SamplingOptions) -> SamplingOptions:
    """llama-server and Ollama take the nearest value that has a meaning, where OpenAI refuses one that has none."""
    return replace(
        options,
        temperature=None if options.temperature is None else max(options.temperature, 0),
        top_k=max(options.top_k, 0),
        top_p=min(max(options.top_p, 0), 1),
        min_p=min(max(options.min_p, 0), 1),
    )


def _with_only(samplers: list[str] | str, options: SamplingOptions) -> SamplingOptions:
    """Turns off those that llama-server's `samplers` leaves out. It has their names, or a letter for each."""

    def is_used(letter: str, *names: str) -> bool:
        if isinstance(samplers, str):
            return letter in samplers
        return any(each.replace("-", "_") in names for each in samplers)

    keeps_temperature = is_used("t", "temperature", "temp") or not (options.temperature or 0) > 0
    return replace(
        options if is_used("e", "penalties") else _without_penalties(options),
        temperature=options.temperature if keeps_temperature else 1,
        top_k=options.top_k if is_used("k", "top_k") else 0,
        top_p=options.top_p if is_used("p", "top_p", "nucleus") else 1,
        min_p=options.min_p if is_used("m", "min_p") else 0,
    )


def _without_penalties(options: SamplingOptions) -> SamplingOptions:
    return replace(options, repetition_penalty=1, presence_penalty=0, frequency_penalty=0)


def inputs_of(prompt: str | list[Any] | None) -> list[Input]:
    """A string or a list of token ids, or a list of either."""
    if prompt is None:
        raise invalid("prompt is missing")
    if isinstance(prompt, str) or (prompt and are_token_ids(prompt)):
        return [prompt]
    if all(isinstance(each, str) or are_token_ids(each) for each in prompt):
        return list(prompt)
    raise invalid("prompt must be a string, a list of token ids, or a list of either")


def as_infills(prefixes: list[Input], suffix: str, files: list[File], path: str) -> list[Input]:
    check_counts(prompts=len(prefixes), files=len(files))
    texts = [prefix for prefix in prefixes if isinstance(prefix, str)]
    if len(texts) < len(prefixes):
        raise invalid("suffix and context_files need a prompt of text, not of token ids")
    others = [ContextFile(file.path or file.filename or "", file.text or "") for file in files]
    return [Infill(text, suffix, others, path) for text in texts]


def text_of(content: str | list[Part] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if any(part.type != "text" for part in content):
        raise invalid("content may only have parts of type text")
    return "".join(part.text for part in content)


def are_token_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}
