"""The entries of a ranked list: what each path of the search would show, and how likely that text is.

A path may show less than its tokens spell, as the rules that fit a suggestion to its place show whole words only, and
half a character is never shown. An entry then has the probability of just those tokens that spell what it shows.
"""

import math
from codecs import utf_8_decode
from typing import NamedTuple

from foretype.protocol.messages import Request
from foretype.text.transcript import Transcript

Path = tuple[int, ...]

# An entry gives way to a longer one that has this share of its probability, so that a list is not one phrase cut at
# each of its words.
_NEARLY_CERTAIN = math.log(0.9)


class Node(NamedTuple):
    """A path of the search."""

    logprob: float
    path: Path
    transcript: Transcript
    parent: "Node | None"
    size: int  # in bytes, of what it spells beyond the tail
    is_plausible: bool  # its last token is not far less likely than the likeliest in that place


class Entry(NamedTuple):
    logprob: float
    spelling: Path  # the tokens of its text
    path: Path  # those and any that follow, from which the gateway's transcript finds the same end
    text: str


class BestEntries:
    def __init__(self, request: Request) -> None:
        assert request.ranked
        self._count = request.ranked.count
        self._is_trimmed = request.ending.fit is not None
        self.entries: list[Entry] = []  # the best first, each with another text

    @property
    def floor(self) -> float:
        """The least log-probability of a text that could still enter."""
        if len(self.entries) < self._count:
            return -math.inf
        return self.entries[-1].logprob + (_NEARLY_CERTAIN if self._is_trimmed else 0)

    def offer(self, node: Node, least_logprob: float) -> None:
        new = self._entry_of(node)
        if new is None or new.logprob < least_logprob or any(_replaces(entry, new) for entry in self.entries):
            return
        kept = [entry for entry in self.entries if not _replaces(new, entry)]
        self.entries = sorted([*kept, new], key=lambda entry: (-entry.logprob, entry.path))[: self._count]

    def _entry_of(self, node: Node) -> Entry | None:
        transcript = node.transcript
        if not (transcript.finish or self._is_trimmed):
            return None
        settled = bytes(transcript.text[: transcript.settled()])
        text, size = utf_8_decode(settled, "replace", False)  # without a last character that is unfinished
        if not text.strip():
            return None
        last = node
        if self._is_trimmed or size < len(settled):
            following = None
            while last.parent and last.parent.size >= size:
                last, following = last.parent, last
            if following and not following.is_plausible:
                return None  # an unlikely space or stop would make a word of any word's beginning
        return Entry(last.logprob, last.path, node.path, text.replace("\r\n", "\n"))


def _replaces(one: Entry, other: Entry) -> bool:
    if one.text == other.text:
        return one.logprob >= other.logprob
    goes_on = one.text.startswith(other.text) and one.spelling[: len(other.spelling)] == other.spelling
    return goes_on and one.logprob >= other.logprob + _NEARLY_CERTAIN
