"""A list of phrases in a model's tokens, mapped from the files that build.py writes.

The phrases are in the order of their folded text, so those that begin with what was typed are one range. A trie holds
those texts in a fraction of their size. The search needs only the tokens, which spell each phrase as it was written.
"""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from marisa_trie import Trie
from numpy.typing import NDArray

from foretype.text.words import without_accents_or_case

# A phrase has other tokens at the start of a line than after a space. Each of these has a file of tokens.
SPELLINGS = ("bare", "spaced")
TRIE, TABLE = "texts.marisa", "phrases.npz"


class Candidates(NamedTuple):
    """The phrases that a search chooses from. The one with number i is `tokens[starts[i]:][:lengths[i]]`."""

    tokens: NDArray[Any]
    starts: NDArray[Any]
    lengths: NDArray[Any]
    weights: NDArray[np.float32]  # the logarithms of their counts
    list_size: int  # of the list that they are a part of

    @classmethod
    def of(cls, phrases: Sequence[Sequence[int]]) -> Self:
        lengths = np.array([len(phrase) for phrase in phrases], np.int32)
        tokens = np.array([token for phrase in phrases for token in phrase], np.int32)
        return cls(tokens, np.cumsum(lengths) - lengths, lengths, np.zeros(len(phrases), np.float32), len(phrases))


class PhraseIndex:
    def __init__(self, folder: Path) -> None:
        """The files may be removed afterwards."""
        self._texts = Trie().load(str(folder / TRIE))
        self._tokens = {name: np.asarray(np.memmap(folder / name, np.int32, "r")) for name in SPELLINGS}
        with np.load(folder / TABLE) as table:
            self._columns = dict(table)

    def __len__(self) -> int:
        return len(self._columns["text_ids"])

    def beginning_with(self, typed: str, after_space: bool) -> Candidates:
        folded, columns = without_accents_or_case(typed), self._columns

        def text_of(text_id: int) -> str:
            return str(self._texts.restore_key(int(text_id)))

        first = bisect_left(columns["text_ids"], folded, key=text_of)
        end = bisect_left(columns["text_ids"], True, first, key=lambda each: not text_of(each).startswith(folded))
        name = SPELLINGS[after_space]
        starts, lengths = columns[f"{name}_starts"][first:end], columns[f"{name}_lengths"][first:end]
        return Candidates(self._tokens[name], starts, lengths, columns["weights"][first:end], len(self))
