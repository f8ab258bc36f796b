"""Ends a suggestion where it stops fitting its place in the file. docs/suggestions.md gives the rules.

It reads whole words and symbols. Text that a rule may yet remove is not `settled`, so nothing that has been streamed is
taken back.
"""

import re
from codecs import utf_8_decode
from copy import copy

from foretype.protocol.request import Fit
from foretype.text.closers import Closers, indentation, overwritten, starts_with_closer
from foretype.text.lexer import Lexer, split_units
from foretype.text.literals import REACH, closer_below, opener_above
from foretype.text.loops import LoopDetector
from foretype.text.mid_line import Ending, MidLine
from foretype.text.syntax import SYNTAXES, syntax_of

_MOST_CONTEXT = 512  # characters kept on each side of the cursor
_COMPARED = 200  # characters. A line that has this many of the line below's is a copy.
_NEXT_CLAUSES = ("else", "catch", "finally")
_BELOW = re.compile(r"([^\n]*)(?:\s*\n([^\n]*))?")


def fit_at(
    prefix: str, suffix: str, min_confidence: float, replaces_closers: bool = False, language: str = "", path: str = ""
) -> Fit:
    """Takes from the text around a cursor what the rules read."""
    before = "\n".join(prefix[-_MOST_CONTEXT:].rsplit("\n", 2)[-2:])
    lines = _BELOW.match(suffix[:_MOST_CONTEXT])
    assert lines
    rest_of_line, line_below = lines[1].rstrip(), (lines[2] or "")[:_COMPARED].rstrip()
    syntax = syntax_of(language, path)
    opened = opener_above(prefix[-REACH:], SYNTAXES[syntax])
    closed = closer_below(suffix[:REACH], SYNTAXES[syntax]) if replaces_closers else ""
    return Fit(min_confidence, before, rest_of_line, line_below, replaces_closers, syntax, opened, closed)


