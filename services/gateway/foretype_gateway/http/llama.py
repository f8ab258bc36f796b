"""llama-server's /completion and /infill."""

import math

from msgspec.structs import replace

from foretype.protocol.errors import RequestError
from foretype.protocol.request import SamplingParams
from foretype.text.transcript import FinishReason
from foretype_gateway.dispatch.choice import Choice, Token
from foretype_gateway.http.adapter import ApiAdapter, Json, entry_json, error_json
from foretype_gateway.http.bodies import File, as_infills, parse_body
from foretype_gateway.http.llama_body import ANY_SEED, InfillBody, LlamaBody
from foretype_gateway.request import CompletionRequest, Input, PluginTraits
from foretype_gateway.response.chunks import Chunk
from foretype_gateway.response.completion import Completion

_MAX_RESPONSE_FIELDS = 64


class LlamaCompletion(ApiAdapter):
    plugin = PluginTraits(
        sends_any_model_name=True
    )  # llama.vscode names a model of its own, which llama-server ignores
    body: LlamaBody

    def __init__(self, data: bytes) -> None:
        self.body = parse_body(data, LlamaBody)

    def inputs(self) -> list[Input]:
        return self.body.prompts()

    def request(self) -> CompletionRequest:
        body = self.body
        return body.request_for(self.inputs(), self.plugin, body.alternatives if body.wants_probabilities else None)

    def whole(self, completion: Completion, chunks: list[Chunk]) -> Json | list[Json]:
        results = [self._select(self._event(completion, chunk)) for chunk in chunks]
        return results if len(results) > 1 else results[0]

    def events(self, completion: Completion, chunk: Chunk) -> list[Json]:
        # Clients that ask for probabilities expect those of one token in each event.
        by_token = self.body.wants_probabilities and not chunk.finish
        if by_token and "".join(token.shown for token in chunk.tokens) == chunk.text:
            return [self._event(completion, replace(chunk, text=token.shown, tokens=[token])) for token in chunk.tokens]
        return [self._event(completion, chunk)]

    def error_event(self, completion: Completion, error: RequestError) -> Json:
        return {"content": "", "stop": True, "error": error_json(error)}

    def _event(self, completion: Completion, chunk: Chunk) -> Json:
        body = self.body
        choice = completion.choices[chunk.index]
        tokens = [token.id for token in chunk.tokens] if body.stream or body.return_tokens else []
        event: Json = {"index": chunk.index, "content": chunk.text, "tokens": tokens, "stop": chunk.finish is not None}
        if body.wants_probabilities:
            event["completion_probabilities"] = [self._probabilities(choice, token) for token in chunk.tokens]
        if chunk.finish or body.timings_per_token:
            event["timings"] = _timings(completion, choice)
        if chunk.finish:
            event |= self._summary(completion, choice, chunk.finish) | entry_json(chunk)
        return event

    def _summary(self, completion: Completion, choice: Choice, finish: FinishReason) -> Json:
        request = choice.request
        fields = self.body.response_fields
        settings = sampling_settings(request.sampling, request.ending.max_tokens, self.body.seed)
        summary = {
            "model": completion.model,
            "stop_type": _stop_type(choice, finish),
            "stopping_word": choice.transcript.stop.decode(),
            "has_new_line": b"\n" in choice.transcript.text,
            "truncated": False,  # llama-server's flag for an answer that overran the context, which none does here
            "generation_settings": settings | {"n_ctx": completion.revision.context, "model": completion.model},
            "tokens_evaluated": choice.prompt_tokens,
            "tokens_predicted": choice.transcript.count,
            "tokens_cached": choice.cached_tokens or 0,
            "tokens_omitted": choice.omitted_tokens,
            "tokens_cut_for_time": completion.prepared.timing.cut_tokens,
        }
        if not fields or "prompt" in fields:
            spelled = choice.model.spell_with_control_tokens(request.prompt) + request.tail
            summary["prompt"] = spelled.decode(errors="replace")
        return summary

    def _probabilities(self, choice: Choice, token: Token) -> Json:
        assert token.logprob
        logprob = token.logprob.filtered or token.logprob
        name = "prob" if token.logprob.filtered else "logprob"

        def entry(token_id: int, piece: bytes, value: float) -> Json:
            described = {"id": token_id, "token": piece.decode(errors="replace"), "bytes": list(piece)}
            return described | {name: math.exp(value) if name == "prob" else value}

        others = [entry(other, choice.model.piece_of(other), value) for other, value in logprob.alternatives]
        return entry(token.id, token.text, logprob.value) | {f"top_{name}s": others}

    def _select(self, result: Json) -> Json:
        """response_fields asks for flat keys such as "timings/prompt_n"."""
        flat = result | {
            f"{group}/{name}": value
            for group in ("timings", "generation_settings")
            for name, value in result[group].items()
        }
        selected = {name: flat[name] for name in self.body.response_fields[:_MAX_RESPONSE_FIELDS] if name in flat}
        return selected or result


class LlamaInfill(LlamaCompletion):
    plugin = PluginTraits(sends_any_model_name=True, prefetches=True)  # as llama.vim and llama.vscode do
    body: InfillBody

    def __init__(self, data: bytes) -> None:
        self.body = parse_body(data, InfillBody)

    def inputs(self) -> list[Input]:
        body = self.body
        line = body.prompt or ""  # the current line is sent separately from the lines above it
        files = [File(extra.text, extra.filename) for extra in body.input_extra]
        prefix: Input = body.input_prefix + line if isinstance(line, str) else []  # as_infills refuses the list
        return as_infills([prefix], body.input_suffix, files, body.path)


def sampling_settings(sampling: SamplingParams, max_tokens: int, seed: int | None = None) -> Json:
    """The sampling options in force, under llama-server's names."""
    return {
        "n_predict": max_tokens,
        "seed": ANY_SEED if seed in (None, -1) else seed,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": sampling.penalty_window or -1,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }


def _stop_type(choice: Choice, finish: FinishReason) -> str:
    if finish is FinishReason.STOP:
        return "eos" if set(choice.tokens[-1:]) & set(choice.request.ending.stop_tokens) else "word"
    return "limit" if finish is FinishReason.LENGTH else "none"


def _timings(completion: Completion, choice: Choice) -> Json:
    timings = completion.timings()
    cached = choice.cached_tokens or 0
    prompt = _rates("prompt", choice.prompt_tokens - cached, timings.prefill_ms)
    return {"cache_n": cached} | prompt | _rates("predicted", choice.transcript.count, timings.decode_ms)


def _rates(stage: str, tokens: int, ms: float) -> Json:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": float(ms),
        f"{stage}_per_token_ms": ms / tokens if tokens else 0.0,
        f"{stage}_per_second": 1000 * tokens / ms if ms else 0.0,
    }
