"""The entries of a ranked list, and what the searches for them have in common."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from foretype.protocol.request import Logprob, Ranked, RankedList
from foretype.runner.plan import Sample, SampleRule
from foretype.text import blocked
from foretype.text.words import gist

Path = tuple[int, ...]

# An entry gives way to a longer one that has this share of its probability, so that a list is not one phrase cut at
# each of its words.
_NEARLY_CERTAIN = math.log(0.9)


class Branch(NamedTuple):
    """A path that the model is to be run along."""

    path: Path
    scored: int = 0  # so many of its last tokens need their log-probabilities


class Search(Protocol):
    """It goes in rounds, and every branch of a round is a sequence of its own in the batch. The first has no tokens.

    A round begins when the one before is complete, so the list does not depend on the load.
    """

    def rules(self, path: Path) -> dict[str, SampleRule]:
        """The samples to take from the row after a path, by name."""

    def spells_tail(self, path: Path) -> bool:
        """Whether those samples need their probabilities by prefix."""

    def advance(self, path: Path, samples: dict[str, Sample], scored: Sequence[Logprob]) -> list[Branch] | None:
        """Takes one branch's results. Once the round is complete, it gives the next one's, or none at the end."""

    def results(self) -> list[Ranked]: ...


class Entry(NamedTuple):
    logprob: float
    spelling: Path  # the tokens of its text
    path: Path  # those and any that follow, from which the gateway's transcript finds the same end
    text: str


class BestEntries:
    def __init__(self, asked: RankedList, may_give_way: bool = False) -> None:
        """They `may_give_way` where every word's end makes an entry."""
        self._count = asked.count
        self._may_give_way = may_give_way
        lists = [blocked.from_text(text) for text in asked.blocked]
        self._filter = blocked.WordFilter(lists, asked.before) if lists else None
        self.entries: list[Entry] = []  # the best first

    @property
    def floor(self) -> float:
        """The least log-probability of a text that could still enter."""
        if len(self.entries) < self._count:
            return -math.inf
        return self.entries[-1].logprob + (_NEARLY_CERTAIN if self._may_give_way else 0)

    def is_blocked(self, text: str, is_whole: bool) -> bool:
        return self._filter is not None and self._filter.finds_any_in(text, is_whole)

    def offer(self, new: Entry) -> None:
        if new.logprob < self.floor or not new.text.strip():
            return
        if any(self._replaces(entry, new) for entry in self.entries) or self.is_blocked(new.text, is_whole=True):
            return
        kept = [entry for entry in self.entries if not self._replaces(new, entry)]
        self.entries = sorted([*kept, new], key=lambda entry: (-entry.logprob, entry.path))[: self._count]

    def _replaces(self, one: Entry, other: Entry) -> bool:
        if self._may_give_way and (_goes_on_from(one, other) or _goes_on_from(other, one)):
            return len(one.text) > len(other.text)
        return one.logprob >= other.logprob and gist(one.text) == gist(other.text)


def logprob_of(sample: Sample) -> Logprob:
    assert sample.logprob
    return sample.logprob


def _goes_on_from(longer: Entry, shorter: Entry) -> bool:
    """And nearly always does."""
    goes_on = longer.text.startswith(shorter.text) and longer.spelling[: len(shorter.spelling)] == shorter.spelling
    return goes_on and longer.text != shorter.text and longer.logprob >= shorter.logprob + _NEARLY_CERTAIN
