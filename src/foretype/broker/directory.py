"""Which gateway last served an editor, looked up by the fingerprints of its window.

It is a table of fixed size, so it needs no cleaning and holds nothing of the text. Where two editors share a slot, the
worst that follows is a question to a gateway that knows nothing.
"""

import asyncio
from collections import Counter
from typing import Any

from foretype.broker import keys
from foretype.broker.connection import in_time
from foretype.broker.link import Link

SLOTS = 1 << 18
_IDLE_S = 3600
_REPEAT_MS = 250
_MAX_CONNECTIONS = 16  # so that a burst cannot use up the connection pool, which heartbeats need too


class EditorDirectory:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def look_up(self, fingerprints: list[bytes], window_digest: bytes) -> tuple[list[str], bool]:
        """The gateways, the likeliest first; and whether another has just been sent the same window."""
        reads: Any = self._link.client.pipeline(transaction=False)
        reads.hmget(keys.EDITORS, list(map(_slot, fingerprints)))
        reads.set(keys.window(window_digest), self._link.id, nx=True, get=True, px=_REPEAT_MS)
        async with in_time(), self._connections:
            holders, first_taker = await reads.execute()
        likeliest = Counter(filter(None, holders)).most_common()
        is_elsewhere = first_taker is not None and first_taker != self._link.id.encode()
        return [gateway.decode(errors="replace") for gateway, _ in likeliest], is_elsewhere

    def claim(self, fingerprints: list[bytes]) -> None:
        slots_and_values: list[int | str] = []
        for fingerprint in fingerprints:
            slots_and_values += (_slot(fingerprint), self._link.id)
        self._link.execute(("HSET", keys.EDITORS, *slots_and_values))
        self._link.execute(("EXPIRE", keys.EDITORS, _IDLE_S))


def _slot(fingerprint: bytes) -> int:
    return int.from_bytes(fingerprint) % SLOTS
