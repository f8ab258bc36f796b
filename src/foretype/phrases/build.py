"""Turns a file of phrases into the files of a PhraseIndex: `python -m foretype.phrases.build FILE FOLDER`.

It is a program of its own, as seconds of Python in a worker would stall its steps, and leave its heap large.
"""

import gc
import os
import sys
from array import array
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context, parent_process
from pathlib import Path
from threading import Thread
from typing import Any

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

_CLEAN, _FOLDED, _COUNTS = "clean.txt", "folded.txt", "counts.npz"  # for the later stages
_CHUNK = 10_000  # phrases
_REMEMBERED_WORDS = 100_000


def build(path: Path, folder: Path) -> None:
    """The trie and the tokens take about as long as each other, and are made side by side."""
    with ProcessPoolExecutor(1, get_context("fork"), _end_with_parent) as other:
        other.submit(_read, path, folder).result()  # there, so that its heap is not added to the trie's
        tokens = other.submit(_write_tokens, folder)
        text_ids, ranks = _write_trie(folder)
        lengths = tokens.result()
    with np.load(folder / _COUNTS) as counts:
        kept, weights = counts["kept"], counts["weights"]
    order = np.lexsort((kept, ranks[text_ids[kept]]))
    kept = kept[order]
    columns: dict[str, Any] = {"text_ids": text_ids[kept], "weights": weights[order]}
    for name, each in lengths.items():
        columns[f"{name}_starts"] = (np.cumsum(each, dtype=np.int32) - each)[kept]
        columns[f"{name}_lengths"] = each[kept]
    np.savez(folder / TABLE, **columns)


def _end_with_parent() -> None:
    """If that is killed, a pool's process would wait for ever, and the worker for its output."""

    def watch() -> None:
        parent = parent_process()
        assert parent
        parent.join()
        os._exit(1)

    Thread(target=watch, daemon=True).start()


def _read(path: Path, folder: Path) -> None:
    counts, hashes, entries = array("d"), array("q"), read_entries(path, MAX_FILE_BYTES)
    with (folder / _CLEAN).open("wb") as clean, (folder / _FOLDED).open("wb") as folded:
        while chunk := list(islice(entries, _CHUNK)):
            numbers, phrases, chunk_counts = zip(*chunk, strict=True)
            encoded = list(map(str.encode, phrases))
            if len(longest := max(encoded, key=len)) > MAX_PHRASE_BYTES:
                problem = f"has {len(longest)} bytes, and the limit is {MAX_PHRASE_BYTES}"
                raise ListFileError(path, problem, numbers[encoded.index(longest)])
            counts.extend(chunk_counts)
            if len(counts) > MAX_PHRASES:
                raise ListFileError(path, f"has more than {MAX_PHRASES:,} phrases")
            hashes.extend(map(hash, encoded))
            clean.write(b"\n".join(encoded) + b"\n")
            folded.write("\n".join(map(without_accents_or_case, phrases)).encode() + b"\n")
    if not counts:
        raise ListFileError(path, "has no phrases")
    # A phrase that stands several times is kept once, with the sum of its counts.
    _, kept, copies = np.unique(hashes, return_index=True, return_inverse=True)
    np.savez(folder / _COUNTS, kept=kept, weights=np.log(np.bincount(copies, counts).clip(1)).astype(np.float32))


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8") as file:
        yield from (line[:-1] for line in file)


def _write_trie(folder: Path) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Gives the id of each phrase's text, and each id's place in alphabetical order."""
    trie = Trie(_lines(folder / _FOLDED), num_tries=1, order=LABEL_ORDER)
    trie.save(str(folder / TRIE))
    ranks = np.empty(len(trie), np.int32)
    ranks[np.fromiter((text_id for _, text_id in trie.iteritems()), np.int32)] = np.arange(len(trie))
    return np.fromiter(map(trie.key_id, _lines(folder / _FOLDED)), np.int32), ranks


class _Words:
    """Tokenizers split a text at its spaces too, and a large list has far fewer different words than phrases."""

    def __init__(self, tokenizer: Tokenizer, lead: str) -> None:
        self._tokenizer = tokenizer
        self._lead = lead
        self.tokens: dict[str, bytes] = {}  # packed

    def learn(self, words: set[str]) -> None:
        if len(self.tokens) > _REMEMBERED_WORDS:
            self.tokens = {}
        new = list(words.difference(self.tokens))
        encodings = self._tokenizer.encode_batch_fast([self._lead + word for word in new], add_special_tokens=False)
        self.tokens.update(zip(new, [array("i", each.ids).tobytes() for each in encodings], strict=True))


def _write_tokens(folder: Path) -> dict[str, NDArray[Any]]:
    """Gives each phrase's length in each spelling."""
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
    tokenizer.encode_special_tokens = True  # so a phrase that looks like a control token stays text
    bare, spaced = _Words(tokenizer, ""), _Words(tokenizer, " ")
    sizes, lines = {name: array("h") for name in SPELLINGS}, _lines(folder / _CLEAN)
    while phrases := [line.split(" ") for line in islice(lines, _CHUNK)]:
        spaced.learn(set().union(*phrases))
        firsts = [words.pop(0) for words in phrases]
        bare.learn(set(firsts))
        rests = [b"".join(map(spaced.tokens.__getitem__, words)) for words in phrases]
        for name, first_words in zip(SPELLINGS, (bare, spaced), strict=True):
            packed = list(map(bytes.__add__, map(first_words.tokens.__getitem__, firsts), rests))
            sizes[name].extend(map(len, packed))
            with (folder / name).open("ab") as file:
                file.write(b"".join(packed))
    return {name: np.frombuffer(each, np.int16) // 4 for name, each in sizes.items()}


if __name__ == "__main__":
    os.nice(10)  # requests go first
    gc.disable()  # it makes millions of lists, and no cycles
    try:
        build(*map(Path, sys.argv[1:]))
    except ListFileError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(BAD_FILE)
