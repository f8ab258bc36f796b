"""The other files of a workspace, without their secrets, and which of them are worth searching for a word."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from zlib import crc32

from foretype.text.line_endings import normalize_newlines
from foretype.text.redaction import without_secrets
from foretype.text.workspace_limits import MAX_FILE_CHARACTERS
from foretype_gateway.workspace.definitions import Definitions, definitions_in

WORD_BYTES = rb"\w\x80-\xff"  # for a character class. Counts are made in UTF-8, as a token may hold half a character.
SEARCHED_BYTES = 64 << 10  # of other files, for one word
_ALWAYS_SEARCHED_BYTES = 24 << 10  # the latest files, whatever words they have
_START_LENGTHS = (1, 3, 5)
_FILTER_BYTES = 2048
_OVERHEAD_BYTES = 256  # of a file, and of each definition
_words_of = re.compile(rb"[%b]+" % WORD_BYTES).findall


def as_bytes(text: str) -> bytes:
    return normalize_newlines(text).encode(errors="replace")


class IndexedFile(NamedTuple):
    path: str
    text: bytes
    words: bytes  # each of its words once, after a space
    word_starts: bytes  # a Bloom filter of their first letters, which spares most files even that search
    definitions: Definitions

    @classmethod
    def of(cls, path: str, text: str) -> "IndexedFile":
        data = as_bytes(without_secrets(path, text[:MAX_FILE_CHARACTERS]))
        words, word_starts = set(_words_of(data)), bytearray(_FILTER_BYTES)
        for start in {word[:length] for word in words for length in _START_LENGTHS}:
            index, bit = _in_filter(start)
            word_starts[index] |= bit
        return cls(path, data, b" ".join([b"", *words]), bytes(word_starts), definitions_in(data))

    @property
    def size_bytes(self) -> int:
        return sum(map(len, (self.path, self.text, self.words, self.word_starts))) + _OVERHEAD_BYTES * (
            1 + len(self.definitions)
        )


def text_to_search(files: Sequence[IndexedFile], word: bytes) -> bytes:
    """Of the latest files and those with a word that begins with `word`. `files` has the latest first."""
    needle, texts, size = b" " + word, [], 0
    index, bit = _in_filter(word[: max([length for length in _START_LENGTHS if length <= len(word)], default=0)])
    for file in files:
        if size < _ALWAYS_SEARCHED_BYTES or (file.word_starts[index] & bit and needle in file.words):
            texts.append(file.text)
            size += len(file.text)
            if size >= SEARCHED_BYTES:
                break
    return b"\n".join(texts)


def _in_filter(start: bytes) -> tuple[int, int]:
    """Its byte, and its bit in that."""
    index, bit = divmod(crc32(start) % (8 * _FILTER_BYTES), 8)
    return index, 1 << bit


def unindexed(texts: Iterable[str]) -> list[IndexedFile]:
    """A request's own context files, the most useful first. They last for one keystroke, so no index would pay."""
    kept: list[bytes] = []
    room = SEARCHED_BYTES
    for text in texts:
        kept.append(as_bytes(text[:room]))
        if (room := room - len(kept[-1])) <= 0:
            break
    return [IndexedFile("", b"\n".join(kept), b"", bytes(_FILTER_BYTES), {})] if kept else []
