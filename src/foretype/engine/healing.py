"""Chooses the tokens that spell a healed tail again.

A spelling is a stem, whose tokens end inside the tail, and a last token that reaches the tail's end or goes beyond it.
The model first goes its own way: it starts with the best token that agrees with the tail, and if what it would then
say anyway agrees too, that is the spelling. Otherwise the typed letters would force a token on it, as `flights` forces
`ste` after ` flight`. So whole spellings are compared by their probability: those along the model's way, and those
along the tokenizer's own spelling. Any other is one that the model neither prefers nor has seen in training.

The result depends only on the rows that it asks for, and not on which others happened to be drafted.
"""

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from foretype.protocol.messages import Request
from foretype.runner.plan import Sample, SampleRule
from foretype.text.vocabulary import Vocabulary, is_indentation

Stem = tuple[int, ...]
TokenIds = NDArray[np.int64]

# Typed indentation may be deepened by this many spaces. A longer run is likelier than any one word that could follow,
# and after it the model writes nothing but spaces.
_MOST_ADDED_INDENTATION = 8
# A spelling may have this many more tokens than the tokenizer's own. They are free of `max_tokens` and each may take a
# step, and with a bias or a penalty the model would spell a run of 400 spaces one space at a time.
_MOST_ADDED_TOKENS = 12


class Masks(Struct, frozen=True):
    """The tokens that may come next, given the rest of a tail. None where there are none."""

    agreeing: TokenIds | None
    covering: TokenIds | None  # those of them that reach its end


def find_masks(vocabulary: Vocabulary, rest: bytes, in_indentation: bool) -> Masks:
    found = vocabulary.starting_with(rest)
    if in_indentation:
        too_deep = rest + rest[-1:] * (_MOST_ADDED_INDENTATION + 1)
        found = [token for token in found if not vocabulary.pieces[token].startswith(too_deep)]
    covering = np.array(found, np.int64)
    agreeing = np.concatenate([covering, np.array(vocabulary.starts_of(rest), np.int64)])
    # In order of id, so that a tie falls the same way under every mask.
    covering.sort()
    agreeing.sort()
    return Masks(agreeing if len(agreeing) else None, covering if len(covering) else None)


class Spelling(Struct, frozen=True):
    tokens: list[Sample]
    forced: bool  # the model's own way departed from the tail


class NextRow(Struct, frozen=True):
    """The model has to be run after this stem."""

    stem: Stem
    ahead: Stem  # tokens after it whose rows will probably be needed too
    is_comparing: bool = False


class Healing:
    def __init__(
        self, request: Request, tail: bytes, pieces: list[bytes], masks: Callable[[bytes, bool], Masks]
    ) -> None:
        self._request = request
        self._tail = tail
        self._pieces = pieces
        self._masks = masks
        self._longest_stem = request.ending.room - len(request.generated) - 1
        self._usual = () if request.generated else tuple(request.stem[: self._longest_stem])
        if not request.generated:  # otherwise the tokenizer's spelling is not there to fall back on
            self._longest_stem = min(self._longest_stem, len(request.stem) + _MOST_ADDED_TOKENS)
        self._biases = dict(request.sampling.logit_bias)
        self._rows: dict[Stem, dict[str, Sample]] = {}
        self.start = request.length  # where the spelling begins among the sequence's tokens
        self.need = NextRow((), self._usual)
        # A word of one token is nearly always spelled by the first sample. That needs no costly probabilities.
        self._is_first_look = not self._usual

    def unspelled(self, stem: Stem) -> bytes | None:
        """The rest of the tail; None unless these tokens are a stem."""
        rest = self._tail
        for token in stem:
            piece = self._pieces[token]
            if not (piece and rest.startswith(piece)):
                return None
            rest = rest[len(piece) :]
        return rest if rest and len(stem) <= self._longest_stem else None

    def masks(self, rest: bytes) -> Masks:
        return self._masks(rest, is_indentation(self._tail))

    def rules(self, stem: Stem) -> dict[str, SampleRule]:
        """The samples to take from the row after a stem, by name. The first one needs as much of the row as any."""
        request, rest = self._request, self.unspelled(stem)
        assert rest
        masks = self.masks(rest)
        if self._is_first_look:
            return {"agreeing": SampleRule(masks.agreeing, request.alternatives)}
        alternatives = request.logprobs or 0  # spellings are compared by their log-probabilities
        rules = {"agreeing": SampleRule(masks.agreeing, alternatives)}
        if stem:
            rules["free"] = SampleRule(None, None)
        if masks.covering is not None:
            rules["covering"] = SampleRule(masks.covering, alternatives)
            if request.sampling.temperature:
                rules["likeliest covering"] = SampleRule(masks.covering, alternatives, greedy=True)
        if usual := self._usual_after(stem):
            rules["usual"] = SampleRule(np.array(usual[:1], np.int64), alternatives)
        return rules

    def advance(self, rows: dict[Stem, dict[str, Sample]]) -> Spelling | None:
        """Takes what one step has sampled. None if the model has to be run again, as `need` says."""
        if self._is_first_look:
            self._is_first_look = False
            first = rows[()]["agreeing"]
            if self._covers([first]):
                return Spelling([first], forced=False)
            self.need = NextRow((), (first.token,))
            return None
        self._rows |= rows
        outcome = self._follow_the_model() or self._compare()
        if isinstance(outcome, NextRow):
            self.need = outcome
            return None
        return outcome

    def _follow_the_model(self) -> Spelling | NextRow | None:
        path: list[Sample] = []
        while (row := self._rows.get(stem := _stem(path))) is not None:
            if stem and row["free"].token != row["agreeing"].token:
                return None
            path.append(row["agreeing"])
            if self.unspelled(_stem(path)) is None:
                return Spelling(path, forced=False) if self._covers(path) else None
        return NextRow(stem, self._usual_after(stem))

    def _compare(self) -> Spelling | NextRow:
        best: list[Sample] = []
        best_score = -math.inf
        for way in ("usual", "agreeing"):
            path: list[Sample] = []
            score = 0.0
            # No spelling is likelier than its stem, so a stem that has fallen behind is not followed.
            while score > best_score and self.unspelled(stem := _stem(path)) is not None:
                if (row := self._rows.get(stem)) is None:
                    return NextRow(stem, self._usual_after(stem), is_comparing=True)
                if "covering" in row:
                    whole = score + self._score(row.get("likeliest covering", row["covering"]))
                    if whole > best_score:
                        best, best_score = [*path, row["covering"]], whole
                if way not in row:
                    break
                path.append(row[way])
                score += self._score(row[way])
        return Spelling(best or path, forced=True)  # there is none if the context ends first

    def _usual_after(self, stem: Stem) -> Stem:
        return self._usual[len(stem) :] if stem == self._usual[: len(stem)] else ()

    def _covers(self, path: list[Sample]) -> bool:
        return sum(len(self._pieces[sample.token]) for sample in path) >= len(self._tail)

    def _score(self, sample: Sample) -> float:
        assert sample.logprob
        return min(sample.logprob.value + self._biases.get(sample.token, 0), 0)


def _stem(path: list[Sample]) -> Stem:
    return tuple(sample.token for sample in path)
