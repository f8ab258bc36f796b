"""Type-through: recent suggestions, for answering the keystrokes that follow them.

A token is known without the model when the tokens before it, the options and the seed are the same as when it was
chosen, and healing now allows a subset of what it allowed then that still holds it (see engine/sampler.py). That does
not hold for a spelling that was forced, which may lose to another under a longer tail, or for indentation, where
a longer tail allows other tokens (see engine/healing.py).
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple, cast

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from foretype.kv import as_words
from foretype.protocol.request import Logprob, SamplingParams, StopConditions
from foretype.text.vocabulary import Vocabulary, is_indentation

_MAX_TYPED_TOKENS = 48  # between one request and the next
_PER_PROMPT = 24  # suggestions kept under one key
_ENDING_TOKENS = 16
_START_BYTES = 128  # of a suggestion's text, kept so that it is not spelled again at each keystroke
_OVERHEAD_BYTES = 1536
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


class Suggestion(Struct, dict=True):
    key: SuggestionKey
    prompt_digest: bytes
    tail: bytes
    sampling: SamplingParams
    tokens: Sequence[int]  # shared with the running request, so a suggestion is of use before it is complete
    size: int
    forced: bool = False  # set by the running request, along with its first tokens
    # By prefix, for each token. Shared like `tokens`, and empty unless the request had a `min_confidence`.
    logprobs: Sequence[Logprob] = msgspec.field(default_factory=list)

    def begins_with(self, typed: bytes, vocabulary: Vocabulary) -> bool:
        count, start = self.__dict__.get("spelled", (0, b""))  # not a field, as other gateways do not need it
        if count != len(self.tokens):
            start = vocabulary.spell(self.tokens[:_START_BYTES])[:_START_BYTES]
            self.__dict__["spelled"] = len(self.tokens), start
        return start.startswith(typed[:_START_BYTES]) and vocabulary.spell(self.tokens).startswith(typed)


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


class _PackedPrompt:
    """A prompt's endings and digests, as it is now and as it was up to _MAX_TYPED_TOKENS ago."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._start = max(len(tokens) - _MAX_TYPED_TOKENS - _ENDING_TOKENS, 0)
        self._end = as_words(tokens[self._start :])
        self._hashed_start: blake2b | None = None  # most keystrokes match no suggestion, and need no digest

    def key(self, scope: SuggestionScope) -> SuggestionKey:
        return SuggestionKey(scope, len(self.tokens), self._end[-4 * _ENDING_TOKENS :])

    def endings(self) -> Iterator[tuple[int, bytes]]:
        """Each length, the longest first, with the last few tokens up to it."""
        lengths = range(len(self.tokens), max(len(self.tokens) - _MAX_TYPED_TOKENS, 0), -1)
        ends, size = range(len(self._end), 0, -4), 4 * _ENDING_TOKENS
        return zip(lengths, [self._end[end - size if end > size else 0 : end] for end in ends], strict=False)

    def digest(self, length: int) -> bytes:
        if self._hashed_start is None:
            self._hashed_start = blake2b(as_words(self.tokens[: self._start]), digest_size=16)
        hashed = self._hashed_start.copy()
        hashed.update(self._end[: 4 * (length - self._start)])
        return hashed.digest()


class Suggestions:
    def __init__(self, limit_bytes: int) -> None:
        self.is_on = limit_bytes > 0
        self._recent: LRUCache[SuggestionKey, list[Suggestion]] = LRUCache(limit_bytes, _size_of)  # the newest first

    @property
    def size_bytes(self) -> int:
        return int(self._recent.currsize)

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
        packed = _PackedPrompt(prompt)
        size = 4 * max_tokens + 100 * len(sampling.logit_bias) + _OVERHEAD_BYTES
        suggestion = Suggestion(packed.key(scope), packed.digest(len(prompt)), tail, sampling, tokens, size)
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
        packed = _PackedPrompt(prompt)
        draws_its_seed = bool(sampling.temperature) and not seeded
        if draws_its_seed and self._was_just_asked(scope, packed, tail):
            return no_match  # a client that repeats a sampled request wants another sample
        for earlier, typed_tokens, typed, same_start in self._typed_into(scope, vocabulary, packed, tail, editors_own):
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
                best = SuggestionMatch(options, likely=vocabulary.spell(earlier.tokens)[len(typed) - len(tail) :])
        return best

    def _was_just_asked(self, scope: SuggestionScope, prompt: _PackedPrompt, tail: bytes) -> bool:
        key = prompt.key(scope)
        alike = self._recent.get(key, ())
        return any(earlier.tail == tail and earlier.prompt_digest == prompt.digest(key.length) for earlier in alike)

    def _typed_into(
        self,
        scope: SuggestionScope,
        vocabulary: Vocabulary,
        prompt: _PackedPrompt,
        tail: bytes,
        editors_own: Sequence[SuggestionKey],
    ) -> Iterator[tuple[Suggestion, list[int], bytes, bool]]:
        """Suggestions from shortly before the prompt's end that begin with what was typed since, the nearest first.

        Each comes with the tokens and the text that were added, and with whether all tokens before those are the same.
        """
        recent, tokens = self._recent, prompt.tokens
        moved = {key.ending: key for key in reversed(editors_own) if key.scope == scope}
        ending_alike = []
        typed = tail
        for length, ending in prompt.endings():
            key = cast(SuggestionKey, (scope, length, ending))  # an equal tuple, which is much quicker to make
            if key in recent:
                for earlier in recent[key]:
                    if earlier.begins_with(typed, vocabulary) and earlier.prompt_digest == prompt.digest(length):
                        yield earlier, tokens[length:], typed, True
            if ending in moved and (alike := recent.get(moved[ending])) and alike[0].begins_with(typed, vocabulary):
                ending_alike.append((alike[0], tokens[length:], typed, False))
            typed = vocabulary.pieces[tokens[length - 1]] + typed
        yield from ending_alike

    def _add(self, suggestion: Suggestion) -> None:
        alike = [suggestion, *self._recent.get(suggestion.key, ())][:_PER_PROMPT]
        while _size_of(alike) > self._recent.maxsize:
            alike.pop()
        if alike:
            self._recent[suggestion.key] = alike


def _agreeing(vocabulary: Vocabulary, tokens: list[int], tail: bytes) -> list[int]:
    """`tokens`, or none if a control token comes before `tail` is spelled, which healing would not allow."""
    for token in tokens:
        if not tail:
            break
        if not vocabulary.pieces[token]:
            return []
        tail = tail[len(vocabulary.pieces[token]) :]
    return tokens


def _size_of(alike: list[Suggestion]) -> int:
    return sum([each.size for each in alike])
