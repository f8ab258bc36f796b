"""An answer as it grows. The gateway and the workers run the same one, so they agree on where it ends."""

import re
from bisect import bisect_left
from enum import StrEnum
from itertools import accumulate

from foretype.protocol.messages import StopConditions
from foretype.text.vocabulary import Vocabulary

_OPEN_INDENT = re.compile(rb"\n[ \t]*\Z")


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"  # by a newer request in the same session


class Transcript:
    def __init__(self, vocabulary: Vocabulary, stopping: StopConditions, tail: bytes = b"") -> None:
        self._pieces = vocabulary.pieces
        self._stopping = stopping
        self._outdent = re.compile(rb"\n[ \t]{0,%d}\S" % (stopping.min_indent - 1)) if stopping.min_indent else None
        self.unspelled = tail  # the part of the healed tail that the next tokens must agree with
        self.text = bytearray()  # new text only, cut at the stop
        self.total = 0  # every token
        self.count = 0  # the tokens that went beyond the tail
        self.stop = b""  # the stop string that ended it, if one did
        self.finish = None if stopping.max_tokens else FinishReason.LENGTH

    def push(self, token: int) -> None:
        self.total += 1
        piece = self._pieces[token]
        if self.unspelled and len(piece) <= len(self.unspelled):
            self.unspelled = self.unspelled[len(piece) :]
        else:
            self.count += 1
            if token in self._stopping.stop_tokens:
                self.finish = FinishReason.STOP
            else:
                self._append(piece[len(self.unspelled) :])
            self.unspelled = b""
        if not self.finish and (self.count >= self._stopping.max_tokens or self.total >= self._stopping.room):
            self.finish = FinishReason.LENGTH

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
        """How many bytes of the text can no longer turn out to be part of a stop."""
        text = self.text
        end = len(text)
        if self.finish:
            return end
        for stop in self._stopping.stops:
            start = text.find(stop[0], max(len(text) - len(stop) + 1, 0), end)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, end)
            end = end if start < 0 else start
        if self._outdent and (indent := _OPEN_INDENT.search(text, max(len(text) - self._stopping.min_indent, 0))):
            end = min(end, indent.start())
        return end

    def _append(self, piece: bytes) -> None:
        before = len(self.text)
        self.text += piece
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
            del self.text[start:]
            self.finish = FinishReason.STOP
