"""Tokenizes only what is new. A keystroke's prompt is the last one plus a few characters."""

import re
from array import array
from functools import lru_cache

from tokenizers import Encoding

from foretype.text.tokenizer import Tokenizer

CHUNKS_KEPT = 16_384
_LONGEST_KEPT = 1024  # characters
_CHUNK = re.compile(r".{400,}?[A-Za-z](?=[ \n])", re.DOTALL)


class ChunkedEncoder:
    """Cuts text where a letter meets a space or a line break, if the tokenizer has nothing that spans such a place."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, vocabulary = tokenizer, tokenizer.vocabulary
        spellings = [*vocabulary.pieces, *(name.encode() for name in vocabulary.control)]
        spans = re.search(rb"[A-Za-z][ \n]", b"\0".join(spellings))
        self._may_cut = vocabulary.is_byte_level and not (spans or tokenizer.implies_space or tokenizer.strips_spaces)
        self._remembered = lru_cache(CHUNKS_KEPT)(self._encode)

    def encode(self, text: str, tenant: str) -> tuple[list[int], Encoding]:
        """A whole prompt's tokens, and the encoding of its last part. Tenants share no chunk, as timing would tell."""
        tokens: list[int] = []
        start = 0
        while self._may_cut and (chunk := _CHUNK.match(text, start)):
            tokens += (self._remembered if len(chunk[0]) <= _LONGEST_KEPT else self._encode)(chunk[0], tenant)
            start = chunk.end()
        last = self._tokenizer.encode(text[start:], markers=True)
        return tokens + last.ids, last

    def _encode(self, chunk: str, _tenant: str) -> "array[int]":
        return array("I", self._tokenizer.encode(chunk, markers=True).ids)
