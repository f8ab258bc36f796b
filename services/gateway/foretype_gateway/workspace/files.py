"""The other files of a workspace, without their secrets, and which of them are worth searching for a word."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from foretype.text.line_endings import normalize_newlines
from foretype.text.redaction import without_secrets
from foretype.text.workspace_limits import MAX_FILE_CHARACTERS
from foretype_gateway.workspace.definitions import Definitions, definitions_in

WORD_BYTES = rb"\w\x80-\xff"  # for a character class. Counts are made in UTF-8, as a token may hold half a character.
SEARCHED_BYTES = 96 << 10  # of other files, for one word
_ALWAYS_SEARCHED_BYTES = 32 << 10  # the latest files, whatever words they have
_OVERHEAD_BYTES = 256  # of a file, and of each definition
_words_of = re.compile(rb"[%b]+" % WORD_BYTES).findall


def as_bytes(text: str) -> bytes:
    return normalize_newlines(text).encode(errors="replace")


class IndexedFile(NamedTuple):
    path: str
    text: bytes
    words: bytes  # each of its words once, with a space on either side
    definitions: Definitions

    @classmethod
    def of(cls, path: str, text: str) -> "IndexedFile":
        data = as_bytes(without_secrets(path, text[:MAX_FILE_CHARACTERS]))
        return cls(path, data, b" %b " % b" ".join(dict.fromkeys(_words_of(data))), definitions_in(data))

    @property
    def size_bytes(self) -> int:
        return len(self.path) + len(self.text) + len(self.words) + _OVERHEAD_BYTES * (1 + len(self.definitions))


def text_to_search(files: Sequence[IndexedFile], word: bytes) -> bytes:
    """Of the latest files and those with a word that begins with `word`. `files` has the latest first."""
    needle, texts, size = b" " + word, [], 0
    for file in files:
        if size < _ALWAYS_SEARCHED_BYTES or (word and needle in file.words):
            texts.append(file.text)
            size += len(file.text)
            if size >= SEARCHED_BYTES:
                break
    return b"\n".join(texts)


def unindexed(texts: Iterable[str]) -> list[IndexedFile]:
    """A request's own context files, the most useful first. They last for one keystroke, so no index would pay."""
    kept: list[bytes] = []
    room = SEARCHED_BYTES
    for text in texts:
        kept.append(as_bytes(text[:room]))
        if (room := room - len(kept[-1])) <= 0:
            break
    return [IndexedFile("", b"\n".join(kept), b"", {})] if kept else []
