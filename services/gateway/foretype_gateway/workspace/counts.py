"""Finds what has followed the text before the cursor elsewhere in a workspace.

Nothing is indexed but the words of other files. Each source is searched for the line's last word or symbol, and then
for longer ends of the line, for as long as the shorter one has more places than are wanted.
"""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from foretype_gateway.workspace.files import WORD_BYTES, IndexedFile, text_to_search
from foretype_gateway.workspace.recent_edits import LastEdit

REACH = 64 << 10  # of the edited file, on each side of the cursor
_PLACES = 6  # the nearest, for each source and length of match
_MOST_TRIES = 4 * _PLACES  # since a match that begins inside a word does not count
_MATCHED_UNITS = (1, 2, 3, 5, 8)  # words and symbols
_LINE_BYTES = 300
_LINE_ABOVE_BYTES = 40

_units_of = re.compile(rb"[%b]+|\S" % WORD_BYTES).finditer
is_word = re.compile(rb"[%b]" % WORD_BYTES).match


class Source(StrEnum):
    ABOVE = "above"  # the cursor, in its own file
    BELOW = "below"
    FILES = "files"
    WRITTEN = "written"
    DELETED = "deleted"


_READ_BACKWARDS = (Source.ABOVE, Source.WRITTEN, Source.DELETED)  # whose nearest places are their last


class Workspace(NamedTuple):
    """As one request sees it. Texts are UTF-8, with LF."""

    above: bytes
    below: bytes
    files: Sequence[IndexedFile] = ()  # the latest first
    written: bytes = b""
    deleted: bytes = b""
    last_edit: LastEdit | None = None
    rest_of_new_name: bytes = b""  # where a word is being replaced as it was elsewhere


class Place(NamedTuple):
    """Where the same text stands as before the cursor. What followed it is `text[at:]`."""

    text: bytes
    at: int
    source: Source
    distance: int  # in bytes: from the cursor, or in recent edits from the latest
    level: int  # 0 for the shortest match, and one more for each longer end of the line that matches
    matched_bytes: int
    is_whole_line: bool
    follows_same_line: bool

    @property
    def is_in_a_word(self) -> bool:
        return bool(is_word(self.text, self.at) and is_word(self.text, self.at - 1))

    def agrees_with(self, piece: bytes) -> bool:
        return bool(piece) and self.text.startswith(piece, self.at)


class Query:
    """What is looked for."""

    def __init__(self, before: bytes) -> None:
        """`before` is the text before the cursor, with the suggestion so far."""
        above, _, line = before[-_LINE_BYTES:].rpartition(b"\n")
        self.line, self.line_above = line.lstrip(), above.rstrip().rpartition(b"\n")[2].strip()
        units = list(_units_of(self.line or self.line_above))
        self.last_word = next((unit[0] for unit in reversed(units) if is_word(unit[0])), b"")
        if self.line:
            self.needles = [self.line[units[-count].start() :] for count in _MATCHED_UNITS if count <= len(units)]
        else:
            self.needles = [self.line_above[-_LINE_ABOVE_BYTES:] + b"\n"] if self.line_above else []

    def place(self, text: bytes, at: int, source: Source) -> Place:
        """The shortest needle ends there."""
        line, needles, level = self.line, self.needles, 0
        while level + 1 < len(needles) and text.endswith(needles[level + 1], 0, at):
            level += 1
        is_whole = follows_same = False
        if not line:
            indented = text[at : at + _LINE_BYTES]
            at += len(indented) - len(indented.lstrip(b" \t"))
        elif text.endswith(line, 0, at):
            start = at - len(line)
            earlier, _, indentation = text[max(start - _LINE_BYTES, 0) : start].rpartition(b"\n")
            is_whole = not indentation.strip()
            follows_same = is_whole and bool(self.line_above) and earlier.rstrip().endswith(self.line_above)
        distance = len(text) - at if source in _READ_BACKWARDS else at
        return Place(text, at, source, distance, level, len(needles[level]), is_whole, follows_same)


def find_places(workspace: Workspace, query: Query) -> list[Place]:
    if not query.needles:
        return []
    sources = {
        Source.ABOVE: workspace.above,
        Source.BELOW: workspace.below,
        Source.FILES: text_to_search(workspace.files, query.last_word),
        Source.WRITTEN: workspace.written,
        Source.DELETED: workspace.deleted,
    }
    return [
        query.place(text, at, source)
        for source, text in sources.items()
        for at in _ends_of_matches(text, query.needles, source in _READ_BACKWARDS)
    ]


def follow_places(places: list[Place], piece: bytes, query: Query) -> list[Place]:
    """Those that go on with the piece, moved beyond it. This spares a search for most of a suggestion's pieces."""
    if not query.line or b"\n" in piece or piece.isspace():
        return []
    agreeing = (place for place in places if place.agrees_with(piece))
    return [query.place(place.text, place.at + len(piece), place.source) for place in agreeing]


def _ends_of_matches(text: bytes, needles: list[bytes], is_backwards: bool) -> list[int]:
    """Each needle ends with the one before it. A match at the very end has nothing after it, and is left out."""
    ends: set[int] = set()
    for needle in needles:
        begins_word, wanted, resume = is_word(needle), _PLACES, len(text) - 1 if is_backwards else 0
        for _ in range(_MOST_TRIES):
            start = text.rfind(needle, 0, resume) if is_backwards else text.find(needle, resume, -1)
            if start < 0:
                return sorted(ends)  # these are all there are, so they include every longer match
            resume = start + len(needle) - 1 if is_backwards else start + 1
            if not (begins_word and start and is_word(text, start - 1)):
                ends.add(start + len(needle))
                if not (wanted := wanted - 1):
                    break
    return sorted(ends)
