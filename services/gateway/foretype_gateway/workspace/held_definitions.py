"""Holds the definitions in a stream's prompts still, since any change to them makes the whole window uncached."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from cachetools import LRUCache

from foretype.text.infill import ContextFile

_WINDOWS = 16  # as many as a stream remembers the starts of
_HELD_REQUESTS = 100
_SHORT_WINDOW = 128  # characters before the cursor, which cost so little that nothing is held

Chosen = tuple[ContextFile, ...]


@dataclass
class Held:
    chosen: Chosen
    earlier: Chosen = ()  # these are served until the new ones have been computed, behind the keystrokes
    requests: int = 0  # that were answered in time from the whole window, and so show that there is time to spare


class HeldDefinitions:
    def __init__(self) -> None:
        self._by_window: LRUCache[tuple[str, str], Held] = LRUCache(_WINDOWS)
        self._latest: Held | None = None

    def for_window(self, path: str, start: str, length: int, choose: Callable[[], Chosen]) -> Held:
        """`start` is the text by which the window's start is known. A new one is uncached anyway."""
        held = self._by_window.get((path, start))
        if held is None or held.requests >= _HELD_REQUESTS or length < _SHORT_WINDOW:
            held = self._by_window[path, start] = Held(choose(), held.chosen if held else ())
        self._latest = held
        return held

    def note_served_in_time(self) -> None:
        if self._latest:
            self._latest.requests += 1

    def forget(self, paths: Collection[str]) -> None:
        for window, held in list(self._by_window.items()):
            if any(file.path in paths for file in (*held.chosen, *held.earlier)):
                del self._by_window[window]
