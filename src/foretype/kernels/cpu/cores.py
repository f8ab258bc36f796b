"""The board on which a host's workers say how urgently they need its cores. Kernels read it between operations."""

import fcntl
import mmap
import os
import time
import zlib
from pathlib import Path

import numpy as np

from foretype.startup.resources import allowed_cores, cpu_quota

SLOTS = 32
SLOT_BYTES = 64
_CLAIM, _RENEWED_NS, _PROMPTS, _PROMPT_US = range(4)  # a slot's words; the claim is 0 when idle
LATEST_MODEL = 32  # the byte at which kernels note which of the worker's models took the last step
DECODE_BIT = 1
_STALE_NS = 2_000_000_000


class CoreBoard:
    """Without a folder to meet in, or with every slot taken, a worker gets a board of its own."""

    def __init__(self, folder: Path | None = None, decodes: bool = False) -> None:
        self._role = DECODE_BIT if decodes else 0
        joined = self._join(folder) if folder else None
        self.is_shared = joined is not None
        self._buffer, self.slot = joined or (mmap.mmap(-1, SLOTS * SLOT_BYTES), 0)
        self.slots = np.frombuffer(self._buffer, np.int64).reshape(SLOTS, -1)
        self._words = memoryview(self._buffer).cast("q")  # between two steps, quicker to read than an array
        self.rest()

    def claim(self, urgency: int, prompts: int = 0, seconds_each: float = 0) -> None:
        """Workers with a higher urgency (from 1) take the cores; equals split them.

        A prefill worker also says how many prompts are lined up for it.
        """
        claim = 2 * urgency + self._role  # at equal urgency, decoding comes first
        self.slots[self.slot, :4] = claim, time.monotonic_ns(), prompts, int(seconds_each * 1e6)

    def rest(self) -> None:
        self.slots[self.slot, _CLAIM] = 0

    def longest_line(self, urgency: int) -> tuple[int, float]:
        """The longest line of prompts, at least this urgent, at a busy worker; and the seconds that each takes."""
        words = self._words
        busy = [at for at in range(0, len(words), SLOT_BYTES // 8) if words[at + _CLAIM] >= 2 * urgency]
        prompts, microseconds = max(((words[at + _PROMPTS], words[at + _PROMPT_US]) for at in busy), default=(0, 0))
        return prompts, microseconds / 1e6

    def renew(self) -> None:
        """Keeps this worker's claim, and clears those of workers that died or froze while busy."""
        now = time.monotonic_ns()
        self.slots[self.slot, _RENEWED_NS] = now
        is_stale = (self.slots[:, _CLAIM] != 0) & (now - self.slots[:, _RENEWED_NS] > _STALE_NS)
        self.slots[is_stale, _CLAIM] = 0

    @staticmethod
    def _join(folder: Path) -> tuple[mmap.mmap, int] | None:
        # Workers that are pinned to other cores, or that have a CPU quota of their own, are no rivals: if this one
        # stood back, they could not use its share. The descriptor stays open: its lock is the hold on the slot.
        name = f"cores-{zlib.crc32(str((allowed_cores(), cpu_quota())).encode()):08x}"
        descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(descriptor, SLOTS * SLOT_BYTES)
        buffer = mmap.mmap(descriptor, SLOTS * SLOT_BYTES)
        for slot in range(SLOTS):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
            except OSError:
                continue
            return buffer, slot
        return None
