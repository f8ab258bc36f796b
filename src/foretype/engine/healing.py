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
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from foretype.kernels.sampler import Sample, SampleRequest, TokenIds
from foretype.protocol.messages import Request, SamplingParams
from foretype.text.vocabulary import Vocabulary, is_indentation

Stem = tuple[int, ...]

# Typed indentation may be deepened by this many spaces. A longer run is likelier than any one word that could follow,
# and after it the model writes nothing but spaces.
_MOST_ADDED_INDENTATION = 8


class Masks(NamedTuple):
    """The tokens that may come next, given the rest of a tail. None where there are none."""

    agreeing: TokenIds | None
    covering: TokenIds | None  # those of them that reach its end


def find_masks(vocabulary: Vocabulary, rest: bytes, in_indentation: bool) -> Masks:
    def mask(tokens: list[int]) -> TokenIds | None:
        # In order of id, so that a tie falls the same way under every mask.
        return np.sort(np.array(tokens, np.int64)) if tokens else None

    covering = vocabulary.starting_with(rest)
    if in_indentation:
        too_deep = rest + rest[-1:] * (_MOST_ADDED_INDENTATION + 1)
        covering = [token for token in covering if not vocabulary.pieces[token].startswith(too_deep)]
    return Masks(mask(vocabulary.starts_of(rest) + covering), mask(covering))


class Spelling(NamedTuple):
    tokens: list[Sample]
    forced: bool  # the model's own way departed from the tail


class Need(NamedTuple):
    """The model has to be run after this stem."""

    stem: Stem
    ahead: Stem  # tokens after it whose rows will probably be needed too
    is_comparing: bool = False


class Healing:
    def __init__(
        self, request: Request, tail: bytes, pieces: list[bytes], masks: Callable[[bytes, bool], Masks]
    ) -> None:
        self._request, self._tail, self._pieces, self._masks = request, tail, pieces, masks
        self._before = request.prompt + request.generated
        self._longest_stem = request.stopping.room - len(request.generated) - 1
        self._usual = () if request.generated else tuple(request.stem[: self._longest_stem])
        self._biases = dict(request.sampling.logit_bias)
        self._rows: dict[Stem, dict[str, Sample]] = {}
        self.start = len(self._before)  # where the spelling begins among the sequence's tokens
        self.need = Need((), self._usual)
        # A word of one token is nearly always spelled by the first draw. That needs no probabilities, which cost more.
        self._is_first_look = not self._usual

    def unspelled(self, stem: Stem) -> bytes | None:
        """The rest of the tail; None unless these tokens are a stem."""
        spelled = b"".join(self._pieces[token] for token in stem)
        is_stem = len(spelled) < len(self._tail) and self._tail.startswith(spelled) and len(stem) <= self._longest_stem
        return self._tail[len(spelled) :] if is_stem and all(self._pieces[token] for token in stem) else None

    def draws(self, stem: Stem) -> dict[str, SampleRequest]:
        """What is drawn from the row after a stem. The first one needs as much of the row as any."""
        request, rest = self._request, self.unspelled(stem)
        assert rest
        masks, sampling, tokens = (
            self._masks(rest, is_indentation(self._tail)),
            request.sampling,
            self._before + list(stem),
        )
        alternatives = request.logprobs if self._is_first_look else request.logprobs or 0

        def draw(
            allowed: TokenIds | None, options: SamplingParams = sampling, reported: int | None = alternatives
        ) -> SampleRequest:
            return SampleRequest(options, tokens, len(request.prompt), allowed, reported)

        draws = {"agreeing": draw(masks.agreeing)}
        if self._is_first_look:
            return draws
        if stem:
            draws["free"] = draw(None, reported=None)
        if masks.covering is not None:
            draws["covering"] = draw(masks.covering)
            if sampling.temperature:
                draws["likeliest covering"] = draw(masks.covering, replace(sampling, temperature=0))
        if len(stem) < len(self._usual) and stem == self._usual[: len(stem)]:
            draws["usual"] = draw(np.array([self._usual[len(stem)]], np.int64))
        return draws

    def advance(self, rows: dict[Stem, dict[str, Sample]]) -> Spelling | None:
        """Takes what one step has drawn. None if the model has to be run again, as `need` says."""
        if self._is_first_look:
            self._is_first_look, first = False, rows[()]["agreeing"]
            if self._covers([first]):
                return Spelling([first], forced=False)
            self.need = Need((), (first.token,))
            return None
        self._rows |= rows
        outcome = self._follow_the_model() or self._compare()
        if isinstance(outcome, Need):
            self.need = outcome
            return None
        return outcome

    def _follow_the_model(self) -> Spelling | Need | None:
        path: list[Sample] = []
        while (row := self._rows.get(stem := _stem(path))) is not None:
            if stem and row["free"].token != row["agreeing"].token:
                return None
            path.append(row["agreeing"])
            if self.unspelled(_stem(path)) is None:
                return Spelling(path, forced=False) if self._covers(path) else None
        return Need(stem, self._usual_after(stem))

    def _compare(self) -> Spelling | Need:
        best: list[Sample] = []
        best_score = -math.inf
        for way in ("usual", "agreeing"):
            path: list[Sample] = []
            score = 0.0
            # No spelling is likelier than its stem, so a stem that has fallen behind is not followed.
            while score > best_score and self.unspelled(stem := _stem(path)) is not None:
                if (row := self._rows.get(stem)) is None:
                    return Need(stem, self._usual_after(stem), is_comparing=True)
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
        return sum(len(self._pieces[drawn.token]) for drawn in path) >= len(self._tail)

    def _score(self, drawn: Sample) -> float:
        assert drawn.logprob
        return min(drawn.logprob.value + self._biases.get(drawn.token, 0), 0)


def _stem(path: list[Sample]) -> Stem:
    return tuple(drawn.token for drawn in path)
