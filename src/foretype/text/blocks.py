"""Bytes that are edited in place, at a cost that follows the edit and not their whole length."""

import math
from bisect import bisect_right
from itertools import accumulate


class Blocks:
    """Every block but the last is at least half full, so there are few of them."""

    def __init__(self, data: bytes, block_bytes: int = 1 << 16) -> None:
        self._block_bytes = block_bytes
        self._blocks = [b""]
        self._starts = [0, 0]  # of each block, and then the end
        self.replace(0, 0, data)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, end: int) -> bytes:
        first, last = self._block_at(start), self._block_at(end)
        head = self._blocks[first][start - self._starts[first] : end - self._starts[first]]
        if first == last:
            return head
        return b"".join([head, *self._blocks[first + 1 : last], self._blocks[last][: end - self._starts[last]]])

    def replace(self, start: int, end: int, data: bytes) -> None:
        first, last = self._block_at(start), self._block_at(end)
        before = memoryview(self._blocks[first])[: start - self._starts[first]]
        after = memoryview(self._blocks[last])[end - self._starts[last] :]
        edited = b"".join([before, data, after])
        if len(edited) < self._block_bytes // 2 and last + 1 < len(self._blocks):
            last += 1
            edited += self._blocks[last]
        count = max(math.ceil(len(edited) / self._block_bytes), 1)
        self._blocks[first : last + 1] = [
            edited[len(edited) * part // count : len(edited) * (part + 1) // count] for part in range(count)
        ]
        self._starts = [0, *accumulate(map(len, self._blocks))]

    def _block_at(self, offset: int) -> int:
        return bisect_right(self._starts, offset, hi=len(self._blocks)) - 1
