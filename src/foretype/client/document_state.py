"""The client's copy of a document, and the messages that keep the server's equal to it. It does no I/O."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterator, Mapping

from foretype.client.requests import Options, complete_request
from foretype.text.document import MAX_EDITS, Document, PositionUnit
from foretype.text.workspace_limits import MAX_FILE_CHARACTERS, MAX_FILES, LatestFiles
from foretype.v1 import completion_pb2 as pb

_UNITS = {"code-points": pb.POSITION_UNIT_CODE_POINTS, "utf-16": pb.POSITION_UNIT_UTF16, "utf-8": pb.POSITION_UNIT_UTF8}
_CHARACTERS_A_MESSAGE = 2 * MAX_FILE_CHARACTERS  # of files, which is well within a message's limit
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
        self._files: LatestFiles[pb.ContextFile] = LatestFiles()  # as the server's workspace has them
        self._unsent_files: set[str] = set()  # these two hold paths
        self._removed_files: set[str] = set()

    @property
    def has_unsent_text(self) -> bool:
        """Other than edits."""
        return self._unsent is None or bool(self._unsent_files)

    def edit(self, position: int, deleted: int, text: str) -> None:
        self.document.replace(position, deleted, text)
        self._inserted += len(text)
        if self._unsent is None:
            return
        is_too_much = len(self._unsent) >= MAX_EDITS or self._inserted > self.document.length
        if is_too_much or _SURROGATE.search(text):  # in the whole text, half of a pair may find its other half
            self._unsent = None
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

    def set_files(self, files: Mapping[str, str | None]) -> None:
        if "" in files:
            raise ValueError("a file of the workspace needs a path")
        for path, text in files.items():
            if text is None:
                self._files.remove(path)
                self._removed_files.add(path)
            else:
                self._keep_file(path, text)
                self._unsent_files.add(path)

    def switch_to(self, text: str, options: Options) -> None:
        path = self._options.get("path", "")
        self.set_options(options)
        if path not in ("", self._options.get("path")):
            self._keep_file(path, self.document.text)
            # Otherwise the server keeps its own copy, which is the same.
            if self._unsent != [] or path in self._removed_files:
                self._unsent_files.add(path)
        self.document = Document(text, self.document.unit)
        self._unsent = None

    def start_over(self) -> None:
        """The next messages are for a new call, and send everything again."""
        self._unsent = None
        self._unsent_files, self._removed_files = {file.path for file in self._files.oldest_first()}, set()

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
        is_opened = bool(messages)
        for change in self._changes_of_files():
            change.version = self.version = self.version + 1
            messages.append(pb.EditRequest(change=change))
        self.version += 1
        change = pb.Change(version=self.version, edits=self._unsent, length=self.document.length, cursor=cursor)
        if moved_to is not None:
            change.moved_to = moved_to
        if self._options_changed and not is_opened:
            change.options.CopyFrom(self._options_message)
        self._unsent, self._inserted, self._options_changed = [], 0, False
        return [*messages, pb.EditRequest(change=change)]

    def _keep_file(self, path: str, text: str) -> None:
        kept = _sendable(text[:MAX_FILE_CHARACTERS])
        self._files.set(path, pb.ContextFile(path=_sendable(path), text=kept), len(kept))

    def _changes_of_files(self) -> Iterator[pb.Change]:
        removed = list(map(_sendable, sorted(self._removed_files)))
        for start in range(0, len(removed), MAX_FILES):
            yield pb.Change(removed_files=removed[start : start + MAX_FILES])
        unsent = set(map(_sendable, self._unsent_files))
        change, characters = pb.Change(), 0
        for file in self._files.oldest_first() if unsent else ():
            if file.path in unsent:
                change.files.append(file)
                if (characters := characters + len(file.text)) >= _CHARACTERS_A_MESSAGE:
                    yield change
                    change, characters = pb.Change(), 0
        if change.files:
            yield change
        self._unsent_files, self._removed_files = set(), set()


def _sendable(text: str) -> str:
    """Protobuf cannot carry half of a surrogate pair. U+FFFD takes its place, and is as long in every unit."""
    return _SURROGATE.sub("\ufffd", text)


def _shared_length(one: str, other: str) -> int:
    """By bisection, since comparing slices is far quicker than comparing characters one by one."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[: at + 1] != other[: at + 1])
