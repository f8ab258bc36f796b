"""Type-through: recent suggestions, for answering the keystrokes that follow them.

A token is known without the model when the tokens before it, the options and the seed are the same as when it was
chosen, and healing now allows a subset of what it allowed then that still holds it (see engine/sampler.py).
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from foretype.messages import Sampling
from foretype.text.vocabulary import Vocabulary

_MAX_TYPED_TOKENS = 48  # between one request and the next
_PER_PROMPT = 24
_OVERHEAD_BYTES = 1024


class Scope(NamedTuple):
    tenant: str
    revision: str
    choice: int


@dataclass(frozen=True)
class Suggestion:
    prompt: bytes  # its tokens, packed
    tail: bytes
    sampling: Sampling
    tokens: "array[int]"  # shared with the running request, so a suggestion is of use before it is complete
    size: int


@dataclass(frozen=True)
class Recall:
    sampling: Sampling  # with the seed to use
    known: list[int] = field(default_factory=list)  # exactly what the model would give
    likely: bytes = b""  # otherwise, the rest of the suggestion, from the healed tail on


_Key = tuple[Scope, int, bytes]


class Suggestions:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self.size_bytes = 0
        self._recent: OrderedDict[_Key, list[Suggestion]] = OrderedDict()

    def remember(
        self, scope: Scope, prompt: list[int], tail: bytes, sampling: Sampling, tokens: "array[int]", max_tokens: int
    ) -> None:
        packed = _pack(prompt)
        size = len(packed) + 4 * max_tokens + 100 * len(sampling.logit_bias) + _OVERHEAD_BYTES
        key = _key(scope, packed, len(prompt))
        alike = self._recent.setdefault(key, [])
        self._recent.move_to_end(key)
        alike.insert(0, Suggestion(packed, tail, sampling, tokens, size))
        self.size_bytes += size
        if len(alike) > _PER_PROMPT:
            self.size_bytes -= alike.pop().size
        while self.size_bytes > self._limit_bytes:
            self.size_bytes -= sum(old.size for old in self._recent.popitem(last=False)[1])

    def recall(
        self, scope: Scope, vocabulary: Vocabulary, prompt: list[int], tail: bytes, sampling: Sampling, seeded: bool
    ) -> Recall:
        """`sampling` has a random seed unless `seeded`."""
        best = Recall(sampling)
        for earlier, typed_tokens in self._leading_to(scope, prompt):
            typed, suggested = vocabulary.spell(typed_tokens) + tail, vocabulary.spell(earlier.tokens)
            if not suggested.startswith(typed):
                continue
            options = sampling
            if not seeded and sampling.temperature:
                if typed == earlier.tail:
                    continue  # the same question again asks for another sample
                options = replace(sampling, seed=earlier.sampling.seed)
            aligned = earlier.tokens[: len(typed_tokens)].tolist() == typed_tokens
            if aligned and typed.startswith(earlier.tail) and options == earlier.sampling and not options.penalizes:
                known = _agreeing_start(vocabulary, earlier.tokens[len(typed_tokens) :].tolist(), tail)
                # The newest suggestion is the one on the screen, so an older one may only extend it.
                if len(known) > len(best.known) and (best == Recall(sampling) or options == best.sampling):
                    best = Recall(options, known)
            elif best == Recall(sampling):
                best = Recall(options, likely=suggested[len(typed) - len(tail) :])
        return best

    def _leading_to(self, scope: Scope, prompt: list[int]) -> Iterator[tuple[Suggestion, list[int]]]:
        """Suggestions for prompts that this one extends, the nearest and newest first, with the tokens added since."""
        packed = _pack(prompt)
        for length in range(len(prompt), max(len(prompt) - _MAX_TYPED_TOKENS, 0), -1):
            for earlier in self._recent.get(_key(scope, packed, length), ()):
                if packed.startswith(earlier.prompt):
                    yield earlier, prompt[length:]


def _agreeing_start(vocabulary: Vocabulary, tokens: list[int], tail: bytes) -> list[int]:
    """A control token spells nothing, so it can hide in matching text; healing would not allow it."""
    for index, token in enumerate(tokens):
        if not tail:
            break
        if not vocabulary.pieces[token]:
            return tokens[:index]
        tail = tail[len(vocabulary.pieces[token]) :]
    return tokens


def _pack(tokens: list[int]) -> bytes:
    return array("I", tokens).tobytes()


def _key(scope: Scope, packed: bytes, length: int) -> _Key:
    return scope, length, packed[4 * max(length - 16, 0) : 4 * length]
