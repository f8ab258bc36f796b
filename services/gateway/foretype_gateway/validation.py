"""The limits on a request's fields, and the errors that name them."""

import math
from collections.abc import Sequence

from foretype.protocol.errors import invalid
from foretype.protocol.request import (
    MAX_ANSWER_WITHIN_MS,
    MAX_GIVEN_PHRASES,
    MAX_LOGIT_BIASES,
    MAX_LOGPROBS,
    MAX_PHRASE_BYTES,
)
from foretype.text.blocked import MAX_WORD_CHARACTERS
from foretype_gateway.request import CompletionRequest, MixedPrompt, PhraseOptions, SamplingOptions, StopOptions

MAX_BODY_BYTES = 4 << 20
MAX_PROMPT_CHARACTERS = 1_000_000  # all of a request's text together
MAX_CHOICES = 16  # prompts times n
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_BAD_WORDS = 1024
MAX_CHOICE_BYTES = 16_384  # all of guided_choice together
MAX_CONTEXT_FILES = 256
MAX_MODEL_CHARACTERS = 1024
MAX_PATH_CHARACTERS = 4096
MAX_DEADLINE_MS = 3_600_000
MAX_ITEMS = 1 << 19  # token ids in a request, and values of any kind in a JSON body
MAX_TOKENIZED = 1 << 17  # characters that a call may have tokenized or counted, and tokens that it may have spelled

_MAX_LENGTHS = {"session": 256, "cache_salt": 256, "language": 64, "path": MAX_PATH_CHARACTERS}

_Ranges = Sequence[tuple[str, float, float]]
_REQUEST_RANGES: _Ranges = (("n", 1, MAX_CHOICES), ("logprobs", 0, MAX_LOGPROBS), ("deadline_ms", 0, MAX_DEADLINE_MS))
_STOP_RANGES: _Ranges = (
    ("max_tokens", 0, math.inf),
    ("min_indent", 0, 4096),
    ("time_limit_ms", 0, math.inf),
    ("min_confidence", 0, 1),
    ("answer_within_ms", 0, MAX_ANSWER_WITHIN_MS),
)
_SAMPLING_RANGES: _Ranges = (
    ("temperature", 0, 100),
    ("top_p", 0, 1),
    ("top_k", 0, 2**31 - 1),
    ("min_p", 0, 1),
    ("seed", -(2**63), 2**64 - 1),
    ("presence_penalty", -2, 2),
    ("frequency_penalty", -2, 2),
    ("repetition_penalty", 0.01, 100),
    ("penalty_window", 0, 2**31 - 1),
)


def validate(request: CompletionRequest, vocabulary_size: int) -> None:
    """Counts are checked before the items, so that a request with too many is refused quickly."""
    _check_ranges(request, _REQUEST_RANGES)
    _check_ranges(request.ending, _STOP_RANGES)
    _check_ranges(request.sampling, _SAMPLING_RANGES)
    stops = request.ending.stop
    check_counts(prompts=len(request.inputs) * request.n, stops=len(stops))
    if not request.inputs or [] in request.inputs:
        raise invalid("prompt is an empty list; there is nothing to continue")
    if stops:
        check_size("the length of a stop string", max(map(len, stops)), MAX_STOP_CHARACTERS)
    for name, limit in _MAX_LENGTHS.items():
        if text := getattr(request, name):
            check_size(f"the length of {name}", len(text), limit)
    if request.ranked or request.phrases:
        _check_ranked(request)
    if request.phrases:
        _check_phrases(request.phrases)
    if request.bad_words:
        check_counts(bad_words=len(request.bad_words))
        check_size("the length of a word in bad_words", max(map(len, request.bad_words)), MAX_WORD_CHARACTERS)
    if request.workspace and (conflict := workspace_conflict(request)):
        raise invalid(f"workspace cannot be combined with {conflict}")
    if request.sampling.logit_bias or request.sampling.text_bias:
        _check_biases(request.sampling, vocabulary_size)
    check_size("the length of the prompt in characters", request.size, MAX_PROMPT_CHARACTERS)
    for given in request.inputs:
        if isinstance(given, MixedPrompt):
            check_tokens([part for part in given.parts if isinstance(part, int)], vocabulary_size)
        elif isinstance(given, list):
            check_tokens(given, vocabulary_size)