class Trimmer:
    """Offsets are in bytes from the cursor. The last unit that was typed is read again, from a negative offset."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._end = 0  # of the last word or symbol that fits
        self.is_over = False
        above, _, typed = fit.before.rpartition("\n")
        *units, last = split_units(typed) or [""]
        self._unread = last.encode()  # the last unit, which may go on
        self._offset = -len(self._unread)

        self._lexer = Lexer(SYNTAXES[fit.syntax], fit.opened_above)
        self._loops = LoopDetector()
        self._loops.recall_line(units if typed.strip() else split_units(above))
        for unit in units:
            self._lexer.take(unit)
        at_cursor = self._lexer.copy()
        for unit in split_units(last + "\0")[:-1]:
            at_cursor.take(unit)

        self._line = typed[: len(typed) - len(last)]  # the start of the current one, with what was typed of it
        self._line_from = 0  # where the suggestion would end without that line
        self._new_lines = 0
        self._is_typed = bool(typed.strip())
        self._block = indentation(typed)  # a line that is indented less has left the block
        self._header: int | None = None  # the indentation of the cursor's line, if that line opened the block
        self._is_closing_block = False
        self._follows_block = indentation(above) > indentation(typed)

        self._closers = Closers(fit, at_cursor)
        self._mid_line = MidLine(fit.rest_of_line, self._closers, at_cursor) if fit.rest_of_line else None
        self._before_closer: int | None = None  # where a closer came that the line below seems to have

        # Where the plug-in overwrites the end of the line, a suggestion must get as far as writing it again.
        may_overwrite = fit.replaces_closers and not fit.rest_of_line
        self._must_close, self._must_finish = (
            overwritten(fit, at_cursor, self._closers) if may_overwrite else (None, False)
        )
        self._shortest: int | None = None
        self._note_if_long_enough()

    def copy(self) -> "Trimmer":
        other = copy(self)
        other._lexer, other._loops, other._mid_line = self._lexer.copy(), self._loops.copy(), copy(self._mid_line)
        return other

    @property
    def settled(self) -> int:
        """How much of the suggestion is certain to be shown. Once it `is_over`, that is its length."""
        if self.is_over:
            return self._end
        if self._mid_line:
            end = self._mid_line.settled
        else:
            end = self._line_from if self._may_repeat_line_below() else self._end
        for other in (self._loops.possible_start, self._before_closer):
            if other is not None and other < end:
                end = other
        return self._if_long_enough(end)

    def feed(self, text: bytes) -> None:
        text = self._unread + text
        units = split_units(utf_8_decode(text, "surrogateescape", False)[0])
        start = self._offset
        for unit in units if units[-1:] == ["\n"] else units[:-1]:
            if not self.is_over:
                self._take(unit)
        self._unread = text[self._offset - start :]

    def close(self, text: bytes, following: bytes | None) -> None:
        """The last of the text. `following` is what the model would go on with: empty for its end, None if unknown."""
        text = self._unread + text
        limit = self._offset + len(text)
        # Where it is unknown, assume that the last word goes on.
        beyond = _encode(text.decode(errors="surrogateescape")[-1:]) if following is None else following
        whole, start = text + beyond, self._offset
        for unit in split_units((whole + b"\0").decode(errors="surrogateescape")):
            if self.is_over or self._offset + len(_encode(unit)) > limit:
                break
            self._take(unit)
        if self.is_over:
            return
        unshown = (text + (following or b""))[max(self._offset, 0) - start :]
        unshown, line_break, _ = unshown.partition(b"\n")
        ending = Ending.END_TOKEN if following == b"" else Ending.LINE_BREAK if line_break else Ending.CUT_SHORT
        if self._mid_line:
            self._mid_line.hear(unshown.rstrip(b"\0"))
        is_finished = ending is not Ending.CUT_SHORT and not unshown.strip()
        if is_finished:
            self._finish_line()
        elif (loop := self._loops.start(is_cut_short=True)) is not None:
            self._stop_at(loop)
        self._stop_at(self._mid_line.end(ending, limit, self._lexer) if self._mid_line else self._end)

    def _take(self, unit: str) -> None:
        data = _encode(unit)
        start = self._offset
        self._offset += len(data)
        if unit == "\n":
            self._take_line_break()
            return
        if self._mid_line and self._offset > 0:
            self._mid_line.hear(data[max(-start, 0) :])
        if unit.isspace():
            self._lexer.take(unit)
            if self._mid_line and self._offset > 0:
                self._mid_line.take_space(self._lexer)
        else:
            self._take_word(unit)
        self._line = (self._line + unit)[:_COMPARED]
        if self._mid_line and self._mid_line.has_heard_enough:
            self._stop_at(self._mid_line.end(Ending.CUT_SHORT, self._offset, self._lexer))

    def _take_line_break(self) -> None:
        if self._mid_line:
            self._stop_at(self._mid_line.end(Ending.LINE_BREAK, self._offset, self._lexer))
            return
        if self._lexer.is_midway and self._offset > 1:  # such as a backslash that continues the line
            self._end = self._offset - 1
        self._finish_line()
        if self._is_closing_block or self._repeats_line_below():
            self._stop_at(self._end)
            return
        self._lexer.take("\n")
        self._new_lines += bool(self._line.strip()) or not self._new_lines
        self._line, self._line_from = "", self._end

    def _take_word(self, word: str) -> None:
        lexer, is_new = self._lexer, self._offset > 0
        begins_line = not self._line.strip()
        if begins_line:
            self._loops.push("\n" + self._line, self._end)
            if is_new:
                self._begin_line(word)
        elif self._is_closing_block and word in _NEXT_CLAUSES and indentation(self._fit.line_below) < self._block:
            self._stop_at(self._end)
        if self.is_over:
            return
        depth, literal = len(lexer.scopes), lexer.literal
        closer = lexer.take(word)
        self._loops.push(word, self._mid_line.closed_end if self._mid_line else self._end)
        if not is_new:
            return
        if self._mid_line:
            self._mid_line.take(word, closer, depth, literal, lexer)
        elif closer and self._before_closer is None and self._closers.are_repeated_by(closer, depth, len(lexer.scopes)):
            # At the start of a line, the indentation says what it closes.
            is_own = (self._new_lines or self._follows_block) and not self._line.strip(" \t)]}")
            self._before_closer = None if is_own else self._end
        if not lexer.is_midway:
            self._end = self._offset
        if self._shortest is None:
            if self._must_close is not None and len(lexer.scopes) <= self._must_close:
                self._must_close = None
            self._note_if_long_enough()
        if (loop := self._loops.start()) is not None:
            self._stop_at(min(loop, self._mid_line.end(Ending.CUT_SHORT, loop, lexer)) if self._mid_line else loop)

    def _begin_line(self, word: str) -> None:
        indent, below = indentation(self._line), self._fit.line_below
        if self._before_closer is not None:
            # The closer was not the line below's if the model has yet to write that line, or does so now.
            if indent > indentation(below) or below.startswith(self._line + word):
                self._before_closer = None
            else:
                self._stop_at(self._end)
        if not self._new_lines:
            self._block = indent
        elif self._new_lines == 1 and indent > self._block:
            self._header, self._block = self._block, self._block + 1
        elif indent == self._header and starts_with_closer(word):
            self._is_closing_block = True
        elif indent < self._block:
            self._stop_at(self._end)

    def _finish_line(self) -> None:
        self._must_finish = False
        self._note_if_long_enough()

    def _note_if_long_enough(self) -> None:
        if self._shortest is None and self._must_close is None and not self._must_finish:
            self._shortest = self._end

    def _may_repeat_line_below(self) -> bool:
        """A line that the user has begun is theirs, even if it is like the next."""
        is_new = self._new_lines or not self._is_typed
        return bool(is_new) and not self._mid_line and self._fit.line_below.startswith(self._line.rstrip())

    def _repeats_line_below(self) -> bool:
        """Neighbouring lines often begin alike, so on the cursor's own line only a whole copy counts."""
        is_whole = self._line.rstrip() == self._fit.line_below
        return bool(self._line.strip()) and self._may_repeat_line_below() and (is_whole or self._new_lines > 0)

    def _stop_at(self, end: int) -> None:
        if self.is_over:
            return
        if self._repeats_line_below():
            end = min(end, self._line_from)
        self._end = self._if_long_enough(end if self._before_closer is None else min(end, self._before_closer))
        self.is_over = True

    def _if_long_enough(self, end: int) -> int:
        return 0 if self._shortest is None or end < self._shortest else end


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
