"""Edits of a real programmer's mix, made from any source file: pieces are taken out of it, and then typed back in.

The shares are set so that the result comes close to the two recordings of code in the editing-traces collection. There,
about 80% of edits type one character, 10% delete, 10% are on another line, 3 to 4% are over five lines away, and over a
third have text to the right of the cursor.
"""

import random
import re
import string
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from foretype.bench.recordings import Edit, Patch, Recording
from foretype.protocol.errors import StartupError

_MOVES = {5: 0.62, 24: 0.17, 96: 0.1, 1000: 0.11}  # to the next piece: at most so many lines, and how often
_NEW_LINE = 0.14  # of pieces; the others are a few words of a line
_TYPO = 0.13  # of characters
_COMPLETED = 0.13  # of characters: the editor inserts the rest of the word
_WORD = re.compile(r"\w+|[^\w\s]+")
_LEAST_EDITS_A_PIECE = 4  # on average, with room to spare


def invent_recording(text: str, edits: int, chance: random.Random) -> Recording:
    pieces = list(_pieces(text, edits // _LEAST_EDITS_A_PIECE + 8, chance))
    ordered = sorted(pieces)
    kept = zip([0, *(end for _, end in ordered)], [*(start for start, _ in ordered), len(text)], strict=True)
    recording = Recording([], "".join(text[start:end] for start, end in kept))
    for start, end in pieces:
        missing_above = ordered[: bisect_left(ordered, (start, end))]
        position = start - sum(above_end - above_start for above_start, above_end in missing_above)
        recording.edits += [Edit([patch]) for patch in type_piece(text[start:end], position, chance)]
        ordered.remove((start, end))
    if len(recording.edits) < edits:
        raise StartupError("the files of --corpus have too little text to edit")
    return recording


def _pieces(text: str, count: int, chance: random.Random) -> Iterator[tuple[int, int]]:
    """Their places in the text, each on a line of its own, in the order of typing."""
    lines = text.split("\n")
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    unused = [number for number, line in enumerate(lines) if number and line.strip()]
    number = chance.randint(len(lines) // 3, 2 * len(lines) // 3)
    for _ in range(min(count, len(unused))):
        [reach] = chance.choices(list(_MOVES), list(_MOVES.values()))
        wanted = number + chance.choice((-1, 1, 1)) * chance.randint(reach // 4, reach)
        number = unused.pop(min(bisect_left(unused, wanted % len(lines)), len(unused) - 1))
        start, end = starts[number], starts[number + 1] - 1
        if chance.random() < _NEW_LINE:
            yield start - 1, end
        else:
            words = list(_WORD.finditer(text, start, end))
            piece = words[chance.randrange(len(words)) :][: chance.randint(1, 3)]
            yield piece[0].start(), piece[-1].end()


def type_piece(piece: str, position: int, chance: random.Random) -> Iterator[Patch]:
    typed = len(piece) - len(piece.lstrip())
    if typed:  # Enter, with the editor's own indentation
        yield position, 0, piece[:typed]
    while typed < len(piece):
        if chance.random() < _TYPO:
            yield position + typed, 0, chance.choice(string.ascii_lowercase)
            yield position + typed, 1, ""
        word = _WORD.match(piece, typed) if chance.random() < _COMPLETED else None
        keys = word[0] if word else piece[typed]
        yield position + typed, 0, keys
        typed += len(keys)