def workspace_conflict(request: CompletionRequest) -> str:
    """What it asks of the model's own probabilities that counts would not honour, if anything."""
    return _kind_of_list(request) or _use_of_probabilities(request)


def check_counts(prompts: int = 0, stops: int = 0, files: int = 0, bad_words: int = 0, choices: int = 0) -> None:
    """Front ends call this early, before they do any work for each item."""
    check_size("the number of prompts times n", prompts, MAX_CHOICES)
    check_size("the number of stop strings", stops, MAX_STOPS)
    check_size("the number of context files", files, MAX_CONTEXT_FILES)
    if bad_words or choices:
        check_size("the number of bad_words", bad_words, MAX_BAD_WORDS)
        check_size("the number of phrases in guided_choice", choices, MAX_GIVEN_PHRASES)


def check_tokens(tokens: Sequence[int], vocabulary_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        check_range("a token id in the prompt", token, 0, vocabulary_size - 1)


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not (low <= value <= high and value != math.inf):  # NaN fails every comparison
        allowed = f"{low} or more" if high == math.inf else f"between {low} and {high}"
        raise invalid(f"{name} must be {allowed}, not {str(value)[:32]}")


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise invalid(f"{what} is {size}, and the limit is {limit}")


def _check_ranges(options: CompletionRequest | SamplingOptions | StopOptions, ranges: _Ranges) -> None:
    for name, low, high in ranges:
        value = getattr(options, name)
        if value is not None and not low <= value < high:  # the usual value needs no call
            check_range(name, value, low, high)


def _check_ranked(request: CompletionRequest) -> None:
    """The list is in the order of the model's own probabilities, so it cannot honour what would change them."""
    if conflict := "several prompts" if len(request.inputs) > 1 else _use_of_probabilities(request):
        raise invalid(f"{_kind_of_list(request)} cannot be combined with {conflict}")


def _kind_of_list(request: CompletionRequest) -> str:
    """The field that asks for one, if any."""
    if request.phrases:
        return "guided_choice" if request.phrases.guided_choice else "phrases"
    return "ranked" if request.ranked else ""


def _check_phrases(options: PhraseOptions) -> None:
    if options.name and options.guided_choice:
        raise invalid("phrases cannot be combined with guided_choice")
    if not (options.name or options.guided_choice):
        raise invalid("typed needs phrases or guided_choice")
    check_size("the length of phrases", len(options.name), 64)
    check_counts(choices=len(options.guided_choice))
    if not all(map(str.strip, options.guided_choice)):
        raise invalid("guided_choice has a blank phrase")
    sizes = [len(phrase.encode()) for phrase in options.guided_choice]
    check_size("the size in bytes of a phrase in guided_choice", max(sizes, default=0), MAX_PHRASE_BYTES)
    check_size("the size in bytes of guided_choice", sum(sizes), MAX_CHOICE_BYTES)


def _use_of_probabilities(request: CompletionRequest) -> str:
    uses = {
        "logprobs": request.logprobs is not None,
        "echo": request.echo,
        "logit_bias": bool(request.sampling.logit_bias or request.sampling.text_bias),
        "a penalty": request.sampling.penalizes,
    }
    return next((name for name, is_asked_for in uses.items() if is_asked_for), "")


def _check_biases(sampling: SamplingOptions, vocabulary_size: int) -> None:
    by_token, by_text = sampling.logit_bias, sampling.text_bias
    check_size("the number of logit_bias entries", len(by_token) + len(by_text), MAX_LOGIT_BIASES)
    check_size("the length of a text in logit_bias", max(map(len, by_text), default=0), MAX_STOP_CHARACTERS)
    for token in by_token:
        check_range("a token id in logit_bias", token, 0, vocabulary_size - 1)
    for bias in (*by_token.values(), *by_text.values()):
        check_range("a bias in logit_bias", bias, -100, 100)
