"""Which worker probably has which prompts cached, judged by what was sent to it. A wrong guess only costs time."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Container
from itertools import islice

from foretype.kv import BLOCK_TOKENS

_MAX_BEST_HOLDERS = 3
_RECENT_DIVISOR = 16  # a prompt among the newest 1/16 of a worker's prefixes is not moved up when it is used again
_RECENT_S = 10.0  # unless that was longer ago than this


class PrefixIndex:
    """It evicts as a worker's pool does: the least recently used first, and a prompt's end before its start."""

    def __init__(self) -> None:
        self._workers_by_prefix: dict[int, tuple[str, ...]] = {}  # the newest last
        # The least recently used first, each with the worker's `_additions` and the time at its last use.
        self._prefixes_by_worker: dict[str, OrderedDict[int, tuple[int, float]]] = {}
        self._additions: Counter[str] = Counter()  # by worker: how many prefixes it has been given so far

    def record(self, worker: str, prefix_hashes: list[int], capacity: int, now: float) -> None:
        held = self._prefixes_by_worker.setdefault(worker, OrderedDict())
        use = self._additions[worker], now
        last = held.get(prefix_hashes[-1]) if prefix_hashes else None
        if last and use[0] - last[0] < capacity // _RECENT_DIVISOR and now - last[1] < _RECENT_S:
            return  # most keystrokes add no block, and need not walk the whole prompt to say that it is in use
        only_holder = (worker,)  # most prefixes have one holder, so they can all share this tuple
        for prefix in reversed(prefix_hashes):
            if prefix in held:
                held.move_to_end(prefix)
            else:
                self._additions[worker] += 1
                self._workers_by_prefix[prefix] = self._workers_by_prefix.get(prefix, ()) + only_holder
            held[prefix] = use
        while len(held) > capacity:
            oldest, _ = held.popitem(last=False)
            self._remove_holder(worker, oldest)

    def expire(self, worker: str, unused_since: float) -> None:
        held = self._prefixes_by_worker.get(worker)
        while held and next(iter(held.values()))[1] < unused_since:
            self._remove_holder(worker, held.popitem(last=False)[0])

    def forget(self, worker: str) -> None:
        del self._additions[worker]
        for prefix in self._prefixes_by_worker.pop(worker, ()):
            self._remove_holder(worker, prefix)

    def discard(self, worker: str, prefix_hashes: list[int]) -> None:
        held = self._prefixes_by_worker.get(worker, OrderedDict())
        for prefix in held.keys() & prefix_hashes:
            del held[prefix]
            self._remove_holder(worker, prefix)

    def cached_tokens(self, worker: str, prefix_hashes: list[int]) -> int:
        return BLOCK_TOKENS * _matching_blocks(prefix_hashes, self._prefixes_by_worker.get(worker, ()))

    def most_cached_tokens(self, prefix_hashes: list[int]) -> int:
        """On any one worker."""
        return BLOCK_TOKENS * _matching_blocks(prefix_hashes, self._workers_by_prefix)

    def best_holders(self, prefix_hashes: list[int]) -> list[str]:
        """A few of the workers that have the most of this prompt, the newest first."""
        blocks = _matching_blocks(prefix_hashes, self._workers_by_prefix)
        if not blocks:
            return []
        holders = self._workers_by_prefix[prefix_hashes[blocks - 1]]
        return list(islice(reversed(holders), _MAX_BEST_HOLDERS))

    def _remove_holder(self, worker: str, prefix: int) -> None:
        holders = self._workers_by_prefix.pop(prefix)
        if len(holders) > 1:
            self._workers_by_prefix[prefix] = tuple(each for each in holders if each != worker)


def _matching_blocks(prefix_hashes: list[int], known: Container[int]) -> int:
    """A binary search is enough: where a prefix is known, so are all shorter ones."""
    if not prefix_hashes or prefix_hashes[0] not in known:
        return 0
    if prefix_hashes[-1] in known:
        return len(prefix_hashes)
    return bisect_left(prefix_hashes, True, key=lambda prefix: prefix not in known)
