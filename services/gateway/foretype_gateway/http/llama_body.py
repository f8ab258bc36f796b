"""What llama-server's request fields mean here."""

from typing import Any, ClassVar

from msgspec import Struct, field
from msgspec.structs import replace

from foretype.protocol.errors import invalid
from foretype_gateway.http.bodies import Body, are_token_ids, clamped
from foretype_gateway.request import Input, MixedPrompt, SamplingOptions

ANY_SEED = 2**32 - 1
_NEVER = -100  # the bias that `false` stands for


class Extra(Struct):
    text: str
    filename: str | None = None


class LlamaBody(Body, kw_only=True):
    length_names: ClassVar[tuple[str, ...]] = ("n_predict", *Body.length_names)

    prompt: str | list[Any] | dict[str, Any] | None = None
    n_probs: int | None = None
    logprobs: int | bool = 0  # another name for n_probs
    post_sampling_probs: bool = False
    logit_bias: list[tuple[int | str, float | bool]] | dict[str, float | bool] = field(default_factory=list)
    return_tokens: bool = False
    timings_per_token: bool = False
    response_fields: list[str] = field(default_factory=list)

    @property
    def wants_probabilities(self) -> bool:
        return self.alternatives > 0

    @property
    def alternatives(self) -> int:
        return int(self.logprobs) if self.n_probs is None else self.n_probs

    def sampling(self) -> SamplingOptions:
        options = clamped(super().sampling())
        by_token, by_text = self._biases()
        return replace(
            options,
            seed=None if self.seed == ANY_SEED else options.seed,
            logit_bias=by_token,
            text_bias=by_text,
            filtered_logprobs=self.post_sampling_probs and self.wants_probabilities,
        )

    def prompts(self) -> list[Input]:
        """A list with a token id in it is one prompt. Any other list is several."""
        if self.prompt is None:
            raise invalid("prompt is missing")
        if isinstance(self.prompt, list) and int not in set(map(type, self.prompt)):
            return [_one_prompt(each) for each in self.prompt]
        return [_one_prompt(self.prompt)]

    def _biases(self) -> tuple[dict[int, float], dict[str, float]]:
        by_token: dict[int, float] = {}
        by_text: dict[str, float] = {}
        pairs = self.logit_bias
        if isinstance(pairs, dict):
            pairs = [(int(key) if key.isdecimal() and len(key) < 10 else key, bias) for key, bias in pairs.items()]
        for target, given in pairs:
            if given is not True:
                bias = _NEVER if given is False else min(max(given, -100), 100)
                if isinstance(target, int):
                    by_token[target] = bias
                else:
                    by_text[target] = bias
        return by_token, by_text


class InfillBody(LlamaBody, kw_only=True):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[Extra] = field(default_factory=list)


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
