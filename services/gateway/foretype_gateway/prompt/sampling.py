"""Turns a request's sampling options into the parameters that a worker gets."""

import secrets

from msgspec.structs import replace

from foretype.protocol.request import MAX_LOGIT_BIASES, SamplingParams
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.request import SamplingOptions
from foretype_gateway.validation import check_size

_GREEDY_BELOW = 1e-4


def sampling_params(options: SamplingOptions, model: ServedModel, default_temperature: float) -> SamplingParams:
    """Without the seed. Options that cannot matter are left out, so that equal answers have equal parameters."""
    temperature = default_temperature if options.temperature is None else options.temperature
    filters = (temperature, options.top_p, options.top_k, options.min_p)
    return replace(
        SamplingParams(*filters) if temperature >= _GREEDY_BELOW else SamplingParams(),
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=options.repetition_penalty,
        penalty_window=options.penalty_window,
        logit_bias=_biases(options, model) if options.logit_bias or options.text_bias else (),
        reports_filtered=options.filtered_logprobs,
    )


def with_seed(sampling: SamplingParams, seed: int | None, choice: int) -> SamplingParams:
    """Each choice gets its own: a random one, or the client's plus the choice's number."""
    if not sampling.temperature:
        return sampling
    return replace(sampling, seed=secrets.randbits(64) if seed is None else (seed + choice) % 2**64)


def _biases(options: SamplingOptions, model: ServedModel) -> tuple[tuple[int, float], ...]:
    biases = dict(options.logit_bias)
    for text, bias in options.text_bias.items():
        biases |= dict.fromkeys(model.guess_tokens(text.encode()), bias)
    check_size("the number of tokens in logit_bias", len(biases), MAX_LOGIT_BIASES)
    return tuple(sorted(biases.items()))
