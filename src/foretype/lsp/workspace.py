"""Which other files the gateway is to have beside the one in use, and which of them it has yet to be sent."""

import asyncio
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from foretype.lsp.exclusions import Excluded
from foretype.lsp.files import OpenFile, name_within
from foretype.lsp.nearby import may_be_sent_unopened, read_nearby_files
from foretype.lsp.settings import LspSettings

MOST_OPEN_FILES = 32  # the latest used
_WITH_A_KEYSTROKE = 32 << 10  # characters, or else one file. The gateway indexes them before it answers.
_READ_AGAIN_S = 60.0

_Version = tuple[OpenFile, int] | str  # of a file that is not open, its text


class Workspace:
    def __init__(self, settings: LspSettings, roots: Sequence[Path]) -> None:
        self._is_on = settings.workspace is not False
        self._reads_files = self._is_on and settings.unopened_files
        self._roots = roots
        self._open: dict[OpenFile, None] = {}  # the least recently used first
        self._unopened: dict[Path, str] = {}  # the nearest first
        self._sent: dict[str, _Version] = {}  # by name
        self._may_differ = False
        self._reading: asyncio.Task[None] | None = None
        self._read_for: tuple[Path, str] | None = None  # a folder and an extension
        self._read_at = 0.0

    @property
    def has_open_files(self) -> bool:
        return bool(self._open)

    def note_open(self, file: OpenFile) -> None:
        """It has been opened or changed."""
        self._open.pop(file, None)
        self._open[file] = None
        self._may_differ = True

    def note_closed(self, file: OpenFile) -> None:
        self._open.pop(file, None)
        self._may_differ = True

    def note_in_use(self, file: OpenFile, earlier: OpenFile | None) -> None:
        """A stream keeps its earlier document as a file, without being sent it again."""
        if earlier:
            self._sent[earlier.name_within(self._roots)] = earlier, earlier.version
        self._sent[file.name_within(self._roots)] = ""  # in case it is closed before the next
        self.note_open(file)

    def note_forgotten(self) -> None:
        self._sent.clear()
        self._may_differ = True

    def changes(self, in_use: OpenFile, is_awaited: bool, is_sent_anew: bool) -> dict[str, str | None]:
        """For `set_files`. If all `is_sent_anew`, as after a lost stream, each file is judged again first."""
        self._read_if_due(in_use.path)
        if not (self._may_differ or is_sent_anew):
            return {}
        own_name, wanted = in_use.name_within(self._roots), self._wanted() if self._is_on else {}
        wanted.pop(own_name, None)
        changes: dict[str, str | None] = dict.fromkeys(self._sent.keys() - wanted.keys() - {own_name})
        for name in changes:
            del self._sent[name]
        characters, self._may_differ = 0, False
        for name, version in wanted.items():
            if self._sent.get(name) == version:
                continue
            if is_awaited and characters >= _WITH_A_KEYSTROKE:
                self._may_differ = True
                break
            text = version if isinstance(version, str) else version[0].buffer.document.text
            changes[name], self._sent[name] = text, version
            characters += len(text)
        return dict(reversed(changes.items()))

    def _wanted(self) -> dict[str, _Version]:
        """The most useful first."""
        wanted: dict[str, _Version] = {}
        for file in islice(reversed(self._open), MOST_OPEN_FILES):
            if _may_be_sent(file):
                wanted.setdefault(file.name_within(self._roots), (file, file.version))
        open_paths = {file.path for file in self._open}
        for path, text in self._unopened.items():
            if path not in open_paths and may_be_sent_unopened(path):
                wanted.setdefault(name_within(path, self._roots), text)
        return wanted

    def _read_if_due(self, path: Path) -> None:
        if not self._reads_files or (self._reading and not self._reading.done()):
            return
        if self._read_for != (path.parent, path.suffix) or time.monotonic() - self._read_at > _READ_AGAIN_S:
            self._read_for, self._read_at = (path.parent, path.suffix), time.monotonic()
            self._reading = asyncio.create_task(self._read(path))

    async def _read(self, path: Path) -> None:
        self._unopened = await asyncio.to_thread(read_nearby_files, path, self._roots)
        self._may_differ = True


def _may_be_sent(file: OpenFile) -> bool:
    try:
        return not file.why_withheld()
    except Excluded:
        return False
