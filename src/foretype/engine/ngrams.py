"""Finds where a sequence is copying from: its request's draft, its own text, or its scope's latest answers.

Tokens are searched as strings with one character a token, which makes each search one call into C.
"""

from dataclasses import dataclass

from foretype.engine.proposals import NOTHING, SHORT_DRAFT, SIZES, DraftLimits, Proposal, from_source
from foretype.kv import as_text

_LONG_RUN = 8  # tokens copied in a row, from which a draft may grow and a lost place is looked for again
_GROWTH = 4  # a draft may be this many times as long as the run so far
_EDIT_TOKENS = 128  # how far a copy is looked for beyond where it broke off, and for how many new tokens
_RESUME_BONUS = 2  # a match just after that place beats one elsewhere that is up to this much longer

_OWN_TEXT = None  # as a source. It grows with every step, so no copy of it is held.


@dataclass(slots=True)
class _LostCopy:
    """Where a long run broke off."""

    source: str | None
    at: int
    run: int
    text_length: int  # of the sequence, at that time
    has_ended_a_line: bool = False  # since then


class CopyTracker:
    """For one sequence. While it keeps copying from one place, that place is followed and nothing is searched."""

    __slots__ = ("_at", "_evidence", "_kind", "_line_ends", "_lost", "_run", "_source", "given", "text")

    def __init__(self, tokens: list[int], given: list[int], line_ends: frozenset[str]) -> None:
        self._line_ends = line_ends
        self.given = as_text(given)
        self.text = as_text(tokens)  # the sequence's tokens, as far as `read` has seen them
        self._source: str | None = _OWN_TEXT
        self._at = -1  # where the next token is in the source; -1 if no place is being followed
        self._kind = "ngram"
        self._evidence = 0  # how many tokens before that place match
        self._run = 0  # how many tokens in a row the sequence has copied
        self._lost: _LostCopy | None = None

    def read(self, tokens: list[int]) -> str:
        """Takes in the sequence's new tokens, and gives the text of all."""
        text = self.text
        if len(tokens) > len(text):
            new = as_text(tokens[len(text) :])
            self.text = ""  # a string with no other reference grows without being copied
            text += new
            self.text = text
            if self._at >= 0:
                self._follow(new)
        return text

    def _follow(self, new: str) -> None:
        source = self._source or self.text
        if source.startswith(new, self._at):
            self._at += len(new)
            self._evidence += len(new)
            self._run += len(new)
            if self._lost and self._run >= _LONG_RUN:  # the edit is over, and the copy is trusted as before
                self._run += self._lost.run
                self._evidence = self._run
                self._lost = None
            return
        held = 0
        while source.startswith(new[held], self._at + held):
            held += 1
        if self._run + held >= _LONG_RUN:
            self._lost = _LostCopy(self._source, self._at + held, self._run + held, len(self.text))
        self._at, self._run = -1, 0

    def has_no_source(self) -> bool:
        """Whether only a new search could give it something to propose."""
        return self._at < 0 and not (self._lost or self.given)

    def rewind(self, length: int) -> None:
        """The sequence's tokens from `length` on have been replaced."""
        self.text = self.text[:length]
        self._at, self._run = -1, 0

    def follow_given(self, used: int) -> None:
        """The answer so far is the first `used` tokens of the request's draft."""
        self._source, self._at = self.given, used
        self._kind, self._evidence = "given", used

    def propose(self, answers: str, limits: DraftLimits, ahead: int = 0) -> Proposal:
        """The first `ahead` tokens are for a step that is still running, and do not count towards the limit."""
        is_trusted = self._at >= 0 and (self._evidence >= SIZES[-1] or self._kind in ("given", "next line"))
        if not (is_trusted and self._at < len(self._source or self.text)):
            self._search(answers, limits.sizes_ahead if ahead else SIZES)
            if self._at < 0:
                return NOTHING
        run = self._run + (self._lost.run if self._lost and self._kind == "next line" else 0)
        length = ahead + (SHORT_DRAFT if run + ahead < _LONG_RUN else min(_GROWTH * (run + ahead), limits.longest))
        following = (self._source or self.text)[self._at : self._at + length]
        if self._source is _OWN_TEXT and len(following) < length:  # a match near the end is a loop, which goes on
            following = (following * length)[:length]
        return from_source(list(map(ord, following)), self._kind, self._evidence)

    def propose_after(self, word: list[int], answers: str) -> Proposal:
        """What would follow a word that the sequence does not have yet."""
        trial = CopyTracker([], [], self._line_ends)
        trial.given, trial.text = self.given, self.text + as_text(word)
        return trial.propose(answers, DraftLimits(SHORT_DRAFT, SIZES))

    def _search(self, answers: str, sizes: tuple[int, ...]) -> None:
        """Takes the longest match of the latest tokens; of equals, the last one in the first source."""
        self._at, self._kind, self._evidence = -1, "ngram", 0
        text = self.text
        shortest = text[-sizes[0] :]
        for source in (self.given, text, answers) if self.given else (text, answers):
            if (found := source.rfind(shortest, 0, -1)) >= 0:  # in a full batch, most searches end here
                self._lengthen(source, found + len(shortest), sizes)
        if self._lost:
            self._resume(self._lost, sizes)

    def _lengthen(self, source: str, at: int, sizes: tuple[int, ...]) -> None:
        """`at` follows the last match of the shortest size. A longer match cannot end later than a shorter one."""
        text, matched = self.text, 0
        for size in sizes:
            if size > len(text):
                break
            if matched:
                if (found := source.rfind(text[-size:], 0, at)) < 0:
                    break
                at = found + size
            matched = size
        if matched > self._evidence:
            self._source, self._at, self._evidence = _OWN_TEXT if source is text else source, at, matched

    def _resume(self, lost: _LostCopy, sizes: tuple[int, ...]) -> None:
        """After an edit, a rewrite goes on a little beyond where it broke off."""
        text = self.text
        if len(text) - lost.text_length > _EDIT_TOKENS:
            self._lost = None
            return
        source = lost.source or text
        end = min(lost.at + _EDIT_TOKENS, len(source) - 1)
        if text[-1] in self._line_ends and not lost.has_ended_a_line:
            # Most edits change one line, so the next line of the source is tried first, whatever matches.
            lost.has_ended_a_line = True
            if after := next((at + 1 for at in range(lost.at, end) if source[at] in self._line_ends), None):
                self._source, self._at = lost.source, after
                self._kind, self._evidence = "next line", 0
                return
        for size in reversed(sizes):
            if size + _RESUME_BONUS < self._evidence:
                return
            if size <= len(text) and (found := source.find(text[-size:], max(lost.at - size, 0), end)) >= 0:
                self._source, self._at = lost.source, found + size
                self._kind, self._evidence = "resumed", size
                return
