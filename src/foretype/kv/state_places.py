"""Where in a prompt a hybrid model's state is worth keeping. Tokens are given as by `as_text`.

A request can only resume from a state at or before its first changed token. So states go where edits happen.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable

# Of a fill-in-the-middle prompt: the end of the context files, the prefix, the split and the middle.
_MARKERS = 4
_MARKER_REACH = 16  # tokens. A state this close before a marker serves for it too.
_LEAST_GAP = 256  # tokens between the sparse states


class StatePlaces:
    def __init__(self, line_ends: Collection[str], control_tokens: Iterable[int]) -> None:
        self._line_ends = line_ends
        characters = re.escape("".join(map(chr, control_tokens)))
        self._marker = re.compile(f"[{characters}]" if characters else "(?!)")

    def choose(self, prompt: str, saved: Collection[int], resumed: int) -> list[int]:
        """From the prompt's end to its start. Each is one of the `saved` positions, or lies after `resumed`."""
        return with_sparse(len(prompt) - 1, self._edited(prompt), saved, resumed)

    def _edited(self, prompt: str) -> set[int]:
        """Each is one token early. New text may merge with that token, and a prompt's last one is always computed."""
        markers = [match.start() for match in self._marker.finditer(prompt)][-_MARKERS:]
        starts = [0]
        for marker in markers:
            if marker > starts[-1] + _MARKER_REACH:
                starts.append(marker)
        after = markers[-1] if markers else 0
        line = next((at for at in range(len(prompt) - 1, after, -1) if prompt[at] in self._line_ends), after)
        return {at - 1 for at in (*starts, line, len(prompt))}  # the prompt ends before the healed word


def with_sparse(end: int, edited: set[int], saved: Collection[int], resumed: int) -> list[int]:
    """An edit costs all the tokens after it in any case. So a gap may be as long as the text that follows it."""
    chosen = {at for at in edited if at > resumed or at in saved}
    candidates = sorted({0, *chosen, *saved})
    at = end
    while at > 0:
        gap = max(end - at, _LEAST_GAP)
        index = bisect_left(candidates, at - gap)
        if index < len(candidates) and candidates[index] < at:
            at = candidates[index]
        elif at - gap > resumed and candidates[index - 1] < at - gap - gap // 2:
            at -= gap
        else:
            at = candidates[index - 1]
        chosen.add(at)
    return sorted(chosen - {0}, reverse=True)


def usual_states(tokens: int) -> int:
    """How many an editor keeps, with a fill-in-the-middle prompt of this length whose suffix is a quarter of it."""
    end = tokens - 1
    return len(with_sparse(end, {end, end - 8, end * 3 // 4}, (), 0))
