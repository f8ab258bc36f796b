"""The lines that an editor has lately written or deleted from, and what its last edit was."""

import re
from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from cachetools import LRUCache

from foretype.kv import common_length
from foretype.text.document import CLOSED_PAIRS, Document
from foretype.text.redaction import without_secrets
from foretype_gateway.workspace.files import as_bytes

_WRITTEN_LINES = 64
_DELETIONS = 32
_RENAMES = 16
_LINE_REACH = 200  # positions on each side of an edit
_LONGEST_DELETION = 2000  # positions of it that are kept
_is_name = re.compile(r"\w+").fullmatch


class EditKind(Enum):
    TYPED = auto()  # a character, or a line break with its indentation
    PAIRED = auto()
    INSERTED = auto()  # by pasting, or from a menu
    DELETED = auto()


class LastEdit(NamedTuple):
    kind: EditKind
    edits_on_line: int  # in a row, with this one


class _Line(NamedTuple):
    text: str
    start: int  # these two are positions
    end: int


class _Entry(NamedTuple):
    text: str
    is_redacted: bool = False


class RecentEdits:
    def __init__(self) -> None:
        self._written: deque[_Entry] = deque(maxlen=_WRITTEN_LINES)  # each line as it was left
        self._deleted: deque[_Entry] = deque(maxlen=_DELETIONS)  # and as it was before a run of deletions
        self._line: _Line | None = None  # of the last edit, as that left it
        self._last: LastEdit | None = None
        self._line_as_found = ""  # before the first of those edits
        self._renames: LRUCache[str, str] = LRUCache(_RENAMES)  # the words that have taken others' places

    @property
    def size_bytes(self) -> int:
        return 4 * sum([len(entry.text) for entry in (*self._written, *self._deleted)])

    def written(self) -> bytes:
        """The latest last."""
        return _joined(self._written)

    def deleted(self) -> bytes:
        return _joined(self._deleted)

    def last_edit_near(self, cursor: int) -> LastEdit | None:
        """None if the cursor has moved to another line since."""
        return self._last if self._line and self._line.start <= cursor <= self._line.end else None

    def rest_of_new_name(self, document: Document, cursor: int) -> str:
        """If the word that is being replaced here was replaced elsewhere before: what is left to type of that one."""
        if not (self._line and self.last_edit_near(cursor)):
            return ""
        old, typed = _replaced_word(self._line_as_found, self._line.text)
        new = self._renames.get(old, "")
        before, after = document.around(cursor, document.length_of(typed), 1)
        is_at_its_end = before == typed and not _is_name(after)
        return new[len(typed) :] if is_at_its_end and new.startswith(typed) else ""

    def apply(self, document: Document, position: int, deleted: int, text: str) -> None:
        """Makes the edit, as `Document.replace` does."""
        last = self.last_edit_near(position)
        begins_deleting = deleted > 0 and not (last and last.kind is EditKind.DELETED)
        before = _lines_at(document, position, min(deleted, _LONGEST_DELETION)) if begins_deleting else None
        found = None if last else before or _lines_at(document, position, 0)
        document.replace(position, deleted, text)
        if last is None:
            self._leave_line()
            self._line_as_found = found.text if found else ""
        if before:
            self._deleted.append(_Entry(before.text))
        if last and "\n" in text:
            self._leave_line(_lines_at(document, position, 0))
            last, self._line_as_found = None, ""
        self._line = _lines_at(document, position + document.length_of(text), 0)
        self._last = LastEdit(_kind_of(deleted, text), last.edits_on_line + 1 if last else 1)

    def leave_document(self, path: str, holds_private_key: bool) -> None:
        """Its lines will now be suggested in other files. One line of a private key looks like no secret."""
        self._leave_line()
        self._line = self._last = None
        for entries in (self._written, self._deleted):
            for number, entry in enumerate(list(entries)):
                if not entry.is_redacted:
                    entries[number] = _Entry("" if holds_private_key else without_secrets(path, entry.text), True)
        allowed = "\n".join([entry.text for entry in self._written])
        for old in [old for old, new in self._renames.items() if new not in allowed]:
            del self._renames[old]

    def _leave_line(self, as_it_is_now: _Line | None = None) -> None:
        line = as_it_is_now or self._line
        if line and line.text.strip():
            self._written.append(_Entry(line.text))
            old, new = _replaced_word(self._line_as_found, line.text)
            if old and new:
                self._renames[old] = new


def _lines_at(document: Document, position: int, length: int) -> _Line | None:
    """The whole lines that this range touches. None for a position that is not in the text."""
    try:
        before, inside = document.around(position, _LINE_REACH, length)
        _, after = document.around(position + document.length_of(inside), 0, _LINE_REACH)
    except ValueError:
        return None
    before, after = before.rpartition("\n")[2], inside + after.partition("\n")[0]
    return _Line(before + after, position - document.length_of(before), position + document.length_of(after))


def _replaced_word(old_line: str, new_line: str) -> tuple[str, str]:
    """The one word in which two lines differ, as each has it. The new one may be empty. Both are if there is none."""
    start = common_length(old_line, new_line)
    end = common_length(old_line[start:][::-1], new_line[start:][::-1])
    while start and _is_name(old_line[start - 1]):
        start -= 1
    while end and _is_name(old_line[-end]):
        end -= 1
    old, new = old_line[start : len(old_line) - end], new_line[start : len(new_line) - end]
    return (old, new) if old != new and _is_name(old) and _is_name(new or old) else ("", "")


def _kind_of(deleted: int, text: str) -> EditKind:
    if not text:
        return EditKind.DELETED
    if text in CLOSED_PAIRS:
        return EditKind.PAIRED
    is_one_key = (len(text) == 1 and not deleted) or ("\n" in text and text.isspace())
    return EditKind.TYPED if is_one_key else EditKind.INSERTED


def _joined(entries: deque[_Entry]) -> bytes:
    return as_bytes("".join([entry.text + "\n" for entry in entries]))
