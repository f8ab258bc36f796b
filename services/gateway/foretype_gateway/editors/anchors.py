"""Anchored windows: which part of a sliding window the model sees, so that its prompt begins as the last one did.

    prefix:  | head | left out | above       | middle |          suffix:  | below       | left out |
             0      head       start         split    cursor              cursor        end

The model gets head + above, then below, then the middle. A cut only ever takes from the text of its own request, and
earlier windows only decide where. So a wrong guess can lose a cache hit or some context, but cannot add text.
"""

import re
from typing import TypeVar
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from foretype.text.infill import Cut
from foretype_gateway.editors.slides import Slide
from foretype_gateway.editors.windows import Window, WindowState

_SHORTEST_CUT = 128  # characters; a shorter prefix or suffix is served whole
# A start or an end is found again by a *mark*, the text next to it. One line would too often be blank or repeated.
MARK_CHARACTERS = 128
_CUTS_KEPT = 16  # how many starts, ends and splits are remembered
_LONGEST_MIDDLE = 2048  # characters before the current line
# At most the first quarter of a prefix is left out, and a new start goes this far into that quarter. Windows mostly
# slide down, so most of the quarter is kept for that, and the rest for sliding a few lines up.
_NEW_START_DEPTH = 0.7
_PARAGRAPH = re.compile(r"\n[ \t]*\n([ \t]*)\S")

_Item = TypeVar("_Item")


class Split(Struct, frozen=True, array_like=True):
    """Where the middle began in an earlier prompt, with checksums of the text that came before it."""

    at: int  # an offset in the prefix, counted without the text that was left out
    above_checksum: int
    below_checksum: int  # of its first MARK_CHARACTERS characters
    below_length: int

    @staticmethod
    def of(prefix: str, at: int, below: str) -> "Split":
        return Split(at, _checksum(prefix[:at]), _checksum(below[:MARK_CHARACTERS]), len(below))


class AnchorHistory(Struct, frozen=True):
    """Where an editor's prompts were cut, the latest first. The workers probably still have their KV."""

    track: WindowState = WindowState()  # the latest window
    starts: tuple[str, ...] = ()  # these two hold marks
    ends: tuple[str, ...] = ()
    splits: tuple[Split, ...] = ()


def anchor(history: AnchorHistory, window: Window, slide: Slide | None) -> tuple[Cut, AnchorHistory]:
    """`slide` is `history.track.slide_to(window)`."""
    prefix, suffix = window.prefix, window.suffix
    state = history.track.followed_by(window, slide)
    head = state.head
    start = head
    end = len(suffix)
    if state.start_slides:
        start = _choose_start(history.starts, prefix, head, may_move=slide is not None)
        end = _choose_end(history.ends, suffix, may_move=state.end_slides)
    split = choose_split(history.splits, prefix[:head] + prefix[start:], head, suffix[:end])
    start_mark = prefix[start : start + min(MARK_CHARACTERS, (len(prefix) - head) // 4)]
    end_mark = suffix[max(end - MARK_CHARACTERS, end // 2) : end]
    cut = Cut(head, start, split.at + start - head, end)
    updated = AnchorHistory(
        track=state,
        starts=move_to_front(start_mark, history.starts),
        ends=move_to_front(end_mark, history.ends),
        splits=move_to_front(split, history.splits),
    )
    return cut, updated


def _choose_start(marks: tuple[str, ...], prefix: str, head: int, may_move: bool) -> int:
    if len(prefix) - head < _SHORTEST_CUT or any(prefix.startswith(mark, head) for mark in marks if mark):
        return head
    quarter = (len(prefix) - head) // 4
    for mark in filter(None, marks):
        if (found := prefix.find(mark, head, head + quarter + len(mark))) >= 0:
            return found
    return choose_new_start(prefix, head, quarter) if may_move else head


def choose_new_start(prefix: str, head: int, quarter: int) -> int:
    """At a definition if one is near, so that the model sees its signature. Or else at a line, or a word."""
    best = head + int(_NEW_START_DEPTH * quarter)
    indents = {found.start(1): len(found[1]) for found in _PARAGRAPH.finditer(prefix, head)}
    outermost = min(indents.values(), default=0)
    if definitions := [at for at, indent in indents.items() if indent == outermost and at <= head + quarter]:
        return min(definitions, key=lambda at: abs(at - best))
    first = head + quarter // 2
    for separator in ("\n", " "):
        if (found := prefix.rfind(separator, first, best)) >= 0:
            return found + 1
    return best


def _choose_end(marks: tuple[str, ...], suffix: str, may_move: bool) -> int:
    if len(suffix) < _SHORTEST_CUT:
        return len(suffix)
    least = len(suffix) - len(suffix) // 4
    for mark in filter(None, marks):
        if (found := suffix.find(mark, max(least - len(mark), 0))) >= 0:
            return found + len(mark)
    line_end = suffix.find("\n", least - 1)
    return line_end + 1 if may_move and line_end >= 0 else len(suffix)


def choose_split(earlier: tuple[Split, ...], prefix: str, head: int, below: str) -> Split:
    """An earlier split if one still fits, or else the start of the cursor's line.

    The suffix's KV depends on all the text before it. Keeping the split puts new lines after the suffix, and saves it.
    """
    line_start = max(prefix.rfind("\n") + 1, head)
    below_checksum = _checksum(below[:MARK_CHARACTERS])
    for split in earlier:
        # The middle is computed again whenever the suffix's end changes, and with some plug-ins that is every time.
        longest = _LONGEST_MIDDLE if split.below_length == len(below) else min(len(below) // 8, _LONGEST_MIDDLE)
        is_near = max(line_start - longest, head) <= split.at <= line_start
        if is_near and split.below_checksum == below_checksum and split.above_checksum == _checksum(prefix[: split.at]):
            return replace(split, below_length=len(below))
    return Split.of(prefix, line_start, below)


def has_same_suffix(split: Split, suffix: str) -> bool:
    """Whether `suffix` seems to begin with all that the split had below it."""
    start = suffix[: min(split.below_length, MARK_CHARACTERS)]
    return split.below_length <= len(suffix) and split.below_checksum == _checksum(start)


def _checksum(text: str) -> int:
    return crc32(text.encode())


def move_to_front(latest: _Item, earlier: tuple[_Item, ...]) -> tuple[_Item, ...]:
    if earlier and earlier[0] == latest:
        return earlier
    return (latest, *(each for each in earlier if each != latest))[:_CUTS_KEPT]
