"""The client's copy of a document, and the messages that keep the server's equal to it. It does no I/O."""

import re
import secrets
from bisect import bisect_left

from foretype.client.requests import Options, complete_request
from foretype.text.document import MAX_EDITS, Document, PositionUnit
from foretype.v1 import completion_pb2 as pb

_UNITS = {"code-points": pb.POSITION_UNIT_CODE_POINTS, "utf-16": pb.POSITION_UNIT_UTF16, "utf-8": pb.POSITION_UNIT_UTF8}
_SURROGATE = re.compile("[\ud800-\udfff]")


class DocumentState:
    def __init__(self, text: str, unit: PositionUnit, before: int | None, after: int | None, options: Options) -> None:
        if unit not in _UNITS:
            raise ValueError(f"unit must be one of {', '.join(_UNITS)}")
        self.document = Document(text, unit)
        self.version = 0
        self._before, self._after = before, after
        # The session outlasts the call, so a document that is opened again stays with its decode worker.
        self._options = Options(session=secrets.token_hex(12)) | options
        self._options_message = complete_request("", self._options)
        self._options_changed = False
        self._unsent: list[pb.TextEdit] | None = None  # None while the whole text has to be sent
        self._inserted = 0  # characters in those edits

    def edit(self, position: int, deleted: int, text: str) -> None:
        self.document.replace(position, deleted, text)
        self._inserted += len(text)
        if self._unsent is None:
            return
        is_too_much = len(self._unsent) >= MAX_EDITS or self._inserted > self.document.length
        if is_too_much or _SURROGATE.search(text):  # in the whole text, half of a pair may find its other half
            self.start_over()
        else:
            self._unsent.append(pb.TextEdit(position=position, deleted=deleted, text=text))

    def set_text(self, text: str) -> None:
        """Becomes one edit, of what lies between the start and the end that the two texts share."""
        old = self.document.text
        if text == old:
            return
        start = _shared_length(old, text)
        end = _shared_length(old[start:][::-1], text[start:][::-1])
        length_of = self.document.length_of
        self.edit(length_of(old[:start]), length_of(old[start : len(old) - end]), text[start : len(text) - end])

    def set_options(self, options: Options) -> None:
        self._options_message = complete_request("", self._options | options)
        self._options |= options
        self._options_changed = True

    def start_over(self) -> None:
        """The next messages open the document again."""
        self._unsent = None

    def messages(self, cursor: int | None, moved_to: int | None = None) -> list[pb.EditRequest]:
        """They bring the server up to date, and ask for a suggestion if there is a cursor."""
        messages = []
        if self._unsent is None:
            opening = pb.Open(
                text=_sendable(self.document.text),
                version=self.version,
                unit=_UNITS[self.document.unit],
                options=self._options_message,
                characters_before=self._before,
                characters_after=self._after,
            )
            messages.append(pb.EditRequest(open=opening))
        self.version += 1
        change = pb.Change(version=self.version, edits=self._unsent, length=self.document.length, cursor=cursor)
        if moved_to is not None:
            change.moved_to = moved_to
        if self._options_changed and not messages:
            change.options.CopyFrom(self._options_message)
        self._unsent, self._inserted, self._options_changed = [], 0, False
        return [*messages, pb.EditRequest(change=change)]


def _sendable(text: str) -> str:
    """Protobuf cannot carry half of a surrogate pair. U+FFFD takes its place, and is as long in every unit."""
    return _SURROGATE.sub("\ufffd", text)


def _shared_length(one: str, other: str) -> int:
    """By bisection, since comparing slices is far quicker than comparing characters one by one."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[: at + 1] != other[: at + 1])
