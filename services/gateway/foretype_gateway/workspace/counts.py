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
_indentation = re.compile(rb"[ \t]*").match


class Source(StrEnum):
    ABOVE = "above"  # the cursor, in its own file
    BELOW = "below"
    FILES = "files"
    WRITTEN = "written"
    DELETED = "deleted"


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


class Counts:
    """For one request."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._files_by_word: dict[bytes, bytes] = {}

    def places(self, before: bytes) -> list[Place]:
        """`before` is the text before the cursor, with the suggestion so far."""
        above, _, line = before[-_LINE_BYTES:].rpartition(b"\n")
        line, line_above = line.lstrip(), above.rstrip().rpartition(b"\n")[2].strip()
        if line:
            starts = [unit.start() for unit in _units_of(line)]
            ends_of_line = [line[starts[-count] :] for count in _MATCHED_UNITS if count <= len(starts)]
        elif line_above:
            ends_of_line = [line_above[-_LINE_ABOVE_BYTES:] + b"\n"]
        else:
            return []
        workspace = self._workspace
        sources = (
            (Source.ABOVE, workspace.above, True),
            (Source.BELOW, workspace.below, False),
            (Source.FILES, self._files_with_last_word_of(line or line_above), False),
            (Source.WRITTEN, workspace.written, True),
            (Source.DELETED, workspace.deleted, True),
        )
        found = []
        for source, text, is_backwards in sources:
            for at in _ends_of_matches(text, ends_of_line, is_backwards) if text else ():
                level = 0
                while level + 1 < len(ends_of_line) and text.endswith(ends_of_line[level + 1], 0, at):
                    level += 1
                is_whole = follows_same = False
                if not line:
                    at = _indentation(text, at).end()  # type: ignore[union-attr]  # it always matches
                elif text.endswith(line, 0, at):
                    start = at - len(line)
                    earlier, _, indentation = text[max(start - _LINE_BYTES, 0) : start].rpartition(b"\n")
                    is_whole = not indentation.strip()
                    follows_same = is_whole and bool(line_above) and earlier.rstrip().endswith(line_above)
                distance = len(text) - at if is_backwards else at
                found.append(Place(text, at, source, distance, level, len(ends_of_line[level]), is_whole, follows_same))
        return found

    def _files_with_last_word_of(self, line: bytes) -> bytes:
        if not self._workspace.files:
            return b""
        word = next((unit[0] for unit in reversed(list(_units_of(line))) if is_word(unit[0])), b"")
        if word not in self._files_by_word:
            self._files_by_word = {word: text_to_search(self._workspace.files, word)}
        return self._files_by_word[word]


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
