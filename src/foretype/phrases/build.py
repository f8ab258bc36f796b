"""Turns a file of phrases into the files of a PhraseIndex: `python -m foretype.phrases.build FILE FOLDER`.

It is a program of its own, as seconds of Python in a worker would stall its steps, and leave its heap large.
"""

import os
import sys
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from marisa_trie import LABEL_ORDER, Trie
from numpy.typing import NDArray
from tokenizers import Tokenizer

from foretype.phrases.index import SPELLINGS, TABLE, TRIE
from foretype.protocol.request import MAX_PHRASE_BYTES
from foretype.text.list_file import ListFileError, read_entries
from foretype.text.words import without_accents_or_case

MAX_PHRASES = 4_000_000
MAX_FILE_BYTES = 128 << 20
TOKENIZER = "tokenizer.json"  # in the folder, from whoever starts this
BAD_FILE = 3  # the exit code that comes with a message for the user

_CHUNK = 10_000  # phrases
_REMEMBERED_WORDS = 100_000


class _Spelling:
    """Tokenizes word by word, as tokenizers do too. A large list has far fewer different words than phrases."""

    def __init__(self, tokenizer: Tokenizer, lead: str) -> None:
        self._tokenizer = tokenizer
        self._lead = lead
        self.known: dict[str, bytes] = {}  # each word's tokens, packed

    def learn(self, words: set[str]) -> None:
        if len(self.known) > _REMEMBERED_WORDS:
            self.known = {}
        new = list(words.difference(self.known))
        encodings = self._tokenizer.encode_batch_fast([self._lead + word for word in new], add_special_tokens=False)
        self.known.update(zip(new, [array("i", each.ids).tobytes() for each in encodings], strict=True))


def build(path: Path, folder: Path) -> None:
    counts, hashes, lengths = _write_chunks(path, folder)
    if not len(counts):
        raise ListFileError(path, "has no phrases")
    # A phrase that stands several times is kept once, with the sum of its counts.
    _, kept, copies = np.unique(hashes, return_index=True, return_inverse=True)
    weights = np.log(np.maximum(np.bincount(copies, counts), 1)).astype(np.float32)
    del _, counts, hashes, copies

    text_ids, ranks = _write_trie(folder)
    order = np.lexsort((kept, ranks[text_ids[kept]]))
    kept = kept[order]
    columns: dict[str, Any] = {"text_ids": text_ids[kept], "weights": weights[order]}
    for name, each in lengths.items():
        columns[f"{name}_starts"] = (np.cumsum(each, dtype=np.int32) - each)[kept]
        columns[f"{name}_lengths"] = each[kept]
    np.savez(folder / TABLE, **columns)


def _write_chunks(path: Path, folder: Path) -> tuple[NDArray[Any], NDArray[Any], dict[str, NDArray[Any]]]:
    """Writes the tokens and the folded texts. Gives each phrase's count, its hash, and its length in each spelling."""
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
    tokenizer.encode_special_tokens = True  # so a phrase that looks like a control token stays text
    bare, spaced = _Spelling(tokenizer, ""), _Spelling(tokenizer, " ")
    counts, hashes, sizes = array("d"), array("q"), {name: array("h") for name in SPELLINGS}
    entries = read_entries(path, MAX_FILE_BYTES)

    def write(name: str, file: BinaryIO, phrases: list[bytes]) -> None:
        file.write(b"".join(phrases))
        sizes[name].extend(map(len, phrases))

    with (
        (folder / "bare").open("wb") as bare_file,
        (folder / "spaced").open("wb") as spaced_file,
        (folder / "folded").open("w", encoding="utf-8") as folded_file,
    ):
        while chunk := list(islice(entries, _CHUNK)):
            numbers, phrases, chunk_counts = zip(*chunk, strict=True)
            _check(path, numbers, phrases, len(counts))
            counts.extend(chunk_counts)
            hashes.extend(map(hash, phrases))
            folded_file.write("\n".join(map(without_accents_or_case, phrases)) + "\n")
            split = [phrase.split(" ") for phrase in phrases]
            spaced.learn(set().union(*split))
            firsts = [words.pop(0) for words in split]
            bare.learn(set(firsts))
            tokens_of = spaced.known.__getitem__
            rests = [b"".join(map(tokens_of, words)) for words in split]
            write("bare", bare_file, list(map(bytes.__add__, map(bare.known.__getitem__, firsts), rests)))
            write("spaced", spaced_file, list(map(bytes.__add__, map(tokens_of, firsts), rests)))
    lengths = {name: np.frombuffer(each, np.int16) // 4 for name, each in sizes.items()}
    return np.frombuffer(counts, np.float64), np.frombuffer(hashes, np.int64), lengths


def _check(path: Path, numbers: tuple[int, ...], phrases: tuple[str, ...], earlier: int) -> None:
    if earlier + len(phrases) > MAX_PHRASES:
        raise ListFileError(path, f"has more than {MAX_PHRASES:,} phrases")
    sizes = list(map(len, map(str.encode, phrases)))
    if (size := max(sizes)) > MAX_PHRASE_BYTES:
        raise ListFileError(path, f"has {size} bytes, and the limit is {MAX_PHRASE_BYTES}", numbers[sizes.index(size)])


def _write_trie(folder: Path) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Gives the id of each phrase's text, and each id's place in alphabetical order."""

    def texts() -> Iterator[str]:
        with (folder / "folded").open(encoding="utf-8") as file:
            yield from (line[:-1] for line in file)

    trie = Trie(texts(), num_tries=1, order=LABEL_ORDER)
    trie.save(str(folder / TRIE))
    ranks = np.empty(len(trie), np.int32)
    ranks[np.fromiter((text_id for _, text_id in trie.iteritems()), np.int32)] = np.arange(len(trie))
    return np.fromiter(map(trie.key_id, texts()), np.int32), ranks


if __name__ == "__main__":
    os.nice(10)  # requests go first
    try:
        build(*map(Path, sys.argv[1:]))
    except ListFileError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(BAD_FILE)
