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
from itertools import accumulate, compress, repeat
from typing import NamedTuple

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
_OVERHEAD_BYTES = 1024
_LOGPROB_BYTES = 512
# Where a packed prompt has its ending, and its endings of one, two and more tokens ago.
_ENDINGS = [slice(-4 * (ago + _ENDING_TOKENS), -4 * ago or None) for ago in range(_MAX_TYPED_TOKENS)]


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
    size: int  # the bytes that it counts for in the memory's limit
    forced: bool = False  # set by the running request, along with its first tokens
    # One for each token. Shared like `tokens`, and empty unless the request had a `min_confidence`.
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


class _PackedPrompt:
    """A prompt's endings and digests, as it is now and as it was up to _MAX_TYPED_TOKENS ago."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._start = max(len(tokens) - _MAX_TYPED_TOKENS - _ENDING_TOKENS, 0)
        self._end = as_words(tokens[self._start :])
        self._hashed_start: blake2b | None = None  # most keystrokes match no suggestion, and need no digest

    def key(self, scope: SuggestionScope) -> SuggestionKey:
        return SuggestionKey(scope, len(self._tokens), self._end[_ENDINGS[0]])

    def endings(self) -> tuple[range, list[bytes]]:
        """Its lengths, the longest first, and the last few tokens up to each."""
        lengths = range(len(self._tokens), max(len(self._tokens) - _MAX_TYPED_TOKENS, 0), -1)
        return lengths, list(map(self._end.__getitem__, _ENDINGS[: len(lengths)]))

    def digest(self, length: int) -> bytes:
        if self._hashed_start is None:
            self._hashed_start = blake2b(as_words(self._tokens[: self._start]), digest_size=16)
        hashed = self._hashed_start.copy()
        hashed.update(self._end[: 4 * (length - self._start)])
        return hashed.digest()


class Suggestions:
    def __init__(self, limit_bytes: int) -> None:
        # By SuggestionKey, or by the plain tuple that equals one. Each list has the newest first.
        self._recent: LRUCache[tuple[SuggestionScope, int, bytes], list[Suggestion]] = LRUCache(limit_bytes, _size_of)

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
        pieces = [vocabulary.pieces[token] for token in prompt[-_MAX_TYPED_TOKENS:]]
        latest_text = b"".join(pieces) + tail
        starts = [0, *accumulate(map(len, pieces))]
        is_found = False
        for earlier, length, has_moved in self._leading_to(scope, packed, editors_own):
            added = len(prompt) - length
            if is_found and (has_moved or len(earlier.tokens) - added <= len(best.known)):
                continue  # it cannot extend the one that was found
            typed = latest_text[starts[-1 - added] :]
            suggested = vocabulary.spell(earlier.tokens)
            if not suggested.startswith(typed) or not (has_moved or earlier.prompt_digest == packed.digest(length)):
                continue
            typed_tokens = prompt[length:]
            is_same_question = typed == earlier.tail
            options = sampling
            if draws_its_seed:
                # Inherit the seed of the suggestion that is being typed through, if all other options are the same.
                is_typed_through = len(typed) > len(earlier.tail)
                if not is_typed_through or replace(sampling, seed=earlier.sampling.seed) != earlier.sampling:
                    continue
                options = earlier.sampling
            # These are the conditions in the module's docstring.
            aligned = not has_moved and list(earlier.tokens[: len(typed_tokens)]) == typed_tokens
            is_past_the_spelling = len(typed) - len(tail) >= len(earlier.tail)
            still_wins = (not earlier.forced or is_past_the_spelling) and not is_indentation(tail)
            is_certain = still_wins or (is_same_question and not typed_tokens)
            is_same_draw = typed.startswith(earlier.tail) and options == earlier.sampling and not options.penalizes
            if aligned and is_certain and is_same_draw:
                known = _if_healing_allows(vocabulary, list(earlier.tokens[len(typed_tokens) :]), tail)
                # The newest suggestion is the one on the screen, so an older one may only extend it.
                if len(known) > len(best.known) and (not is_found or options == best.sampling):
                    logprobs = list(earlier.logprobs[len(typed_tokens) :])
                    best = SuggestionMatch(options, known, forced=earlier.forced and not still_wins, logprobs=logprobs)
            elif not is_found:
                best = SuggestionMatch(options, likely=suggested[len(typed) - len(tail) :])
            is_found = best != no_match
        return best

    def _was_just_asked(self, scope: SuggestionScope, prompt: _PackedPrompt, tail: bytes) -> bool:
        key = prompt.key(scope)
        alike = self._recent.get(key, ())
        return any(earlier.tail == tail and earlier.prompt_digest == prompt.digest(key.length) for earlier in alike)

    def _leading_to(
        self, scope: SuggestionScope, prompt: _PackedPrompt, editors_own: Sequence[SuggestionKey]
    ) -> Iterator[tuple[Suggestion, int, bool]]:
        """Suggestions whose prompts ended as this one did a few tokens ago, the nearest and newest first.

        Each comes with this prompt's length at that point, and with whether the window has moved since.
        """
        recent = self._recent
        lengths, endings = prompt.endings()
        for key in filter(recent.__contains__, zip(repeat(scope), lengths, endings)):
            for earlier in recent[key]:
                yield earlier, key[1], False
        moved = {key.ending: key for key in reversed(editors_own) if key.scope == scope}
        for length, ending in compress(zip(lengths, endings, strict=True), map(moved.__contains__, endings)):
            if alike := recent.get(moved[ending]):
                yield alike[0], length, True

    def _add(self, suggestion: Suggestion) -> None:
        alike = [suggestion, *self._recent.get(suggestion.key, ())][:_PER_PROMPT]
        while _size_of(alike) > self._recent.maxsize:
            alike.pop()
        if alike:
            self._recent[suggestion.key] = alike


def _if_healing_allows(vocabulary: Vocabulary, tokens: list[int], tail: bytes) -> list[int]:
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
