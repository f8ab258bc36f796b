"""Chooses a token from a row of logits.

Sampling is Gumbel-max with noise keyed by seed, position and token, so it has no state that batching, drafts or
failover could disturb. Filters look at the whole distribution and the healing mask comes last. A row therefore ranks
tokens the same way under any mask, and a token that won still wins under a narrower one: type-through relies on that.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretype.kernels.prefixes import PrefixIndex
from foretype.protocol.request import Logprob, SamplingParams

Logits = NDArray[np.float32]
TokenIds = NDArray[np.int64]
History = Sequence[int] | TokenIds

HOPELESS = -24.0  # the log of a probability, relative to the best, that is not worth drawing noise for
_SELECTION_STRIDE = 16


class SampleRequest(NamedTuple):
    """How to choose from one row."""

    sampling: SamplingParams
    tokens: History  # all that come before the one to choose
    prompt_length: int
    allowed: TokenIds | None  # the healing mask
    alternatives: int | None  # how many to report with its log-probability; None for no log-probability
    ranks_allowed: bool = False  # the alternatives are the likeliest of `allowed`, and not of all tokens
    prefixes: PrefixIndex | None = None  # to report the log-probability by prefix too


class Sample(NamedTuple):
    token: int
    logprob: Logprob | None


def sample(logits: Logits, request: SampleRequest) -> Sample:
    token = choose(logits, request.sampling, request.tokens, request.prompt_length, request.allowed)
    if request.alternatives is None:
        return Sample(token, None)
    reported = logprob(logits, token, request.alternatives, request.allowed if request.ranks_allowed else None)
    if request.prefixes:
        reported.by_prefix = request.prefixes.logprobs(logits, token)
    if request.sampling.reports_filtered:
        reported.filtered = _filtered_logprob(logits, token, request)
    return Sample(token, reported)


def choose(
    logits: Logits, sampling: SamplingParams, tokens: History, prompt_length: int, allowed: TokenIds | None
) -> int:
    """The token to follow `tokens`."""
    logits = _adjust(logits, sampling, tokens, prompt_length)
    if sampling.temperature:
        scores = (logits - logits.max()) / np.float32(sampling.temperature)
        if len(candidates := _candidates(scores, sampling, allowed)):
            return int(candidates[np.argmax(scores[candidates] + _noise(sampling.seed, len(tokens), candidates))])
    return int(logits.argmax() if allowed is None else allowed[logits[allowed].argmax()])


def logprob(logits: Logits, token: int, alternatives: int, among: TokenIds | None = None) -> Logprob:
    """From the model's own distribution, before temperature, penalties and healing."""
    shifted = logits - logits.max()
    log_total = math.log(np.exp(shifted).sum())
    best = highest(logits, alternatives) if among is None else among[highest(logits[among], alternatives)]
    pairs = zip(best.tolist(), (shifted[best] - log_total).tolist(), strict=True)
    return Logprob(float(shifted[token] - log_total), list(pairs))


def highest(logits: Logits, count: int) -> TokenIds:
    """The indexes of the `count` highest, in order. The lowest index wins a tie."""
    if not count:
        return np.empty(0, np.int64)
    # A floor taken from a part of the row lets enough through, for far less than selecting from all of it.
    part = logits[::_SELECTION_STRIDE]
    floor = np.partition(part, -count)[-count] if len(part) >= count else -np.inf
    passed = np.flatnonzero(logits >= floor)
    return passed[np.argsort(-logits[passed], kind="stable")[:count]]


def _filtered_logprob(logits: Logits, token: int, request: SampleRequest) -> Logprob:
    """From the distribution that the token was drawn from. Tokens that could not be drawn are left out."""
    sampling, scores = request.sampling, np.full_like(logits, -np.inf)
    scores[token] = 0
    if sampling.temperature:
        adjusted = _adjust(logits, sampling, request.tokens, request.prompt_length)
        tempered = (adjusted - adjusted.max()) / np.float32(sampling.temperature)
        if len(candidates := _candidates(tempered, sampling, request.allowed)):
            scores[candidates] = tempered[candidates]
    whole = logprob(scores, token, request.alternatives or 0)
    return Logprob(whole.value, [pair for pair in whole.alternatives if pair[1] > -math.inf])


def _penalized(sampling: SamplingParams, tokens: History, prompt_length: int) -> tuple[History, History]:
    """The tokens that the repetition penalty counts, and those that the presence and frequency penalties count."""
    if sampling.penalty_window:
        return (tokens[-sampling.penalty_window :],) * 2
    return tokens, tokens[prompt_length:]


def _candidates(scores: Logits, sampling: SamplingParams, allowed: TokenIds | None) -> TokenIds:
    floor = _floor(scores, sampling)
    return np.flatnonzero(scores >= floor) if allowed is None else allowed[scores[allowed] >= floor]


def _adjust(logits: Logits, sampling: SamplingParams, tokens: History, prompt_length: int) -> Logits:
    if not (sampling.penalizes or sampling.logit_bias):
        return logits
    logits = logits.copy()
    repeated, counted = _penalized(sampling, tokens, prompt_length)
    if sampling.repetition_penalty != 1:
        seen = np.array(repeated)
        values = logits[seen]
        logits[seen] = np.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:  # without a penalty, a slot is not given its history
        for token, count in Counter(np.asarray(counted).tolist()).items():
            logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    return logits


def _floor(scores: Logits, sampling: SamplingParams) -> float:
    """The lowest score that top-k, then top-p, and min-p let through."""
    floor = HOPELESS
    if sampling.top_k or sampling.top_p < 1:
        ranked = np.sort(scores[scores >= floor])[::-1][: sampling.top_k or None]
        if len(ranked):
            mass = np.cumsum(np.exp(ranked), dtype=np.float64)
            floor = float(ranked[min(int(np.searchsorted(mass, sampling.top_p * mass[-1])), len(ranked) - 1)])
    return max(floor, math.log(sampling.min_p)) if sampling.min_p else floor


def _noise(seed: int, position: int, tokens: TokenIds) -> NDArray[np.float64]:
    stream = _mix(_mix(np.array([seed], np.uint64)) + np.uint64(position))
    bits = _mix(stream + tokens.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))
