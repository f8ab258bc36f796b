"""Tokenizes only what is new. A keystroke's prompt is the last one plus a few characters, perhaps shifted.

Two caches hold the tokens of earlier text. A *passage* is a whole text, such as a suffix, the lines above the cursor
or the finished words of its line, so most keystrokes tokenize only their own word. A passage that is new is put
together from *chunks* of a few lines, which are found again wherever they now stand in it.
"""

import re
from itertools import product
from string import digits, punctuation
from sys import getsizeof
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache
from tokenizers import Encoding

from foretype.text.tokenizer import Tokenizer

PASSAGE_BYTES = 32 << 20
CHUNK_BYTES = 32 << 20
_ENTRY_BYTES = 450  # of a cache's entry, without its text and tokens
_LONGEST_PASSAGE = 1 << 16  # characters that are kept as one
_CHUNK = 256  # characters by which a chunk is looked up; it ends within them
_LONG_LINE = 128  # characters; a longer line becomes part of the passage above it in steps of so many
_SLICE = 4096  # characters
_TOKENS_A_CUT = 4  # the most that cutting a text is taken to add to its tokens
_BYTES_A_TOKEN = 6  # above the usual average, so a text of more than this many bytes times the room seldom fits
_CUT = re.compile(r"[A-Za-z](?=[ \n])")
_CUT_AFTER_SYMBOL = re.compile(r"[!-~](?= )")  # only near the cursor, to keep the last word short

_Key = tuple[str, bool, str]  # scope, markers and text


class Overflow(NamedTuple):
    characters: int = 0
    tokens: int = 0  # an estimate, from the part that was tokenized


_FITS = Overflow()


class _Encoded(NamedTuple):
    characters: int  # at the start of its key's text
    tokens: tuple[int, ...]
    size_bytes: int


