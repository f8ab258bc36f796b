"""Turns the excerpts of one request into prompts, and tells how far a prompt agrees with an earlier one."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, compress
from zlib import crc32

from foretype.kv import as_words
from foretype.text.infill import ContextFile, Cut, Infill, split_offset
from foretype.text.preamble import Block
from foretype.text.prompt import Prompt
from foretype_gateway.editors.excerpts import Excerpt, Excerpter

_CHECKSUM_TOKENS = 4  # from one checksum of a prompt to the next
_WORD_BYTES = 4

MakePrompt = Callable[[str | Infill], Prompt]


class ExcerptPrompts:
    def __init__(self, given: str | Infill, cut: Cut | None, usual: Prompt, has_fim: bool, make: MakePrompt) -> None:
        """`given` is normalized, and `usual` is its prompt without a time to aim for."""
        self._given = given
        self._make = make
        self._sent_tokens = usual.length + usual.omitted
        infill = given if isinstance(given, Infill) else Infill(given)
        cut = cut or Cut(0, 0, infill.prefix.rfind("\n") + 1, len(infill.suffix))
        files = infill.preamble.files if infill.preamble else infill.files
        self._file_checksums = list(map(_checksum_of_file, files)) if has_fim else []
        # A model without markers sees only the prefix, so that is all in which its excerpts may differ.
        end = cut.end if has_fim else 0
        # All of a choice of definitions counts as one file.
        choices = infill.earlier_definitions, infill.definitions
        self._definitions = {_checksum_of_definitions(each): each for each in choices if each}
        own = [_checksum_of_definitions(infill.definitions)] if infill.definitions else []
        whole = Excerpt(cut.head, cut.start, split_offset(infill, cut), end, frozenset(self._file_checksums + own))
        suffix = infill.suffix if has_fim else ""
        self.excerpter = Excerpter(infill.prefix, suffix, whole, infill.split, frozenset(self._definitions))
        is_usual = isinstance(given, Infill) or cut.head == cut.start
        self._prompts: dict[Excerpt, Prompt] = {whole: usual} if is_usual else {}

    def of(self, excerpt: Excerpt) -> Prompt:
        if excerpt not in self._prompts:
            prompt = self._new_prompt(excerpt)
            self._prompts[excerpt] = replace(prompt, omitted=max(self._sent_tokens - prompt.length, 0))
        return self._prompts[excerpt]

    def _new_prompt(self, excerpt: Excerpt) -> Prompt:
        given, prefix = self._given, self.excerpter.kept_prefix(excerpt)
        if isinstance(given, str):
            return self._make(prefix)
        is_kept = [checksum in excerpt.files for checksum in self._file_checksums]
        if given.preamble:
            given = replace(
                given, preamble=replace(given.preamble, files=list(compress(given.preamble.files, is_kept)))
            )
        files = list(compress(given.files, is_kept))
        infill = replace(given, prefix=prefix, suffix=given.suffix[: excerpt.end], files=files, split=excerpt.split)
        definitions = next((each for checksum, each in self._definitions.items() if checksum in excerpt.files), ())
        return self._make(replace(infill, definitions=definitions))


def _checksum_of_file(file: ContextFile | Block) -> int:
    texts = (file.path, file.text) if isinstance(file, ContextFile) else [section.text for section in file]
    return crc32("\0".join(texts).encode())


def _checksum_of_definitions(files: Sequence[ContextFile]) -> int:
    return crc32(repr(files).encode())


def checksums_of(tokens: list[int]) -> bytes:
    """Of its beginnings, every few tokens."""
    words, step = memoryview(as_words(tokens)), _CHECKSUM_TOKENS * _WORD_BYTES
    pieces = (words[end - step : end] for end in range(step, len(words) + 1, step))
    return array("I", accumulate(pieces, lambda checksum, piece: crc32(piece, checksum), initial=0))[1:].tobytes()


def shared_tokens(checksums: bytes, tokens: list[int]) -> int:
    """How many of `tokens` the prompt with these checksums began with too, rounded down to its checksums."""
    known, words = array("I", checksums), memoryview(as_words(tokens))
    numbers = range(min(len(known), len(tokens) // _CHECKSUM_TOKENS))
    step = _CHECKSUM_TOKENS * _WORD_BYTES
    return _CHECKSUM_TOKENS * bisect_left(numbers, True, key=lambda at: crc32(words[: (at + 1) * step]) != known[at])
