"""An editor's text, addressed by line and character. An edit costs what it changes, however long the text is."""

import re
from typing import NamedTuple

from foretype.text.document import Document, PositionUnit

_AFTER_ANY_BREAK = re.compile(r"(?<=\n)|(?<=\r)(?!\n)")
_AFTER_LF = re.compile(r"(?<=\n)")

Place = tuple[int, int]  # a line and a character, from 0


class Edit(NamedTuple):
    position: int
    deleted: int
    text: str


class Buffer:
    """Characters and positions count in the document's unit. A place inside a character raises ValueError.

    LSP ends a line at LF, CRLF or CR. With `only_lf`, a CR is an ordinary character.
    """

    def __init__(self, text: str, unit: PositionUnit, only_lf: bool = False) -> None:
        self.document = Document(text, unit)
        self._only_lf = only_lf and ("\n" in text or "\r" not in text)  # a file may still be all CRs
        self._lengths = self._lengths_of(text)  # of each line, with its ending. The last has none.
        self._known_line = self._known_start = 0  # the last that was looked up, as the next is usually near

    def position_of(self, place: Place) -> int:
        """A place beyond the end of its line, or of the text, means that end."""
        line, character = place
        if line >= len(self._lengths):
            return self.document.length
        start = self._start_of(line)
        end = start + self._lengths[line]
        if line < len(self._lengths) - 1:
            has_crlf = not self._only_lf and self.document.around(end, 2, 0)[0].endswith("\r\n")
            end -= 2 if has_crlf else 1
        return min(start + character, end)

    def place_of(self, line: int, position: int) -> Place:
        """For a position on this line."""
        line = min(line, len(self._lengths) - 1)
        return line, position - self._start_of(line)

    def replace(self, start: Place, end: Place, text: str) -> Edit:
        position = self.position_of(start)
        edit = Edit(position, self.position_of(end) - position, text)
        first, last = (min(line, len(self._lengths) - 1) for line, _ in (start, end))
        length_before = self.document.length
        self.document.replace(*edit)
        growth = self.document.length - length_before
        line_start = self._start_of(first)  # before any length changes, so that the known line is not a later one
        keeps_its_start = bool(text) or position > line_start
        if first == last and keeps_its_start and "\n" not in text and "\r" not in text:
            self._lengths[first] += growth
            return edit
        first = max(first - 1, 0)  # a CR that ends the line above may now be half of a CRLF
        length = sum(self._lengths[first : last + 1]) + growth
        lengths = self._lengths_of(self.document.around(self._start_of(first), 0, length)[1])
        is_at_the_end = last == len(self._lengths) - 1
        self._lengths[first : last + 1] = lengths if is_at_the_end else lengths[:-1]
        return edit

    def _lengths_of(self, text: str) -> list[int]:
        breaks = _AFTER_LF if self._only_lf else _AFTER_ANY_BREAK
        return [self.document.length_of(line) for line in breaks.split(text)]

    def _start_of(self, line: int) -> int:
        """It becomes the known line, whose start no edit of that line or of later ones moves."""
        known = self._known_line
        self._known_start += sum(self._lengths[known:line]) - sum(self._lengths[line:known])
        self._known_line = line
        return self._known_start
