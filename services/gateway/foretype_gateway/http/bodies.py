"""Request bodies. Unknown fields are ignored and null means absent, as plug-ins send plenty of both."""

import json
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from foretype.errors import invalid
from foretype.messages import Priority
from foretype.text.infill import ContextFile, Infill
from foretype.text.unicode import decode_leniently, mend
from foretype_gateway.request import CompletionRequest, Input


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
    """What every route takes."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: int = 1
    max_tokens: int | None = None
    stop: str | list[str | None] = ""
    ignore_eos: bool = False
    temperature: float | None = None
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    token_healing: bool = True
    prediction: Prediction | str = ""
    priority: Literal["interactive", "standard", "batch"] | None = None
    deadline_ms: float | None = None
    session: str = ""
    anchoring: bool = True

    def request_for(self, inputs: list[Input]) -> CompletionRequest:
        prediction = self.prediction if isinstance(self.prediction, str) else text_of(self.prediction.content)
        return CompletionRequest(
            inputs,
            stop=[self.stop] if isinstance(self.stop, str) else [stop for stop in self.stop if stop],
            prediction=prediction,
            priority=Priority[self.priority.upper()] if self.priority else None,
            **{name: getattr(self, name) for name in _SAME_NAME},
        )


_SAME_NAME = (
    "model", "n", "max_tokens", "ignore_eos", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty",
    "frequency_penalty", "repetition_penalty", "token_healing", "deadline_ms", "session", "anchoring",
)  # fmt: skip

_SomeBody = TypeVar("_SomeBody", bound=Body)


def parse_body(data: bytes, kind: type[_SomeBody]) -> _SomeBody:
    # The standard parser lets NaN and half characters through, so that one can be refused by name and the other mended.
    text = decode_leniently(data).removeprefix("\ufeff")
    try:
        fields = json.loads(text)
        if "\\ud" in text or "\\uD" in text:
            fields = json.loads(mend(json.dumps(fields, ensure_ascii=False)))
    except (ValueError, RecursionError) as error:
        raise invalid(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise invalid("the body must be a JSON object")
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise invalid(str(error).replace("$.", "")[-200:]) from None


def inputs_of(prompt: str | list[Any] | None) -> list[Input]:
    """A string or a list of token ids, or a list of either."""
    if prompt is None:
        raise invalid("prompt is missing")
    if isinstance(prompt, str) or (prompt and _are_token_ids(prompt)):
        return [prompt]
    if all(isinstance(each, str) or _are_token_ids(each) for each in prompt):
        return list(prompt)
    raise invalid("prompt must be a string, a list of token ids, or a list of either")


def as_infill(prefix: Input, suffix: str, files: list[File], path: str) -> Infill:
    if not isinstance(prefix, str):
        raise invalid("suffix and context_files need a prompt of text, not of token ids")
    return Infill(
        prefix, suffix, [ContextFile(file.path or file.filename or "", file.text or "") for file in files], path
    )


def text_of(content: str | list[Part] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if any(part.type != "text" for part in content):
        raise invalid("content may only have parts of type text")
    return "".join(part.text for part in content)


def _are_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)
