"""OpenAI's /v1/completions and /v1/chat/completions."""

from abc import abstractmethod
from collections import defaultdict
from itertools import chain, repeat
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from foretype.protocol.errors import RequestError, invalid
from foretype.text.infill import Infill
from foretype.text.transcript import FinishReason
from foretype_gateway.dispatch.choice import Token
from foretype_gateway.http import tabby
from foretype_gateway.http.adapter import ApiAdapter, Json, entry_json, error_json
from foretype_gateway.http.bodies import ANY_PLUGIN, Body, File, Part, as_infills, inputs_of, parse_body, text_of
from foretype_gateway.request import Chat, CompletionRequest, Input, SamplingOptions
from foretype_gateway.response.chunks import Chunk
from foretype_gateway.response.completion import Completion


class _OpenAiBody(Body, kw_only=True):
    logit_bias: dict[str, float] | Annotated[list[Any], Meta(max_length=0)] = field(default_factory=dict)

    def sampling(self) -> SamplingOptions:
        try:
            logit_bias = {int(token): bias for token, bias in dict(self.logit_bias).items()}
        except ValueError:
            raise invalid("the keys of logit_bias must be token ids") from None
        return replace(super().sampling(), logit_bias=logit_bias)


class _CompletionsBody(_OpenAiBody, kw_only=True):
    prompt: str | list[Any] | None = None
    suffix: str | None = None
    context_files: list[File] = field(default_factory=list)
    logprobs: int | bool | None = None
    echo: bool = False
    segments: tabby.Segments | None = None
    mode: str = ""  # Tabby's


class _Turn(Struct):
    role: str
    content: str | list[Part] | None = None
    tool_calls: Any = None
    function_call: Any = None


class _ChatBody(_OpenAiBody, kw_only=True):
    adds_special_tokens: ClassVar[bool] = False

    messages: list[_Turn]
    logprobs: bool = False
    top_logprobs: int = 0


class _OpenAi(ApiAdapter):
    end_of_stream = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def choice(self, completion: Completion, chunk: Chunk) -> Json: ...

    def whole(self, completion: Completion, chunks: list[Chunk]) -> Json:
        choices = [self.choice(completion, chunk) for chunk in chunks]
        return self._envelope(completion, self.whole_object, choices) | _totals(completion)

    def events(self, completion: Completion, chunk: Chunk) -> list[Json]:
        event = self._envelope(completion, self.chunk_object, [self.choice(completion, chunk)])
        if self.body.stream_options.continuous_usage_stats:
            event["usage"] = _usage(completion)
        return [event]

    def closing_events(self, completion: Completion) -> list[Json]:
        if not self.body.stream_options.include_usage:
            return []
        return [self._envelope(completion, self.chunk_object, []) | _totals(completion)]

    def error_event(self, completion: Completion, error: RequestError) -> Json:
        unfinished = [Chunk(index, "", []) for index in completion.unfinished_indices]
        choices = [self.choice(completion, chunk) | _finish("error") for chunk in unfinished]
        return self._envelope(completion, self.chunk_object, choices) | {"error": error_json(error)}

    def _envelope(self, completion: Completion, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{completion.id}",
            "object": kind,
            "created": completion.created,
            "model": completion.model,
            "system_fingerprint": completion.revision_id,
            "choices": choices,
        }


class Completions(_OpenAi):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    body: _CompletionsBody

    def __init__(self, data: bytes) -> None:
        self.body = parse_body(data, _CompletionsBody)
        self._logprobs = None if self.body.logprobs is None or self.body.logprobs is False else int(self.body.logprobs)
        self._offsets: defaultdict[int, int] = defaultdict(int)  # by choice, in the text that has been sent
        self._echoed: set[int] = set()

    def request(self) -> CompletionRequest:
        body = self.body
        is_tabbys = body.segments is not None and body.prompt is None
        inputs, plugin = (self._tabbys_inputs(), tabby.PLUGIN) if is_tabbys else (self._inputs(), ANY_PLUGIN)
        request = body.request_for(inputs, plugin, self._logprobs, body.echo)
        if request.scores_prompt and any(isinstance(given, Infill) for given in inputs):
            raise invalid("echo with logprobs scores a plain prompt, and cannot have a suffix or context_files")
        return request

    def _inputs(self) -> list[Input]:
        body = self.body
        inputs = inputs_of(body.prompt)
        if body.suffix is None and not body.context_files:
            return inputs
        return as_infills(inputs, body.suffix or "", body.context_files, body.path)

    def _tabbys_inputs(self) -> list[Input]:
        body = self.body
        assert body.segments
        if body.mode not in ("", "standard"):
            raise invalid(f"mode {body.mode[:40]!r} is not supported; only standard is")
        if body.suffix or body.context_files:
            raise invalid("suffix and context_files cannot be combined with segments")
        return [body.segments.infill(body.path)]

    def events(self, completion: Completion, chunk: Chunk) -> list[Json]:
        owes_echo = self.body.echo and chunk.index not in self._echoed
        events = []
        if owes_echo and chunk.finish:  # the echo gets its own event, as the one with the finish reason has no text
            events = super().events(completion, Chunk(chunk.index, "", []))
        return events + super().events(completion, chunk)

    def choice(self, completion: Completion, chunk: Chunk) -> Json:
        if self.body.echo and chunk.index not in self._echoed:
            self._echoed.add(chunk.index)
            chunk = _with_prompt(completion, chunk)
        logprobs = None if self._logprobs is None else self._describe_logprobs(completion, chunk)
        choice = {"index": chunk.index, "text": chunk.text, "logprobs": logprobs}
        return choice | entry_json(chunk) | _finish(chunk.finish)

    def _describe_logprobs(self, completion: Completion, chunk: Chunk) -> Json:
        offsets = []
        for token in chunk.tokens:
            offsets.append(self._offsets[chunk.index])
            self._offsets[chunk.index] += len(token.shown)
        return {
            "tokens": [token.shown for token in chunk.tokens],
            "token_logprobs": [token.logprob.value if token.logprob else None for token in chunk.tokens],
            "top_logprobs": [_likeliest(completion, token) for token in chunk.tokens],
            "text_offset": offsets,
        }


