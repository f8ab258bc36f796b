"""Which worker probably has which prompts cached, judged by what was sent to it. A wrong guess only costs time."""

from bisect import bisect_left
from collections import OrderedDict
from itertools import islice

from foretype.kv import BLOCK_TOKENS

_CANDIDATES = 3


class PrefixIndex:
    """Each worker's entries are evicted as its pool's blocks are: least recently used first, and ends before starts."""

    def __init__(self) -> None:
        self._holders: dict[int, dict[str, None]] = {}  # prefix: workers, the latest last
        self._held: dict[str, OrderedDict[int, None]] = {}

    def record(self, worker: str, prefixes: list[int], capacity: int) -> None:
        held = self._held.setdefault(worker, OrderedDict())
        for prefix in reversed(prefixes):
            if prefix in held:
                held.move_to_end(prefix)
            else:
                held[prefix] = None
                self._holders.setdefault(prefix, {})[worker] = None
        while len(held) > capacity:
            self._drop(worker, held.popitem(last=False)[0])

    def forget(self, worker: str) -> None:
        for prefix in self._held.pop(worker, ()):
            self._drop(worker, prefix)

    def cached_tokens(self, worker: str, prefixes: list[int]) -> int:
        held = self._held.get(worker, ())
        return BLOCK_TOKENS * bisect_left(prefixes, True, key=lambda prefix: prefix not in held)

    def best_holders(self, prefixes: list[int]) -> list[str]:
        """A few of the workers that have the most of this prompt."""
        depth = bisect_left(prefixes, True, key=lambda prefix: prefix not in self._holders)
        return list(islice(reversed(self._holders[prefixes[depth - 1]]), _CANDIDATES)) if depth else []

    def _drop(self, worker: str, prefix: int) -> None:
        del self._holders[prefix][worker]
        if not self._holders[prefix]:
            del self._holders[prefix]
