"""llama-server's /completion and /infill."""

import sys
from typing import Any

from msgspec import field

from foretype.errors import RequestError
from foretype.text.transcript import Finish
from foretype_gateway.choice import Chunk
from foretype_gateway.completion import Completion
from foretype_gateway.http.bodies import Body, File, as_infill, inputs_of, parse_body
from foretype_gateway.http.dialect import Dialect, Json, describe
from foretype_gateway.request import CompletionRequest, Input

_RANDOM_SEEDS = (-1, 2**32 - 1)
_MAX_RESPONSE_FIELDS = 64


class _LlamaBody(Body, kw_only=True):
    prompt: str | list[Any] | None = None
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[File] = field(default_factory=list)
    n_predict: int | None = None
    n_cmpl: int | None = None
    n_indent: int = 0
    t_max_predict_ms: float = 0
    repeat_penalty: float | None = None
    response_fields: list[str] = field(default_factory=list)


class LlamaCompletion(Dialect):
    body: _LlamaBody

    def __init__(self, data: bytes) -> None:
        self.body = parse_body(data, _LlamaBody)

    def inputs(self) -> list[Input]:
        return inputs_of(self.body.prompt)

    def request(self) -> CompletionRequest:
        body = self.body
        request = body.request_for(self.inputs())
        request.model_is_a_hint = True  # llama.vscode names a model of its own, which llama-server ignores
        # On these routes -1 means "no limit", or "any".
        if body.n_predict is not None:
            request.max_tokens = sys.maxsize if body.n_predict == -1 else body.n_predict
        request.seed = None if body.seed in _RANDOM_SEEDS else body.seed
        request.top_k = 0 if body.top_k == -1 else body.top_k
        request.time_limit_ms = 0 if body.t_max_predict_ms == -1 else body.t_max_predict_ms
        request.min_indent = body.n_indent
        request.n = body.n if body.n_cmpl is None else body.n_cmpl
        request.repetition_penalty = body.repetition_penalty if body.repeat_penalty is None else body.repeat_penalty
        return request

    def whole(self, completion: Completion, chunks: list[Chunk]) -> Json | list[Json]:
        results = [self._select(self.event(completion, chunk)) for chunk in chunks]
        return results if len(results) > 1 else results[0]

    def event(self, completion: Completion, chunk: Chunk) -> Json:
        event: Json = {"index": chunk.index, "content": chunk.text, "stop": chunk.finish is not None}
        if chunk.finish is None:
            return event
        choice, timings = completion.choices[chunk.index], completion.timings()
        cached, predicted = choice.cached_tokens or 0, choice.transcript.count
        ended_itself = choice.finish is Finish.STOP and choice.tokens[-1] in choice.request.ending.stop_tokens
        return event | {
            "model": completion.model,
            "stop_type": "eos"
            if ended_itself
            else {Finish.STOP: "word", Finish.LENGTH: "limit"}.get(chunk.finish, "none"),
            "truncated": False,  # there it means that the answer overran the context, which cannot happen here
            "generation_settings": {"n_ctx": completion.context},
            "tokens_evaluated": choice.prompt_tokens,
            "tokens_predicted": predicted,
            "tokens_cached": cached,
            "tokens_omitted": choice.omitted_tokens,
            "timings": {"cache_n": cached}
            | _rates("prompt", choice.prompt_tokens - cached, timings.prefill_ms)
            | _rates("predicted", predicted, timings.decode_ms),
        }

    def error_event(self, completion: Completion, error: RequestError) -> Json:
        return {"content": "", "stop": True, "error": describe(error)}

    def _select(self, result: Json) -> Json:
        """response_fields asks for flat keys such as "timings/prompt_n"."""
        flat = result | {f"timings/{name}": value for name, value in result["timings"].items()}
        selected = {name: flat[name] for name in self.body.response_fields[:_MAX_RESPONSE_FIELDS] if name in flat}
        return selected or result


class LlamaInfill(LlamaCompletion):
    def inputs(self) -> list[Input]:
        body = self.body
        line = as_infill(body.prompt or "", "", [], "").prefix  # the current line comes apart from the lines above
        return [as_infill(body.input_prefix + line, body.input_suffix, body.input_extra, "")]


def _rates(stage: str, tokens: int, ms: float) -> Json:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": float(ms),
        f"{stage}_per_token_ms": ms / tokens if tokens else 0.0,
        f"{stage}_per_second": 1000 * tokens / ms if ms else 0.0,
    }
