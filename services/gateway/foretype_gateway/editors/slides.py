"""Whether two prefixes are views of one text, and how far its start moved between them."""

import re
from bisect import bisect_left
from typing import NamedTuple

_EDITED = 256  # characters before the nearer cursor that may differ, as that is where the user was typing
_PROBE = 64  # characters that are searched for
_LEAST_OVERLAP = 32
_MOST_TRIES = 8  # places where a probe is found; without a limit, repeated lines would take quadratic time
_LINE_END = re.compile(r"\n+")


class Slide(NamedTuple):
    head: int  # characters before the window, such as a header or snippets of other files, which did not move
    distance: int  # characters that left at the window's start: negative if they came in, 0 if it stood still


def find_slide(earlier: str, later: str, known_head: int) -> Slide | None:
    """None unless they agree from the start of the window all the way to the nearer cursor."""
    same = _common_length(earlier, later)
    if _reaches_cursor(same, min(len(earlier), len(later))):
        return Slide(known_head if known_head <= same else 0, 0)
    forward = _skipped(earlier, later, same)
    backward = _skipped(later, earlier, same)
    if not (forward or backward):
        return None
    if forward and not 0 < backward < forward:  # where both directions fit, the shorter slide is taken
        distance = forward
        head = _head(earlier, same, forward, known_head)
    else:
        distance = -backward
        head = _head(later, same, backward, known_head)
    return None if head is None else Slide(head, distance)


def _skipped(longer: str, shorter: str, at: int) -> int:
    """How many characters of `longer` must be skipped at `at` for it to go on as `shorter` does. 0 if none will do."""
    rest = shorter[at:]
    probe = rest[: min(_PROBE, len(rest) // 2)]
    found = at
    for _ in range(_MOST_TRIES):
        found = longer.find(probe, found + 1)
        if found < 0:
            break
        run = _common_length(longer[found:], rest)
        if run >= _LEAST_OVERLAP and _reaches_cursor(run, min(len(longer) - found, len(rest))):
            return found - at
    return 0


def _head(longer: str, same: int, skipped: int, known_head: int) -> int | None:
    """Two windows often begin alike by chance, with indentation or a blank line, so the head may be less than `same`.

    A head is whole lines. None if the change lies inside a line, as when a name near the top of a file is edited.
    """
    least = same - _common_length(longer[:same][::-1], longer[: same + skipped][::-1])
    if least <= known_head <= same:
        return known_head
    if least == 0:
        return 0
    # Blank lines could belong to the head or to the window. They are counted as head, which is never cut.
    line_end = _LINE_END.search(longer, least - 1, same)
    return line_end.end() if line_end else None


def _reaches_cursor(agreeing: int, length: int) -> bool:
    return length - agreeing <= min(_EDITED, agreeing)


def _common_length(one: str, other: str) -> int:
    """By bisection, which compares in C where a loop over the characters would not."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length]))
