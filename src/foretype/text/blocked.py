"""Blocked words. They are looked for in text, so neither letter case nor the spelling in tokens matters.

Whether "ass" is a whole word shows only with what follows it. So an answer is held back while it may be about to hold a
blocked word, and ends before one that it does hold.
"""

import re
import unicodedata
from codecs import utf_8_decode
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from marisa_trie import Trie

from foretype.text.list_file import ListFileError, read_entries
from foretype.text.words import without_case

MAX_WORDS = 20_000  # in a file, or for a key
MAX_FILE_BYTES = 256 << 10
MAX_WORD_CHARACTERS = 100
CONTEXT_CHARACTERS = 512  # of the text before the cursor, in which a blocked word may begin

# Thai, Lao, Burmese, Khmer, Japanese and Chinese are written without spaces, so a word may begin at any character.
_is_unspaced = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]").match
_is_several = re.compile(r"\w\s*[,;|]\s*\w").search


class BlockedWords:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = sorted({without_case(word).strip() for word in words} - {""})
        self.longest = max(map(len, self._words), default=0)

    def __len__(self) -> int:
        return len(self._words)

    @cached_property
    def trie(self) -> Trie:
        return Trie(self._words, num_tries=1)

    @cached_property
    def as_text(self) -> str:
        """One word a line, as a ranked list's request carries them."""
        return "\n".join(self._words)


@lru_cache(maxsize=32)
def from_text(text: str) -> BlockedWords:
    """The reverse of `as_text`."""
    return BlockedWords(text.split("\n"))


def read_blocked(path: Path) -> BlockedWords:
    words = []
    for number, word, _ in read_entries(path, MAX_FILE_BYTES):
        if len(word) > MAX_WORD_CHARACTERS:
            raise ListFileError(path, f"has {len(word)} characters, and the limit is {MAX_WORD_CHARACTERS}", number)
        if _is_several(word):  # taken as one entry, it would block none of them
            raise ListFileError(path, "seems to hold several words, with commas or the like; give one a line", number)
        words.append(word.rstrip(",;"))
        if len(words) > MAX_WORDS:
            raise ListFileError(path, f"has more than {MAX_WORDS:,} words")
    if not words and path.stat().st_size < len("# none"):  # a failed export must not unblock everything
        raise ListFileError(path, "is empty; to block nothing, give it the line '# none'")
    return BlockedWords(words)


class WordFilter:
    """Reads one answer. A word counts if it ends at the cursor or later, so an earlier one of the user's does not."""

    def __init__(self, lists: Sequence[BlockedWords], before: str) -> None:
        self._lists = lists
        # The folded text from the character before the first place where a blocked word may still begin.
        self._text = (" " + without_case(before))[-max(each.longest for each in lists) - 1 :]
        self._cursor = len(self._text)
        self._read = 0
        self.cleared = 0  # bytes that may be shown, whatever follows them
        self.has_found = False
        self.read(b"", is_whole=False)

    def read(self, answer: bytes | bytearray, is_whole: bool) -> None:
        """`answer` begins with what it was in the last call. An unfinished last character is never shown."""
        new, size = utf_8_decode(answer[self._read :], "replace", False)
        self._read += size
        self._text = self._joined(new)
        self.has_found, open_from = self._scan(self._text, is_whole)
        if self.has_found:
            return
        if is_whole or open_from == len(self._text):
            self.cleared = len(answer) if is_whole else self._read
        self._text, self._cursor = self._text[open_from - 1 :], self._cursor - open_from + 1

    def finds_any_in(self, more: str, is_whole: bool) -> bool:
        """Whether it would, if the answer went on with this."""
        return self._scan(self._joined(more), is_whole)[0]

    def _joined(self, more: str) -> str:
        more = without_case(more)
        return self._text + (more.lstrip() if self._text.endswith(" ") else more)

    def _scan(self, text: str, is_whole: bool) -> tuple[bool, int]:
        """Whether it has a blocked word, and else the first place where one may yet turn out to begin."""
        open_from = len(text)
        for start in range(len(text) - 1, 0, -1):
            if text[start] == " " or not _is_boundary(text[start - 1], text[start]):
                continue
            for words in self._lists:
                rest = text[start : start + words.longest + 1]
                for word in words.trie.prefixes(rest):
                    end = start + len(word)
                    has_ended = _is_boundary(text[end - 1], text[end]) if end < len(text) else is_whole
                    if has_ended and end >= self._cursor:
                        return True, start
                if next(words.trie.iterkeys(rest), None):
                    open_from = start
        return False, open_from


def _is_boundary(before: str, after: str) -> bool:
    if _is_mark(after):
        return False
    is_one_word = (before.isalnum() or _is_mark(before)) and after.isalnum()
    return not is_one_word or (not (before + after).isascii() and bool(_is_unspaced(before) or _is_unspaced(after)))


def _is_mark(character: str) -> bool:
    """An accent or a vowel sign, which makes another letter of the one before it. A variation selector does not."""
    return "\u0300" <= character < "\ufe00" and unicodedata.category(character).startswith("M")
