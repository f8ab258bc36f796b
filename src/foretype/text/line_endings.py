"""The model always sees LF and no BOM, so a file gets the same suggestion however it was saved."""

import re
from codecs import getincrementaldecoder
from collections.abc import Iterable
from itertools import accumulate, pairwise

_BARE_LF = re.compile(r"(?<!\r)\n")
_SEEN_CHARACTER = re.compile(r"\r\n|.", re.DOTALL)


def normalize_newlines(text: str) -> str:
    text = text.removeprefix("\ufeff")
    return text.replace("\r\n", "\n") if "\r" in text else text  # one character is found many times faster than two


def split_as_sent(text: str, ends: Iterable[int]) -> list[str]:
    """Splits `text` at `ends`, which are offsets in its normalized form. A CR or a BOM goes with what follows it."""
    first = 1 if text.startswith("\ufeff") else 0
    sent_offsets = [0, *(match.end() for match in _SEEN_CHARACTER.finditer(text, first))]
    cuts = [0, *(sent_offsets[end] for end in accumulate(ends, max))]
    return [text[start:end] for start, end in pairwise([*cuts[:-1], len(text)])]


def uses_crlf(before_cursor: str, after_cursor: str = "") -> bool:
    """Judged by the end of the cursor's own line, because plug-ins put lines of their own above a file, with LF.

    The line above decides where the cursor's has no end. Continue sends a lone LF in place of an empty suffix.
    """
    if after_cursor != "\n" and (end := after_cursor.find("\n")) >= 0:
        return after_cursor.endswith("\r", 0, end)
    return before_cursor.endswith("\r", 0, max(before_cursor.rfind("\n"), 0))


def is_inside_crlf(before_cursor: str, after_cursor: str) -> bool:
    """Whether a final CR is half of a CRLF. One with no LF after it is too, unless the line above ends in a bare LF."""
    if not before_cursor.endswith("\r"):
        return False
    return after_cursor.startswith("\n") or "\n" not in before_cursor or uses_crlf(before_cursor)


class Detokenizer:
    """Bytes to whole characters, in the file's line ending. A character that is never completed is left out."""

    def __init__(self, crlf: bool = False, previous: str = "") -> None:
        self._decoder = getincrementaldecoder("utf-8")(errors="replace")
        self._crlf = crlf
        self._previous = previous[-1:] or " "  # the last character so far; an LF that follows a CR gets no second CR

    def feed(self, data: bytes) -> str:
        text = self._decoder.decode(data)
        if self._crlf and text:
            context = self._previous.replace("\n", " ")  # one character, which the substitution must not change
            text = _BARE_LF.sub("\r\n", context + text)[1:]
            self._previous = text[-1]
        return text