class ChatCompletions(_OpenAi):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: _ChatBody

    def __init__(self, data: bytes) -> None:
        self.body = parse_body(data, _ChatBody)
        self._introduced: set[int] = set()

    def request(self) -> CompletionRequest:
        body = self.body
        if not body.messages:
            raise invalid("messages is empty")
        if any(turn.tool_calls or turn.function_call for turn in body.messages):
            raise invalid("a message with tool_calls or function_call is not supported")
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs needs logprobs to be true")
        turns = [("system" if turn.role == "developer" else turn.role, text_of(turn.content)) for turn in body.messages]
        return body.request_for([Chat(turns)], logprobs=body.top_logprobs if body.logprobs else None)

    def choice(self, completion: Completion, chunk: Chunk) -> Json:
        message = {"content": chunk.text}
        if chunk.index not in self._introduced:
            self._introduced.add(chunk.index)
            message = {"role": "assistant"} | message
        pieces = completion.revision.model.vocabulary.pieces
        entries = [
            _chat_logprob(token.text, token.logprob.value)
            | {"top_logprobs": [_chat_logprob(pieces[other], value) for other, value in token.logprob.alternatives]}
            for token in chunk.tokens
            if token.logprob
        ]
        return {
            "index": chunk.index,
            "delta" if self.body.stream else "message": message,
            "logprobs": {"content": entries} if self.body.logprobs else None,
            **entry_json(chunk),
        } | _finish(chunk.finish)


def _finish(reason: str | None) -> Json:
    """Strict clients take only OpenAI's own reasons. Of those, "length" is the one for an answer that was cut short."""
    if reason in (None, FinishReason.STOP, FinishReason.LENGTH):
        return {"finish_reason": reason}
    return {"finish_reason": FinishReason.LENGTH, "native_finish_reason": reason}


def _with_prompt(completion: Completion, chunk: Chunk) -> Chunk:
    choice = completion.choices[chunk.index]
    tokens = []
    if choice.request.logprobs is not None:
        # The first token has no log-probability, and a request that was cut short may have none at all.
        logprobs = chain([None], choice.prompt_logprobs or repeat(None))
        scored = zip(choice.request.prompt, choice.input.echo, logprobs, strict=False)
        tokens = [Token(token, b"", logprob, 0, 0, text) for token, text, logprob in scored]
    return replace(chunk, text="".join(choice.input.echo) + chunk.text, tokens=tokens + chunk.tokens)


def _likeliest(completion: Completion, token: Token) -> Json | None:
    """The likeliest tokens at this position, and the chosen one, however unlikely it is."""
    if token.logprob is None:
        return None
    model = completion.revision.model
    likeliest: Json = {}
    for other, value in token.logprob.alternatives:
        text = token.shown if other == token.id else model.piece_of(other).decode(errors="replace")
        likeliest.setdefault(text, value)
    return likeliest | {token.shown: token.logprob.value}


def _chat_logprob(piece: bytes, value: float) -> Json:
    return {"token": piece.decode(errors="replace"), "logprob": value, "bytes": list(piece)}


def _totals(completion: Completion) -> Json:
    return {"usage": _usage(completion), "timings": asdict(completion.timings())}


def _usage(completion: Completion) -> Json:
    usage = completion.usage()
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "omitted_tokens": usage.omitted_tokens,
            "cut_for_time_tokens": usage.cut_for_time_tokens,
        },
    }
