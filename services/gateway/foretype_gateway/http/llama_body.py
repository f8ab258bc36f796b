"""What llama-server's request fields mean here."""

import sys
from typing import Any

from msgspec import Struct, field

from foretype.protocol.errors import invalid
from foretype_gateway.http.bodies import Body, are_token_ids
from foretype_gateway.request import CompletionRequest, Input, MixedPrompt

_RANDOM_SEEDS = (-1, 2**32 - 1)
_NEVER = -100  # the bias that `false` stands for
# Fields that would change the answer and are not supported, each with the test for a value that turns it on.
_UNSUPPORTED = {
    "dynatemp_range": lambda value: value > 0,
    "typical_p": lambda value: value < 1,
    "top_n_sigma": lambda value: value > 0,
    "adaptive_target": lambda value: value >= 0,
    "dry_multiplier": bool,
    "xtc_probability": bool,
    "mirostat": bool,
    "min_keep": lambda value: value > 1,
    "grammar": bool,
    "json_schema": lambda _: True,
    "lora": bool,
}


class Extra(Struct):
    text: str
    filename: str | None = None


class LlamaBody(Body, kw_only=True):
    prompt: str | list[Any] | dict[str, Any] | None = None
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[Extra] = field(default_factory=list)
    n_predict: int | None = None
    n_cmpl: int | None = None
    n_indent: int = 0
    n_probs: int = 0
    post_sampling_probs: bool = False
    t_max_predict_ms: float = 0
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    logit_bias: list[tuple[int | str, float | bool]] | dict[str, float | bool] = field(default_factory=list)
    samplers: list[str] | str | None = None
    return_tokens: bool = False
    timings_per_token: bool = False
    response_fields: list[str] = field(default_factory=list)

    dynatemp_range: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    adaptive_target: float | None = None
    dry_multiplier: float | None = None
    xtc_probability: float | None = None
    mirostat: int | None = None
    min_keep: int | None = None
    grammar: str | None = None
    json_schema: Any = None
    lora: list[Any] | None = None

    def llama_request_for(self, inputs: list[Input]) -> CompletionRequest:
        for name, is_on in _UNSUPPORTED.items():
            if (value := getattr(self, name)) is not None and is_on(value):
                raise invalid(f"{name} is not supported; leave it out")
        request = self.request_for(inputs)
        request.model_is_a_hint = True  # llama.vscode names a model of its own, which llama-server ignores
        # On these routes a negative number means "no limit", "any", or for the temperature, "greedy".
        if self.n_predict is not None:
            request.max_tokens = sys.maxsize if self.n_predict in (-1, -2) else self.n_predict
        request.seed = None if self.seed in _RANDOM_SEEDS else self.seed
        request.top_k = max(self.top_k, 0)
        request.temperature = None if self.temperature is None else max(self.temperature, 0)
        request.time_limit_ms = max(self.t_max_predict_ms, 0)
        request.min_indent = self.n_indent
        request.n = self.n if self.n_cmpl is None else self.n_cmpl
        request.repetition_penalty = self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty
        request.penalty_window = max(self.repeat_last_n, 0)
        if self.n_probs > 0:
            request.logprobs = self.n_probs
            request.filtered_logprobs = self.post_sampling_probs
        self._add_biases(request)
        self._turn_off_unused_samplers(request)
        return request

    def prompts(self) -> list[Input]:
        """A list with a token id in it is one prompt. Any other list is several."""
        if self.prompt is None:
            raise invalid("prompt is missing")
        if isinstance(self.prompt, list) and int not in set(map(type, self.prompt)):
            return [_one_prompt(each) for each in self.prompt]
        return [_one_prompt(self.prompt)]

    def _add_biases(self, request: CompletionRequest) -> None:
        pairs = self.logit_bias
        if isinstance(pairs, dict):
            pairs = [(int(key) if key.isdecimal() and len(key) < 10 else key, bias) for key, bias in pairs.items()]
        for target, given in pairs:
            if given is not True:
                bias = _NEVER if given is False else min(max(given, -100), 100)
                if isinstance(target, int):
                    request.logit_bias[target] = bias
                else:
                    request.text_bias[target] = bias

    def _turn_off_unused_samplers(self, request: CompletionRequest) -> None:
        def is_used(name: str, letter: str) -> bool:
            if isinstance(self.samplers, str):
                return letter in self.samplers
            return self.samplers is None or name in (each.replace("-", "_") for each in self.samplers)

        if not is_used("top_k", "k"):
            request.top_k = 0
        if not is_used("top_p", "p"):
            request.top_p = 1
        if not is_used("min_p", "m"):
            request.min_p = 0
        if request.temperature and not is_used("temperature", "t"):
            request.temperature = 1
        if self.repeat_last_n == 0 or not is_used("penalties", "e"):
            request.repetition_penalty = 1
            request.presence_penalty = 0
            request.frequency_penalty = 0


def _one_prompt(given: Any) -> Input:
    if isinstance(given, dict):
        if given.get("multimodal_data"):
            raise invalid("multimodal_data is not supported")
        given = given.get("prompt_string")
    if isinstance(given, str) or are_token_ids(given):
        return given  # type: ignore[no-any-return]
    if isinstance(given, list) and set(map(type, given)) <= {int, str}:
        return MixedPrompt(given)
    raise invalid("prompt must be a string, a list of token ids and strings, an object with prompt_string, or a list")
