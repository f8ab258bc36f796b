"""Cancellations that may have overtaken their requests."""

from collections import OrderedDict

LIFETIME_S = 120.0
LIMIT = 100_000


class Tombstones:
    """Forgetting one early costs wasted work at worst: the gateway ignores an attempt that it has cancelled."""

    def __init__(self) -> None:
        self._expiries: OrderedDict[str, float] = OrderedDict()

    def add(self, attempt: str, now: float) -> None:
        self._expiries.setdefault(attempt, now + LIFETIME_S)
        while len(self._expiries) > LIMIT or next(iter(self._expiries.values()), now) < now:
            self._expiries.popitem(last=False)

    def __contains__(self, attempt: str) -> bool:
        return attempt in self._expiries
