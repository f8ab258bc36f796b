"""Bounds the work that each key's editing streams cause, besides their suggestions, which count as requests.

A change cannot be refused without losing the document. So a key that is too quick has to wait, and gRPC's flow control
holds its client back meanwhile. Work is counted in bytes; the fixed costs below take about as long as so many bytes.
"""

import asyncio
import time
from typing import Any

from cachetools import LRUCache

BYTES_PER_S = 8 << 20
BURST_BYTES = 64 << 20  # so that a team that shares a key can open its documents again all at once
_MESSAGE_BYTES = 8 << 10  # for one that asks for no suggestion
ITEM_BYTES = 1 << 10  # an edit, a context file, a stop or a bias
ANTICIPATION_BYTES = 16 << 10  # preparing for a cursor that has arrived, which no limit on requests counts
_INDEXING_COST = 2  # for each byte of a workspace's file, beside the byte itself
_MOST_KEYS = 1 << 16


class Pacer:
    """A token bucket that may go into debt. Those who then have to wait go in turn."""

    def __init__(self, bytes_per_s: float = BYTES_PER_S, burst_bytes: float = BURST_BYTES) -> None:
        self._bytes_per_s = bytes_per_s
        self._burst_s = burst_bytes / bytes_per_s
        self._paid_off_at = 0.0
        self._turn = asyncio.Lock()
        self._waiters = 0

    async def spend(self, work_bytes: int) -> None:
        if self._waiters or self._paid_off_at - self._burst_s > time.monotonic():
            await self._wait_in_turn()
        self._paid_off_at = max(self._paid_off_at, time.monotonic()) + work_bytes / self._bytes_per_s

    async def _wait_in_turn(self) -> None:
        self._waiters += 1
        try:
            async with self._turn:
                await asyncio.sleep(max(self._paid_off_at - self._burst_s - time.monotonic(), 0))
        finally:
            self._waiters -= 1


class Pacers(LRUCache[bytes, Pacer]):
    """By the digest of a key."""

    def __init__(self) -> None:
        super().__init__(_MOST_KEYS)

    def __missing__(self, key: bytes) -> Pacer:
        pacer = self[key] = Pacer()
        return pacer


def work_beyond_bytes(message: Any) -> int:
    """Of an EditRequest."""
    options = message.open.options if message.HasField("open") else message.change.options
    items = len(message.change.edits) + len(options.context_files) + len(options.stop) + len(options.logit_bias)
    items += len(message.change.files) + len(message.change.removed_files)
    # More items than any message may have are refused at once, and must not hold their key up for minutes.
    work = min(items * ITEM_BYTES, BYTES_PER_S) + (0 if message.change.HasField("cursor") else _MESSAGE_BYTES)
    return work + (_INDEXING_COST * message.ByteSize() if message.change.files else 0)
