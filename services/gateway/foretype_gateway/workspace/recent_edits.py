"""The lines that an editor has lately written or deleted from, and what its last edit was."""

from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from foretype.text.document import Document
from foretype.text.redaction import without_secrets
from foretype_gateway.workspace.files import as_bytes

_WRITTEN_LINES = 64
_DELETIONS = 32
_LINE_REACH = 200  # positions on each side of an edit
_LONGEST_DELETION = 2000  # positions of it that are kept
_PAIRS = ("()", "[]", "{}", "''", '""', "``")  # the editor has closed what was typed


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

    def apply(self, document: Document, position: int, deleted: int, text: str) -> None:
        """Makes the edit, as `Document.replace` does."""
        last = self.last_edit_near(position)
        begins_deleting = deleted > 0 and not (last and last.kind is EditKind.DELETED)
        before = _lines_at(document, position, min(deleted, _LONGEST_DELETION)) if begins_deleting else None
        document.replace(position, deleted, text)
        if last is None:
            self._leave_line()
        if before:
            self._deleted.append(_Entry(before.text))
        if last and "\n" in text:
            self._leave_line(_lines_at(document, position, 0))
            last = None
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

    def _leave_line(self, as_it_is_now: _Line | None = None) -> None:
        line = as_it_is_now or self._line
        if line and line.text.strip():
            self._written.append(_Entry(line.text))


def _lines_at(document: Document, position: int, length: int) -> _Line | None:
    """The whole lines that this range touches. None for a position that is not in the text."""
    try:
        before, after = document.around(position, _LINE_REACH, length + _LINE_REACH)
    except ValueError:
        return None
    end = after.find("\n", length)
    before, after = before.rpartition("\n")[2], after[:end] if end >= 0 else after
    return _Line(before + after, position - document.length_of(before), position + document.length_of(after))


def _kind_of(deleted: int, text: str) -> EditKind:
    if not text:
        return EditKind.DELETED
    if text in _PAIRS:
        return EditKind.PAIRED
    is_one_key = (len(text) == 1 and not deleted) or ("\n" in text and text.isspace())
    return EditKind.TYPED if is_one_key else EditKind.INSERTED


def _joined(entries: deque[_Entry]) -> bytes:
    return as_bytes("".join([entry.text + "\n" for entry in entries]))
