"""The gateway has checked every request, but kernels trust what they are given. So a worker checks again.

These ranges are what the engine survives. They are wider than the gateway's, which are what makes sense.
"""

import math

import numpy as np

from foretype.kv import as_words
from foretype.protocol.messages import Request
from foretype.protocol.request import MAX_GIVEN_PHRASES, MAX_LOGIT_BIASES, MAX_LOGPROBS
from foretype.text.syntax import SYNTAXES

_LARGE = 1e6  # with a logit, a factor this large or its inverse stays far from the ends of float32
_MOST_RANKED = 64


def problem_with(request: Request, context: int, vocabulary: int) -> str | None:
    if not request.prompt or not request.length <= request.context <= context:
        return f"a prompt of {len(request.prompt)} tokens and its answer do not fit this worker's context of {context}"
    biased = [token for token, _ in request.sampling.logit_bias]
    phrases = request.ranked.phrases.given if request.ranked and request.ranked.phrases else ()
    if len(phrases) > MAX_GIVEN_PHRASES:
        return f"it has more than {MAX_GIVEN_PHRASES} phrases"
    others = biased + [token for phrase in phrases for token in phrase]
    if not _are_below(request.prompt + request.stem + request.generated + request.draft + others, vocabulary):
        return f"a token id is outside the vocabulary of {vocabulary}"
    if len(biased) > MAX_LOGIT_BIASES:
        return f"logit_bias has more than {MAX_LOGIT_BIASES} tokens"
    for name, value, low, high in _ranges(request):
        if not low <= value <= high:  # NaN fails every comparison
            return f"{name} must be from {low:g} to {high:g}"
    return _conflict_in(request)


def _are_below(tokens: list[int], limit: int) -> bool:
    try:
        return bool(np.frombuffer(as_words(tokens), np.uint32).max() < limit)
    except OverflowError:  # one is negative, or has more than 32 bits
        return False


def _ranges(request: Request) -> list[tuple[str, float, float, float]]:
    sampling, stopping = request.sampling, request.ending
    ranges = [
        ("a temperature other than 0", sampling.temperature or 1, 1 / _LARGE, _LARGE),
        ("top_p", sampling.top_p, 0, 1),
        ("min_p", sampling.min_p, 0, 1),
        ("top_k", sampling.top_k, 0, 2**31),
        ("seed", sampling.seed, 0, 2**64 - 1),
        ("presence_penalty", sampling.presence_penalty, -_LARGE, _LARGE),
        ("frequency_penalty", sampling.frequency_penalty, -_LARGE, _LARGE),
        ("repetition_penalty", sampling.repetition_penalty, 1 / _LARGE, _LARGE),
        ("penalty_window", sampling.penalty_window, 0, 2**31),
        ("logprobs", request.logprobs or 0, 0, MAX_LOGPROBS),
        ("max_tokens", stopping.max_tokens, 0, math.inf),
        ("the answer's room", stopping.room, min(stopping.max_tokens, 1), math.inf),
        ("min_indent", stopping.min_indent, 0, _LARGE),
        ("min_confidence", stopping.min_confidence, 0, 1),
        *(("a bias", bias, -_LARGE, _LARGE) for _, bias in sampling.logit_bias),
    ]
    if ranked := request.ranked:
        ranges += [("ranked", ranked.count, 1, _MOST_RANKED), ("a least probability", ranked.least_probability, 0, 1)]
    return ranges


def _conflict_in(request: Request) -> str | None:
    stopping = request.ending
    known, needed = len(request.generated_logprobs), len(request.generated)
    if known > needed or (stopping.min_confidence and known < needed):
        return "min_confidence needs a log-probability for each token so far"
    if request.ranked and (request.generated or request.score_prompt or stopping.min_confidence):
        return "a ranked list cannot go on from an answer, score its prompt, or be cut by min_confidence"
    if stopping.fit and stopping.fit.syntax not in SYNTAXES:
        return f"this worker does not know the syntax {stopping.fit.syntax[:40]!r}"
    if b"" in stopping.stops:
        return "a stop string is empty"
    return None
