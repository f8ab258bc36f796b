"""A file that the editor has open."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from urllib.parse import unquote, urlsplit

from pygls.uris import to_fs_path

from foretype.lsp.buffer import Buffer, Edit, Place
from foretype.lsp.exclusions import KEY_REACH, why_excluded
from foretype.text.document import MAX_DOCUMENT_LENGTH, PositionUnit
from foretype.text.secret_files import holds_private_key

_LONGEST_PATH = 4096  # that a gateway takes
_NO_NAME = "untitled"


class OpenFile:
    def __init__(self, path: Path, language: str, text: str, unit: PositionUnit, only_lf: bool) -> None:
        self.path = path
        self.language = language
        self.buffer = Buffer(text, unit, only_lf)
        self.version = 0  # our own count of its changes, as a request names none
        self.cursor: Place | None = None  # where it was last known to be
        self._only_lf = only_lf
        # It stays set, since the rest of a key is still there when its header has been deleted.
        self._has_held_a_key = holds_private_key(text)

    def replace(self, start: Place, end: Place, text: str) -> Edit:
        self.version += 1
        edit = self.buffer.replace(start, end, text)
        document = self.buffer.document
        line_start = self.buffer.position_of((start[0], 0))  # unlike the edit's own start, never inside a character
        reach = edit.position - line_start + document.length_of(text) + KEY_REACH
        self._has_held_a_key |= holds_private_key("".join(document.around(line_start, KEY_REACH, reach)))
        return edit

    def set_text(self, text: str) -> None:
        self.version += 1
        self.buffer = Buffer(text, self.buffer.document.unit, self._only_lf)
        self._has_held_a_key |= holds_private_key(text)

    def why_withheld(self) -> str:
        """Empty if it may be sent. Raises UnusableList."""
        if self._has_held_a_key:
            return "it has held a private key since it was opened"
        if self.buffer.document.length > MAX_DOCUMENT_LENGTH:
            return f"it is longer than {MAX_DOCUMENT_LENGTH:,} positions"
        return why_excluded(self.path, self.language)

    def name_within(self, roots: Sequence[PurePath]) -> str:
        return name_within(self.path, roots)


def name_within(path: PurePath, roots: Sequence[PurePath]) -> str:
    """What the gateway is told. The folders above the project are not its business."""
    names = [path.relative_to(root).as_posix() for root in roots if path.is_relative_to(root)]
    return min(names, key=len, default=path.name)[-_LONGEST_PATH:] or _NO_NAME


def path_of(uri: str) -> Path:
    """Under other schemes, such as a notebook's cell or an older revision, the path still says which file it is."""
    return Path(to_fs_path(uri) or unquote(urlsplit(uri).path))
