"""The exact bytes of every token. An answer is those bytes in a row, so no decoder can tidy or lose a space."""

import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property

from foretype.kv import common_length
from foretype.model.checkpoint import Checkpoint
from foretype.model.config import Json
from foretype.protocol.errors import StartupError
from foretype.text.families import FAMILIES, families_in

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def is_indentation(tail: bytes) -> bool:
    return len(tail) > 1 and tail.isspace() and tail.endswith((b" ", b"\t"))


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint, spec: Json | None = None) -> None:
        """`spec` is the checkpoint's tokenizer.json, from a caller that has parsed it already."""
        spec = spec or checkpoint.read_json("tokenizer.json")
        stored = spec["model"]["vocab"]
        ids: dict[str, int] = stored if isinstance(stored, dict) else {piece: i for i, (piece, _) in enumerate(stored)}
        added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        everything = ids | added

        # Some tokenizers do not mark their FIM markers as special, yet those are never text either.
        self.control: dict[str, int] = {t["content"]: t["id"] for t in spec["added_tokens"] if t["special"]}
        for name in families_in(everything):
            self.control |= {marker: everything[marker] for marker in FAMILIES[name].markers if marker in everything}
        # The markers that a GGUF file's header names, by their roles.
        self.named_markers: dict[str, str] = {}
        if checkpoint.is_gguf:
            self.named_markers = checkpoint.read_json("tokenizer_config.json")["fim_tokens"]
            self.control |= {marker: everything[marker] for marker in self.named_markers.values()}

        decoder = json.dumps(spec.get("decoder"), ensure_ascii=False)
        self.is_byte_level = "ByteLevel" in decoder
        if not self.is_byte_level and "▁" not in decoder:
            raise StartupError(f"the tokenizer of {checkpoint.model} is neither byte-level nor SentencePiece")
        self.pieces = [b""] * checkpoint.config.vocab_size
        for piece, token in everything.items():
            if token < len(self.pieces) and piece not in self.control:
                self.pieces[token] = self._spell(piece, is_added=piece in added)

    def spell(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, tokens))

    def starts_of(self, text: bytes) -> list[int]:
        """The tokens that `text` starts with, and that are shorter than it."""
        pieces, tokens = self._sorted
        found: list[int] = []
        for length in range(1, len(text)):
            start = text[:length]
            at = bisect_left(pieces, start)
            while at < len(pieces) and pieces[at] == start:
                found.append(tokens[at])
                at += 1
        return found

    def spelling_of(self, text: bytes) -> list[int]:
        """The longest token at each place, which need not be the tokenizer's choice. Empty if a byte has no token."""
        pieces, tokens = self._sorted
        spelling = []
        while text:
            # The piece that sorts last up to a text shares the most with it, and so bounds the next try.
            at = bisect_right(pieces, text) - 1
            while at >= 0 and not text.startswith(pieces[at]):
                at = bisect_right(pieces, text[: common_length(text, pieces[at])]) - 1
            if at < 0 or not pieces[at]:
                return []
            spelling.append(tokens[at])
            text = text[len(pieces[at]) :]
        return spelling

    def starting_with(self, text: bytes) -> Sequence[int]:
        pieces, tokens = self._sorted
        # No token is so long that it would sort after this.
        return tokens[bisect_left(pieces, text) : bisect_left(pieces, text + b"\xff" * 1024)]

    @cached_property
    def line_ends(self) -> frozenset[str]:
        """The tokens with a line break, each as the character whose code is its id."""
        return frozenset(chr(token) for token, piece in enumerate(self.pieces) if b"\n" in piece)

    @cached_property
    def _sorted(self) -> tuple[list[bytes], Sequence[int]]:
        """Thousands of tokens may start with one text, and an array gives them without an object for each."""
        tokens = sorted(range(len(self.pieces)), key=self.pieces.__getitem__)
        return [self.pieces[token] for token in tokens], array("q", tokens)

    def _spell(self, piece: str, is_added: bool) -> bytes:
        if not self.is_byte_level:
            byte = _BYTE_TOKEN.fullmatch(piece)
            return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
        if is_added:
            return piece.encode()
        try:
            return piece.translate(_STAND_INS).encode("latin-1")
        except UnicodeEncodeError:
            return piece.encode()


# Byte-level vocabularies write each unprintable byte, in order, as a character from U+0100 up.
_STAND_INS = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))
