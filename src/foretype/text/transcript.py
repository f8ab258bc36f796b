"""An answer as it grows. The gateway and the workers run the same one, so they agree on where it ends."""

import math
import re
from bisect import bisect_left
from copy import copy
from enum import StrEnum
from itertools import accumulate

from foretype.protocol.request import Logprob, StopConditions
from foretype.text.lexer import split_units
from foretype.text.trimmer import Trimmer
from foretype.text.vocabulary import Vocabulary

_SPACE_BEFORE_WORD = re.compile(rb" \S")
_OPEN_INDENT = re.compile(rb"\n[ \t]*\Z")


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"  # by a newer request in the same session


class EndCause(StrEnum):
    """For the log, in more detail than the FinishReason that clients get."""

    END_OF_TEXT = "end_of_text"  # a stop token
    STOP = "stop"  # a stop string, or a line that is indented too little
    MAX_TOKENS = "max_tokens"
    CONTEXT_FULL = "context_full"
    MIN_CONFIDENCE = "min_confidence"
    DID_NOT_FIT = "did_not_fit"  # by one of the trimmer's rules
    BLOCKED_WORD = "blocked_word"
    TIME_UP = "time_up"


class Transcript:
    def __init__(self, vocabulary: Vocabulary, stopping: StopConditions, tail: bytes = b"") -> None:
        self._pieces = vocabulary.pieces
        self._stopping = stopping
        self._min_confidence = stopping.min_confidence
        self._outdent = re.compile(rb"\n[ \t]{0,%d}\S" % (stopping.min_indent - 1)) if stopping.min_indent else None
        self.unspelled = tail  # the part of the healed tail that the next tokens must agree with
        self.text = bytearray()  # new text only, cut at the stop
        self.total = 0  # every token
        self.left = stopping.max_tokens  # how many more tokens may go beyond the tail
        self.stop = b""  # the stop string that ended it, if one did
        self.finish = None if stopping.max_tokens else FinishReason.LENGTH
        self.cause: EndCause | None = None  # set with `finish`

        self._trimmer = Trimmer(stopping.fit) if stopping.fit else None
        self._trimmed = 0  # bytes that the trimmer has been fed
        self._after_stop = b""  # what stands for a stop string in its eyes: the end of a line, or of a word
        self._whole_words = 0  # bytes, as last found
        self.logprobs: list[float] = []  # with `min_confidence`: each token's, given what was typed of it
        self._log_confidence = 0.0  # their sum

    @property
    def count(self) -> int:
        """The tokens that went beyond the tail."""
        return self._stopping.max_tokens - self.left

    def copy(self) -> "Transcript":
        other = copy(self)
        other.text, other.logprobs = self.text.copy(), self.logprobs.copy()
        other._trimmer = self._trimmer and self._trimmer.copy()
        return other

    def push(self, token: int, logprob: Logprob | None = None) -> None:
        """`logprob` is needed with `min_confidence`."""
        self.total += 1
        piece, stopping, unspelled = self._pieces[token], self._stopping, self.unspelled
        before = len(self.text)
        is_confident = not self._min_confidence or self._weigh(piece, logprob)
        if unspelled and len(piece) <= len(unspelled):
            self.unspelled = unspelled[len(piece) :]
        else:
            self.left -= 1
            if token in stopping.stop_tokens:
                self.finish, self.cause = FinishReason.STOP, EndCause.END_OF_TEXT
            else:
                self.text += piece[len(unspelled) :] if unspelled else piece
                if stopping.stops or self._outdent:
                    self._cut_at_stop(before)
            self.unspelled = b""
        if (self.left <= 0 or self.total >= stopping.room) and not self.finish:
            self.finish = FinishReason.LENGTH
            self.cause = EndCause.MAX_TOKENS if self.left <= 0 else EndCause.CONTEXT_FULL
        if self._trimmer:
            self._trim(self._trimmer, None if is_confident else before)

    def count_before_end(self, tokens: list[int]) -> int:
        """How many of these next tokens come before one that would end the answer. A cheap guess, for drafts."""
        stopping = self._stopping
        count = len(tokens)
        for stop_token in stopping.stop_tokens:
            if stop_token in tokens:
                count = min(count, tokens.index(stop_token))
        if stopping.stops and not self.unspelled:
            pieces = [self._pieces[token] for token in tokens]
            text = b"".join(pieces)
            for stop in stopping.stops:
                if (start := text.find(stop)) >= 0:
                    piece_ends = list(accumulate(map(len, pieces)))
                    count = min(count, bisect_left(piece_ends, start + len(stop)))
        return count

    def settled(self) -> int:
        """How many bytes of the text can no longer be cut off."""
        if self.finish:
            return len(self.text)
        return self._trimmer.settled if self._trimmer else self._before_partial_stop()

    def settled_words(self) -> int:
        """As `settled`, but only as far as a word or symbol that is known to have ended."""
        settled = self.settled()
        if self.finish or self._trimmer:  # a trimmer settles nothing but whole words
            return settled
        units = split_units(self.text[self._whole_words : settled].decode(errors="surrogateescape"))
        self._whole_words += len("".join(units[:-1]).rstrip().encode(errors="surrogateescape"))
        return self._whole_words

    def end_early(self) -> None:
        """What is left is the start of the text that the whole answer would have had."""
        del self.text[self.settled_words() :]
        self.finish, self.cause = FinishReason.LENGTH, EndCause.TIME_UP

    def _weigh(self, piece: bytes, logprob: Logprob | None) -> bool:
        """Whether the answer is still likely enough with this token."""
        assert logprob
        typed = len(self.unspelled)
        self.logprobs.append(0.0 if len(piece) < typed else logprob.given(typed))
        self._log_confidence += self.logprobs[-1]
        return self._log_confidence >= math.log(self._min_confidence)

    def _trim(self, trimmer: Trimmer, unlikely_from: int | None) -> None:
        """A token that is too unlikely only tells whether the word before it has ended, and may lend its space."""
        text = bytes(self.text[self._trimmed :])
        if unlikely_from is not None:
            likely = max(unlikely_from - self._trimmed, 0)
            if _SPACE_BEFORE_WORD.match(text, likely):
                likely += 1  # the trimmer shows it only where two words would otherwise run together
            trimmer.close(text[:likely], text[likely:] + self._after_stop)
            self.finish = FinishReason.STOP
        elif self.finish:
            trimmer.close(text, self._after_stop if self.finish is FinishReason.STOP else None)
        else:
            end = self._before_partial_stop()
            trimmer.feed(text[: end - self._trimmed])
            self._trimmed = end
        if trimmer.is_over:
            # An answer that had ended anyway keeps its cause, unless it loses more than spaces or an unfinished word.
            if not self.cause or (self.finish is FinishReason.STOP and self.text[trimmer.settled :].strip()):
                self.cause = EndCause.DID_NOT_FIT if unlikely_from is None else EndCause.MIN_CONFIDENCE
            del self.text[trimmer.settled :]
            self.finish = self.finish or FinishReason.STOP

    def _before_partial_stop(self) -> int:
        text = self.text
        end = len(text)
        for stop in self._stopping.stops:
            start = text.find(stop[0], max(len(text) - len(stop) + 1, 0), end)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, end)
            end = end if start < 0 else start
        if self._outdent and (indent := _OPEN_INDENT.search(text, max(len(text) - self._stopping.min_indent, 0))):
            end = min(end, indent.start())
        return end

    def _cut_at_stop(self, before: int) -> None:
        """The text had no stop while it was `before` bytes long."""
        matches = []
        for stop in self._stopping.stops:
            if (start := self.text.find(stop, max(before - len(stop) + 1, 0))) >= 0:
                matches.append((start + len(stop), start))
        if self._outdent and (outdent := self._outdent.search(self.text, max(before - self._stopping.min_indent, 0))):
            matches.append((outdent.end(), outdent.start()))
        if matches:
            # The stop that is complete first wins, so the result does not depend on where tokens begin.
            end, start = min(matches)
            self.stop = bytes(self.text[start:end]) if self.text[start:end] in self._stopping.stops else b""
            self._after_stop = b"\n" if self.text.startswith(b"\n", start) else b"\0"
            del self.text[start:]
            self.finish, self.cause = FinishReason.STOP, EndCause.STOP
