"""A text that is edited by positions, in whichever unit an editor counts them."""

from typing import Literal

from foretype.text.blocks import Blocks

PositionUnit = Literal["code-points", "utf-16", "utf-8"]

MAX_DOCUMENT_LENGTH = 1_000_000  # positions
MAX_EDITS = 1024  # in one change
DEFAULT_BEFORE = 3000  # characters around the cursor that the model sees
DEFAULT_AFTER = 800
CLOSED_PAIRS = ("()", "[]", "{}", "''", '""', "``")  # an editor inserts both for one key, with the cursor inside

_ENCODINGS = {"code-points": ("utf-32-le", 4), "utf-16": ("utf-16-le", 2), "utf-8": ("utf-8", 1)}


class Document:
    """It is stored in the encoding whose code units the positions count, so an edit needs no conversion of them.

    As in JavaScript, an edit in UTF-16 may replace half of a character. A bad position raises ValueError.
    """

    def __init__(self, text: str, unit: PositionUnit) -> None:
        self.unit = unit
        self._encoding, self._width = _ENCODINGS[unit]
        self._data = Blocks(self._encode(text))
        self.length = len(self._data) // self._width

    @property
    def size_bytes(self) -> int:
        return len(self._data)

    @property
    def text(self) -> str:
        return self._decode(0, self.length)

    def length_of(self, text: str) -> int:
        return len(text) if text.isascii() else len(self._encode(text)) // self._width

    def replace(self, position: int, deleted: int, text: str) -> None:
        if deleted < 0:
            raise ValueError(f"{deleted} positions cannot be deleted")
        for end in (position, position + deleted):
            self.check_position(end, may_split=self.unit == "utf-16")
        self._data.replace(position * self._width, (position + deleted) * self._width, self._encode(text))
        self.length = len(self._data) // self._width

    def check_position(self, position: int, may_split: bool = False) -> None:
        if not 0 <= position <= self.length:
            raise ValueError(
                f"position {position} is outside the document, whose length in {self.unit} is {self.length}"
            )
        if not may_split and self._splits_a_character(position):
            raise ValueError(f"position {position} in {self.unit} is inside a character")

    def around(self, cursor: int, before: int, after: int) -> tuple[str, str]:
        """The text on either side of the cursor: at least so many positions of it, where there are as many."""
        self.check_position(cursor)
        start, end = max(cursor - before, 0), min(cursor + after, self.length)
        while self._splits_a_character(start):
            start -= 1
        while self._splits_a_character(end):
            end += 1
        return self._decode(start, cursor), self._decode(cursor, end)

    def _splits_a_character(self, position: int) -> bool:
        if self.unit == "code-points" or not 0 < position < self.length:
            return False
        if self.unit == "utf-8":
            return self._data.read(position, position + 1)[0] & 0xC0 == 0x80  # a continuation byte
        return len(self._decode(position - 1, position + 1)) == 1

    def _encode(self, text: str) -> bytes:
        return text.encode(self._encoding, "surrogatepass")

    def _decode(self, start: int, end: int) -> str:
        return self._data.read(start * self._width, end * self._width).decode(self._encoding, "surrogatepass")
