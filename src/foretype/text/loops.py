"""Notices a text that has begun to repeat itself, one word or symbol at a time."""

from copy import copy

_LONGEST_PERIOD = 64  # words and symbols
_LEAST_REPEATED = 6  # of them, within a line. Fewer are ordinary, as in `[0, 0, 0]`.


class LoopDetector:
    """A unit is a word, a symbol, or a line break with the next line's indentation. Each comes with its offset."""

    def __init__(self) -> None:
        self._units: list[str] = []
        self._offsets: list[int] = []
        self._repeated: dict[int, int] = {}  # for each period, how many of the latest units equal those a period back

    def copy(self) -> "LoopDetector":
        other = copy(self)
        other._units, other._offsets = self._units.copy(), self._offsets.copy()
        return other

    def push(self, unit: str, offset: int) -> None:
        earlier = reversed(self._units[-_LONGEST_PERIOD:])
        periods = [period for period, other in enumerate(earlier, start=1) if other == unit]
        self._repeated = {period: self._repeated.get(period, 0) + 1 for period in periods}
        self._units.append(unit)
        self._offsets.append(offset)

    @property
    def possible_start(self) -> int | None:
        """The offset from which the text may yet turn out to be a loop."""
        return self._offsets[-max(self._repeated.values())] if self._repeated else None

    @property
    def start(self) -> int | None:
        """If the text now ends in a loop, the offset of its second round."""
        for period, count in self._repeated.items():
            if count < period:
                continue
            latest = range(-count, 0)
            if line_breaks := [index for index in latest if self._units[index].startswith("\n")]:
                return self._offsets[line_breaks[0]]
            if count >= _LEAST_REPEATED:
                return self._offsets[-count]
        return None
