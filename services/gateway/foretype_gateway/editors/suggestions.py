"""Type-through: recent suggestions, for answering the keystrokes that follow them.

A token is known without the model when the tokens before it, the options and the seed are the same as when it was
chosen, and healing now allows a subset of what it allowed then that still holds it (see engine/sampler.py). That does
not hold for a spelling that was forced, which may lose to another under a longer tail, or for indentation, where
a longer tail allows other tokens (see engine/healing.py).
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from foretype.protocol.request import Logprob, SamplingParams, StopConditions
from foretype.text.vocabulary import Vocabulary, is_indentation

_MAX_TYPED_TOKENS = 48  # between one request and the next
_PER_PROMPT = 24  # suggestions kept under one key
_ENDING_TOKENS = 16
_OVERHEAD_BYTES = 1024
_LOGPROB_BYTES = 512


class SuggestionScope(NamedTuple):
    """A suggestion is only reused for a request that has the same values of these."""

    cache: str  # as in keys.Scope
    revision: str
    choice: int


class SuggestionKey(NamedTuple):
    scope: SuggestionScope
    length: int  # of the prompt, in tokens
    ending: bytes  # the prompt's last few tokens, packed


class Suggestion(Struct):
    key: SuggestionKey
    prompt_digest: bytes
    tail: bytes
    sampling: SamplingParams
    tokens: Sequence[int]  # shared with the running request, so a suggestion is of use before it is complete
    size: int
    forced: bool = False  # set by the running request, along with its first tokens
    # By prefix, for each token. Shared like `tokens`, and empty unless the request had a `min_confidence`.
    logprobs: Sequence[Logprob] = msgspec.field(default_factory=list)


@dataclass(frozen=True)
class SuggestionMatch:
    """What earlier suggestions say about the answer to a prompt."""

    sampling: SamplingParams  # with the seed to use
    known: list[int] = field(default_factory=list)  # exactly what the model would give
    likely: bytes = b""  # otherwise, the rest of the suggestion, from the healed tail on
    forced: bool = False  # whether `known` begins with a forced spelling
    logprobs: list[Logprob] = field(default_factory=list)  # of `known`, if they were kept

    def answers(self, alternatives: int | None, stopping: StopConditions) -> bool:
        """Whether `known` comes with all that such a request needs."""
        return alternatives is None and (bool(self.logprobs) or not stopping.min_confidence)


class Suggestions:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self.size_bytes = 0
        self._recent: OrderedDict[SuggestionKey, list[Suggestion]] = OrderedDict()

    def remember(
        self,
        scope: SuggestionScope,
        prompt: list[int],
        tail: bytes,
        sampling: SamplingParams,
        tokens: Sequence[int],
        max_tokens: int,
        logprobs: Sequence[Logprob] | None = None,
    ) -> Suggestion:
        packed = _pack(prompt)
        size = 4 * max_tokens + 100 * len(sampling.logit_bias) + _OVERHEAD_BYTES
        suggestion = Suggestion(_key(scope, packed, len(prompt)), _digest(packed), tail, sampling, tokens, size)
        if logprobs is not None:
            suggestion.logprobs = logprobs
            suggestion.size += _LOGPROB_BYTES * max_tokens
        self._add(suggestion)
        return suggestion

    def export(self, keys: Iterable[SuggestionKey]) -> list[Suggestion]:
        """For another gateway to adopt: the newest under each key, as far as it has come."""
        newest = (self._recent[key][0] for key in dict.fromkeys(keys) if key in self._recent)
        return [replace(each, tokens=list(each.tokens), logprobs=list(each.logprobs)) for each in newest]

    def adopt(self, suggestion: Suggestion) -> None:
        suggestion = replace(suggestion, tokens=array("I", suggestion.tokens))
        if suggestion not in self._recent.get(suggestion.key, ()):
            self._add(suggestion)

    def recall(
        self,
        scope: SuggestionScope,
        vocabulary: Vocabulary,
        prompt: list[int],
        tail: bytes,
        sampling: SamplingParams,
        seeded: bool,
        editors_own: Sequence[SuggestionKey] = (),
    ) -> SuggestionMatch:
        """`sampling` has a random seed unless `seeded`. `editors_own` serve as drafts where the window has moved."""
        no_match = SuggestionMatch(sampling)
        best = no_match
        draws_its_seed = bool(sampling.temperature) and not seeded
        if draws_its_seed and self._was_just_asked(scope, prompt, tail):
            return no_match  # a client that repeats a sampled request wants another sample
        for earlier, typed_tokens, same_start in self._leading_to(scope, prompt, editors_own):
            typed = vocabulary.spell(typed_tokens) + tail
            suggested = vocabulary.spell(earlier.tokens)
            if not suggested.startswith(typed):
                continue
            is_same_question = typed == earlier.tail
            options = sampling
            if draws_its_seed:
                # Inherit the seed of the suggestion that is being typed through, if all other options are the same.
                is_typed_through = len(typed) > len(earlier.tail)
                if not is_typed_through or replace(sampling, seed=earlier.sampling.seed) != earlier.sampling:
                    continue
                options = earlier.sampling
            # These are the conditions in the module's docstring.
            aligned = same_start and list(earlier.tokens[: len(typed_tokens)]) == typed_tokens
            is_past_the_spelling = len(typed) - len(tail) >= len(earlier.tail)
            still_wins = (not earlier.forced or is_past_the_spelling) and not is_indentation(tail)
            is_settled = still_wins or (is_same_question and not typed_tokens)
            is_alike = typed.startswith(earlier.tail) and options == earlier.sampling and not options.penalizes
            if aligned and is_settled and is_alike:
                known = _agreeing(vocabulary, list(earlier.tokens[len(typed_tokens) :]), tail)
                # The newest suggestion is the one on the screen, so an older one may only extend it.
                if len(known) > len(best.known) and (best == no_match or options == best.sampling):
                    logprobs = list(earlier.logprobs[len(typed_tokens) :])
                    best = SuggestionMatch(options, known, forced=earlier.forced and not still_wins, logprobs=logprobs)
            elif best == no_match:
                best = SuggestionMatch(options, likely=suggested[len(typed) - len(tail) :])
        return best

    def _was_just_asked(self, scope: SuggestionScope, prompt: list[int], tail: bytes) -> bool:
        packed = _pack(prompt)
        alike = self._recent.get(_key(scope, packed, len(prompt)), ())
        return any(earlier.tail == tail and earlier.prompt_digest == _digest(packed) for earlier in alike)

    def _leading_to(
        self, scope: SuggestionScope, prompt: list[int], editors_own: Sequence[SuggestionKey]
    ) -> Iterator[tuple[Suggestion, list[int], bool]]:
        """Suggestions made shortly before this prompt's end, the nearest and newest first.

        Each comes with the tokens added since, and with whether all the tokens before those are the same too.
        """
        packed = _pack(prompt)
        moved = {key.ending: key for key in reversed(editors_own) if key.scope == scope}
        ending_alike = []
        for length in range(len(prompt), max(len(prompt) - _MAX_TYPED_TOKENS, 0), -1):
            key = _key(scope, packed, length)
            if alike := self._recent.get(key):
                digest = _digest(packed[: 4 * length])
                yield from ((earlier, prompt[length:], True) for earlier in alike if earlier.prompt_digest == digest)
            if key.ending in moved and (alike := self._recent.get(moved[key.ending])):
                ending_alike.append((alike[0], prompt[length:], False))
        yield from ending_alike

    def _add(self, suggestion: Suggestion) -> None:
        alike = self._recent.setdefault(suggestion.key, [])
        self._recent.move_to_end(suggestion.key)
        alike.insert(0, suggestion)
        self.size_bytes += suggestion.size
        if len(alike) > _PER_PROMPT:
            self.size_bytes -= alike.pop().size
        while self.size_bytes > self._limit_bytes:
            _, oldest = self._recent.popitem(last=False)
            self.size_bytes -= sum(each.size for each in oldest)


def _agreeing(vocabulary: Vocabulary, tokens: list[int], tail: bytes) -> list[int]:
    """`tokens`, or none if a control token comes before `tail` is spelled, which healing would not allow."""
    for token in tokens:
        if not tail:
            break
        if not vocabulary.pieces[token]:
            return []
        tail = tail[len(vocabulary.pieces[token]) :]
    return tokens


def _pack(tokens: list[int]) -> bytes:
    return array("I", tokens).tobytes()


def _digest(packed: bytes) -> bytes:
    return blake2b(packed, digest_size=16).digest()


def _key(scope: SuggestionScope, packed: bytes, length: int) -> SuggestionKey:
    return SuggestionKey(scope, length, packed[4 * max(length - _ENDING_TOKENS, 0) : 4 * length])
