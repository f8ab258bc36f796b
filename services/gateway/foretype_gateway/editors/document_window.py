"""Chooses what the model sees of an open document, so that the prompt begins as the last one did.

A plug-in's window can only be narrowed (anchors.py). With the whole document, the start can stay where it is while the
window grows to twice its size, or shrinks to half. Sizes count characters with LF, so CRLF gives the same window.
"""

from dataclasses import dataclass

from foretype.text.document import DEFAULT_AFTER, DEFAULT_BEFORE, Document
from foretype.text.line_endings import normalize_newlines
from foretype.text.unicode import fix_surrogates
from foretype_gateway.editors.anchors import MARK_CHARACTERS, Split, choose_new_start, choose_split, move_to_front
from foretype_gateway.editors.excerpts import Excerpt

MAX_SIDE = 32_768

_USUAL_POSITIONS = 1.125  # for each character: enough for CRLF, and for a few characters that take several
_MOST_POSITIONS = 4  # that one character can take
_EXTRA_SHARE = 0.15  # a new window may be this much longer than asked for, to begin at a definition or at the top


@dataclass(frozen=True)
class DocumentWindow:
    prefix: str
    suffix: str
    start: int  # these two are positions in the document
    end: int
    middle_lines: int

    def narrowed(self, excerpt: Excerpt, document: Document) -> "DocumentWindow":
        """To the excerpt of it that was served. `document` only says in which unit positions count."""
        above, below = normalize_newlines(self.prefix)[excerpt.start :], normalize_newlines(self.suffix)[: excerpt.end]
        prefix, suffix = _end_as_sent(self.prefix, above), _start_as_sent(self.suffix, below)
        cursor = self.start + document.length_of(self.prefix)
        start, end = cursor - document.length_of(prefix), cursor + document.length_of(suffix)
        return DocumentWindow(prefix, suffix, start, end, above.count("\n", excerpt.split))


class WindowChooser:
    def __init__(self, before: int = DEFAULT_BEFORE, after: int = DEFAULT_AFTER) -> None:
        self.before = before
        self.after = after
        # Where earlier prompts were cut, the latest first. A start is remembered by its text and not by its position,
        # so that it outlasts an edit that replaces the whole document, as a formatter's does.
        self._starts: tuple[str, ...] = ()
        self._splits: tuple[Split, ...] = ()

    def choose(self, document: Document, cursor: int) -> DocumentWindow:
        reach = 2 * self.before
        for scale in (_USUAL_POSITIONS, _MOST_POSITIONS):
            back, ahead = int(scale * (reach + 1)), int(scale * (self.after + 1))
            sent_before, sent_after = document.around(cursor, back, ahead)
            above, below = normalize_newlines(sent_before), normalize_newlines(sent_after)
            if (len(above) > reach or back >= cursor) and (
                len(below) > self.after or cursor + ahead >= document.length
            ):
                break
        above = above[-reach:]
        above = above[self._choose_start(above) :]
        if len(below) > self.after:
            below = below[: below.rfind("\n", 0, self.after) + 1 or self.after]

        # The suffix's end depends only on the text after the cursor, so typing does not move it.
        prefix = _end_as_sent(sent_before, above)
        suffix = _start_as_sent(sent_after, below)
        above, below = fix_surrogates(above), fix_surrogates(below)
        split = choose_split(self._splits, above, 0, below)
        self._splits = move_to_front(split, self._splits)
        return DocumentWindow(
            prefix=fix_surrogates(prefix),
            suffix=fix_surrogates(suffix),
            start=cursor - document.length_of(prefix),
            end=cursor + document.length_of(suffix),
            middle_lines=above.count("\n", split.at),
        )

    def _choose_start(self, above: str) -> int:
        latest = max(len(above) - self.before // 2, 0)
        kept = (at for mark in self._starts if (at := above.rfind(mark, 0, latest + len(mark))) >= 0)
        start = next(kept, None)
        if start is None:
            earliest = len(above) - int((1 + _EXTRA_SHARE) * self.before)
            start = choose_new_start(above, earliest, self.before // 4) if earliest > 0 else 0
        if len(above) - start >= MARK_CHARACTERS:
            self._starts = move_to_front(above[start : start + MARK_CHARACTERS], self._starts)
        return start


def _end_as_sent(sent: str, wanted: str) -> str:
    """The end of `sent` that is `wanted` once it has been normalized."""
    if "\r" not in sent or "\n" not in wanted:
        return wanted
    lines = wanted.split("\n")
    first, *others = sent.rsplit("\n", len(lines) - 1)
    return "\n".join([lines[0] + "\r" * first.endswith("\r"), *others])


def _start_as_sent(sent: str, wanted: str) -> str:
    """The start of `sent` that is `wanted` once it has been normalized."""
    if "\r" not in sent or "\n" not in wanted:
        return "\ufeff" * sent.startswith("\ufeff") + wanted
    lines = wanted.split("\n")
    *others, _ = sent.split("\n", len(lines) - 1)
    return "\n".join([*others, lines[-1]])