class ChunkedEncoder:
    """Cuts text where a letter meets a space or a line break, if the tokenizer has nothing that spans such a place.

    Each cache scope has its own entries, or timing would reveal what another one has sent.
    `markers` is as in Tokenizer.encode.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        spellings = b"\0".join([*vocabulary.pieces, *(name.encode() for name in vocabulary.control)]).decode("latin-1")
        changes_spaces = tokenizer.implies_space or tokenizer.strips_spaces
        self._may_cut = vocabulary.is_byte_level and not (changes_spaces or _CUT.search(spellings))
        cuts = [_CUT.pattern]
        if not _CUT_AFTER_SYMBOL.search(spellings) and _starts_words_at_spaces(tokenizer):
            cuts.append(_CUT_AFTER_SYMBOL.pattern)
        self._up_to_last_cut = re.compile(f".*(?:{'|'.join(cuts)})", re.DOTALL)
        # One shared object for each id, so that a kept token takes 8 bytes and not 40.
        self._ids = list(range(tokenizer.id_count))
        self._passages: LRUCache[_Key, _Encoded] = LRUCache(PASSAGE_BYTES, lambda entry: entry.size_bytes)
        self._chunks: LRUCache[_Key, _Encoded] = LRUCache(CHUNK_BYTES, lambda entry: entry.size_bytes)
        self._lock = Lock()  # long requests are tokenized on other threads

    def encode(self, text: str, scope: str, markers: bool = True) -> tuple[list[int], Encoding]:
        """For text that ends at the cursor: its tokens, and the encoding of its last part, which healing needs."""
        line_start = len(text) - (len(text) - text.rfind("\n") - 1) % _LONG_LINE
        line, word = self._last_cut(text, line_start), self._last_cut(text, len(text))
        above = self.encode_settled(text[:line], scope, markers)
        earlier_words = self.encode_settled(text[line:word], scope, markers)
        last = self._tokenizer.encode(text[word:], markers)
        return [*above, *earlier_words, *last.ids], last

    def encode_settled(self, text: str, scope: str, markers: bool) -> tuple[int, ...]:
        """For text that the next keystroke will send again, such as a suffix. It is kept even if it cannot be cut."""
        return self._passage(text, scope, markers, self._may_cut and len(text) > _LONG_LINE) if text else ()

    def overflow(self, text: str, room: int, scope: str, markers: bool, keep_end: bool = False) -> Overflow:
        """What can be cut from a long text, at its end or its start, while the rest still overfills `room` tokens.

        It tokenizes slices until the room is full, so its cost depends on the room and not on the text. The slices are
        counted from the text's start, which keeps the cut in one place while its end is being typed.
        """
        if len(text) <= _SLICE or len(text if text.isascii() else text.encode()) <= _BYTES_A_TOKEN * room:
            return _FITS
        starts = range(0, len(text), _SLICE)
        tokens = 0
        seen = 0  # characters
        for start in reversed(starts) if keep_end else starts:
            if tokens > room:
                unseen = len(text) - seen
                return Overflow(unseen, unseen * tokens // seen)
            piece = text[start : start + _SLICE]
            tokens += len(self.encode_settled(piece, scope, markers)) - _TOKENS_A_CUT
            seen += len(piece)
        return _FITS

    def _last_cut(self, text: str, end: int) -> int:
        """0 if there is none before `end`."""
        return found.end() if self._may_cut and (found := self._up_to_last_cut.match(text, 0, end)) else 0

    def _passage(self, text: str, scope: str, markers: bool, from_chunks: bool) -> tuple[int, ...]:
        key = scope, markers, text
        if kept := self._find(self._passages, key):
            return kept.tokens
        tokens = self._join_chunks(text, scope, markers) if from_chunks else self._tokenize(text, markers)
        if len(text) <= _LONGEST_PASSAGE:
            self._keep(self._passages, key, len(text), tokens)
        return tokens

    def _join_chunks(self, text: str, scope: str, markers: bool) -> tuple[int, ...]:
        tokens: list[int] = []
        start = 0
        while start < len(text):
            key = scope, markers, text[start : start + _CHUNK]
            if kept := self._find(self._chunks, key):
                end = start + kept.characters
                tokens += kept.tokens
            elif end := self._end_of_new_chunk(text, start, scope, markers):
                tokens += (new := self._tokenize(text[start:end], markers))
                self._keep(self._chunks, key, end - start, new)
            else:  # it goes on beyond its key, which therefore does not identify it
                end = cut.end() if (cut := _CUT.search(text, start)) else len(text)
                tokens += self._passage(text[start:end], scope, markers, from_chunks=False)
            start = end
        return tuple(tokens)

    def _end_of_new_chunk(self, text: str, start: int, scope: str, markers: bool) -> int:
        """At the first cut where a known chunk begins, or else at the last that its key holds. 0 if that has none."""
        if len(text) - start < _CHUNK:
            return len(text)
        end = 0
        for cut in _CUT.finditer(text, start, start + _CHUNK):
            end = cut.end()
            # A text's first chunk is short, as a window of so many characters has another start at every keystroke.
            if not start or (scope, markers, text[end : end + _CHUNK]) in self._chunks:
                break
        return end

    def _tokenize(self, text: str, markers: bool) -> tuple[int, ...]:
        return tuple(map(self._ids.__getitem__, self._tokenizer.encode(text, markers, offsets=False).ids))

    def _find(self, cache: LRUCache[_Key, _Encoded], key: _Key) -> _Encoded | None:
        with self._lock:
            try:
                return cache[key]
            except KeyError:
                return None

    def _keep(self, cache: LRUCache[_Key, _Encoded], key: _Key, characters: int, tokens: tuple[int, ...]) -> None:
        entry = _Encoded(characters, tokens, _ENTRY_BYTES + getsizeof(key[2]) + getsizeof(tokens))
        with self._lock:
            cache[key] = entry


def _starts_words_at_spaces(tokenizer: Tokenizer) -> bool:
    """Some pre-tokenizers make one word of `= -`. A cut there would change what healing takes back."""
    pairs = [f"{one} {other}" for one, other in product(punctuation + digits, repeat=2)]
    return all(len(set(tokenizer.encode(pair, markers=False).word_ids)) > 1 for pair in pairs)
