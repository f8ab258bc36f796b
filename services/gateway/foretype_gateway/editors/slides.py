"""Whether two prefixes are views of one text, and how far its start moved between them."""

import re
from bisect import bisect_left
from typing import NamedTuple

_EDITED_CHARACTERS = 256  # characters before the nearer cursor that may differ, as that is where the user was typing
_PROBE_CHARACTERS = 64  # characters that are searched for
_LEAST_OVERLAP = 32
_MOST_TRIES = 8  # places where a probe is found; without a limit, repeated lines would take quadratic time
_LINE_END = re.compile(r"\n+")


class Slide(NamedTuple):
    head: int  # characters before the window, such as a header or snippets of other files, which did not move
    distance: int  # characters that left at the window's start: negative if they came in, 0 if it stood still


def find_slide(earlier: str, later: str, known_head: int) -> Slide | None:
    """None unless the two texts agree from the start of the window to just before the nearer cursor."""
    length = min(len(earlier), len(later))
    if earlier.startswith(later[: _required_overlap(length)]):
        has_head = known_head <= length and earlier.startswith(later[:known_head])
        return Slide(known_head if has_head else 0, 0)
    same = _common_length(earlier, later)
    forward = _slide_distance(earlier, later, same)
    backward = _slide_distance(later, earlier, same)
    if not (forward or backward):
        return None
    if forward and not 0 < backward < forward:  # where both directions fit, the shorter slide is taken
        distance = forward
        head = _head_length(earlier, same, forward, known_head)
    else:
        distance = -backward
        head = _head_length(later, same, backward, known_head)
    return None if head is None else Slide(head, distance)


def _slide_distance(longer: str, shorter: str, at: int) -> int:
    """How many characters of `longer` must be skipped at `at` for it to go on as `shorter` does. 0 if none will do."""
    rest = shorter[at:]
    probe = rest[: min(_PROBE_CHARACTERS, len(rest) // 2)]
    found = at
    for _ in range(_MOST_TRIES):
        found = longer.find(probe, found + 1)
        if found < 0:
            break
        overlap = max(_required_overlap(min(len(longer) - found, len(rest))), _LEAST_OVERLAP)
        if overlap <= len(rest) and longer.startswith(rest[:overlap], found):
            return found - at
    return 0


def _head_length(longer: str, same: int, skipped: int, known_head: int) -> int | None:
    """The whole lines that did not move. None if the change lies inside a line, as when a name near the top is edited.

    That may be less than the `same` characters that both texts begin with, as indentation often agrees by chance.
    """
    least = same - _common_length(longer[:same][::-1], longer[: same + skipped][::-1])
    if least <= known_head <= same:
        return known_head
    if least == 0:
        return 0
    # Blank lines could belong to the head or to the window. They are counted as head, which is never cut.
    line_end = _LINE_END.search(longer, least - 1, same)
    return line_end.end() if line_end else None


def _required_overlap(length: int) -> int:
    """How many of the characters before the nearer cursor must be the same: all but the last few, and at least half."""
    return max(length - _EDITED_CHARACTERS, (length + 1) // 2)


def _common_length(one: str, other: str) -> int:
    """By bisection, which compares in C where a loop over the characters would not."""
    if one[:1] != other[:1]:
        return 0
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length]))
