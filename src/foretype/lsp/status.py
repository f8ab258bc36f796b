"""What the user is told: a problem once, and on request what became of the last request."""

import time
from collections import Counter
from collections.abc import Callable
from enum import StrEnum

from cachetools import LRUCache

REPEAT_AFTER_S = 600.0
_MOST_CAUSES = 64


class Fate(StrEnum):
    SUGGESTED = "suggested"
    HELD_BACK = "held back"
    LATE = "late"
    EXCLUDED = "excluded"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"


class Status:
    def __init__(self, show: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._show = show
        self._clock = clock
        self._told_at: LRUCache[str, float] = LRUCache(_MOST_CAUSES)
        self._answered_at = float("-inf")
        self._counts: Counter[Fate] = Counter()
        self._last = "No suggestion has been asked for yet."

    def record(self, fate: Fate, name: str, detail: str) -> None:
        self._counts[fate] += 1
        self._last = f"Last request, in {name}: {fate}; {detail.rstrip('.')}."
        if fate in (Fate.SUGGESTED, Fate.HELD_BACK):
            self._answered_at = self._clock()

    def tell(self, cause: str, message: str) -> None:
        """A cause is told again only if it has gone away meanwhile, and is not one that comes and goes."""
        now, told_at = self._clock(), self._told_at.get(cause)
        if told_at is None or (self._answered_at > told_at and now - told_at >= REPEAT_AFTER_S):
            self._told_at[cause] = now
            self._show(message)

    def describe(self) -> str:
        counts = ", ".join(f"{self._counts[fate]} {fate}" for fate in Fate if self._counts[fate])
        return f"{self._last} So far: {counts}." if counts else self._last
