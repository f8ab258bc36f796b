"""Ollama's /api/generate, and what its other routes say of a model."""

import sys
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from foretype.protocol.errors import RequestError, invalid
from foretype.text.infill import Infill
from foretype.text.transcript import FinishReason
from foretype_gateway.http.adapter import ApiAdapter, Json
from foretype_gateway.http.bodies import Body, body_of, clamped
from foretype_gateway.http.parsing import convert_fields, read_fields, without_nulls
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.request import Chat, CompletionRequest, Input, SamplingOptions
from foretype_gateway.response.chunks import Chunk
from foretype_gateway.response.completion import Completion

API_VERSION = "0.5.0"  # clients read it to learn which fields they may send
# Continue sends the suffix in its field only if the template names it.
_TEMPLATE = "{{ .Prompt }}{{/* The server lays out .Suffix in the model's own format. */}}"


class _Options(Struct):
    options: dict[str, Any] = msgspec.field(default_factory=dict)


class _GenerateBody(Body, kw_only=True):
    """With its options beside its other fields. Ours may be among those, as Ollama's clients pass on no others."""

    length_names: ClassVar[tuple[str, ...]] = ("num_predict", *Body.length_names)

    stream: bool = True
    prompt: str = ""
    suffix: str | None = None
    system: str = ""
    raw: bool = False
    template: str = ""

    def length(self) -> int | None:
        return sys.maxsize if (self.num_predict or 0) < 0 else super().length()

    def sampling(self) -> SamplingOptions:
        return clamped(super().sampling())


_NEVER_OPTIONS = ("model", "stream", "prompt", "suffix", "system", "raw", "template")


class ShowBody(Struct):
    model: str = ""
    name: str = ""


class Generate(ApiAdapter):
    content_type = "application/x-ndjson"
    body: _GenerateBody

    def __init__(self, data: bytes) -> None:
        fields = read_fields(data)
        options = without_nulls(convert_fields(fields, _Options).options)
        self.body = body_of(fields | {name: options[name] for name in options.keys() - _NEVER_OPTIONS}, _GenerateBody)
        if self.body.raw:
            self.body.suffix = None  # Ollama has no use for it without a template
        self._only_loads = not (self.body.prompt or self.body.suffix or self.body.system)

    def request(self) -> CompletionRequest:
        body = self.body
        if body.template.replace(" ", "") not in ("", "{{.Prompt}}", _TEMPLATE.replace(" ", "")):
            raise invalid("template is not supported; lay the prompt out yourself, and send it with raw")
        if body.raw and body.system:
            raise invalid("system cannot be combined with raw")
        request = body.request_for([self._input()])
        if request.n != 1 or request.ranked or request.phrases:
            raise invalid("this route gives one answer; ask /v1/completions for n, ranked, phrases or guided_choice")
        return replace(request, ending=replace(request.ending, max_tokens=0)) if self._only_loads else request

    def whole(self, completion: Completion, chunks: list[Chunk]) -> Json:
        return self.events(completion, chunks[0])[0]

    def events(self, completion: Completion, chunk: Chunk) -> list[Json]:
        event = {"model": self.body.model or completion.model, "created_at": timestamp(completion.created)}
        return [event | {"response": chunk.text, "done": bool(chunk.finish)} | self._summary(completion, chunk)]

    def error_event(self, completion: Completion, error: RequestError) -> Json:
        return {"error": str(error)}

    def frame(self, event: Json) -> bytes:
        return msgspec.json.encode(event) + b"\n"

    def _input(self) -> Input:
        body = self.body
        if self._only_loads:
            return " "
        # An empty suffix is the end of a file, except beside a system message: some clients always send every field.
        if body.system and not body.suffix:
            return Chat([("system", body.system), ("user", body.prompt)])
        if body.suffix is None:
            return body.prompt
        return Infill(body.prompt, body.suffix, path=body.path, may_be_raw=not body.suffix)

    def _summary(self, completion: Completion, chunk: Chunk) -> Json:
        if not chunk.finish:
            return {}
        if self._only_loads:
            return {"done_reason": "load"}
        usage, timings = completion.usage(), completion.timings()
        return {
            "done_reason": "stop" if chunk.finish is FinishReason.STOP else "length",
            "total_duration": _nanoseconds(timings.total_ms),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "cut_for_time_count": usage.cut_for_time_tokens,
            "prompt_eval_duration": _nanoseconds(timings.prefill_ms),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(timings.decode_ms),
        }


def list_entry(model: ServedModel, revisions: list[str], since: int) -> Json:
    """An entry of /api/tags. Ollama's own command line cuts the digest at 12 digits, and fails on a shorter one."""
    digest = sha256(msgspec.json.encode([model.name, *revisions])).hexdigest()
    return {"name": model.name, "model": model.name, "digest": digest, "size": 0} | _summary_of(model, since)


def describe_model(model: ServedModel, context: int, since: int) -> Json:
    """The reply of /api/show. Clients look for the context under the name of the architecture."""
    family = model.details.family
    return _summary_of(model, since) | {
        "modelfile": "",
        "template": _TEMPLATE,
        "parameters": f"num_ctx {context}",
        "model_info": {"general.architecture": family, "general.name": model.name, f"{family}.context_length": context},
    }


def _summary_of(model: ServedModel, since: int) -> Json:
    details = model.details._asdict() | {"families": [model.details.family], "parent_model": ""}
    return {"modified_at": timestamp(since), "details": details, "capabilities": ["completion", "insert"]}


def timestamp(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _nanoseconds(milliseconds: float) -> int:
    return round(1e6 * milliseconds)
