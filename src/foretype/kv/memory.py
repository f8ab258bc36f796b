"""The bytes behind a KV pool."""

import ctypes
import mmap
import os
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import groupby
from typing import Protocol

from foretype.kv import blocks_for

_MFD_CLOEXEC = 1
_READY_TOKENS, _MOST_READY_BYTES = 1024, 128 << 20

Copies = Sequence[tuple[int, int]]  # source and target


class HostTier(Protocol):
    """Host memory for the blocks that a pool evicts. Its block numbers follow the pool's."""

    def copy_blocks(self, copies: Copies) -> None:
        """Within the pool, or between it and the tier. The result is that of making them one by one."""


class BlockMemory(ABC):
    """Equal blocks. One more than the pool uses is kept for trying transports out."""

    device: str
    """The name of a torch device, or "host" for mapped memory."""
    is_on_slice = False
    """Of a MIG card, where neither CUDA IPC nor NCCL reaches another worker."""
    host_tier: HostTier | None = None

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.blocks, self.block_bytes = blocks, block_bytes
        self.spare, self.spare_lock = blocks, threading.Lock()

    @property
    def ready_blocks(self) -> int:
        """So many keep their memory even in an idle worker, so that a burst does not begin by waiting for pages."""
        return min(blocks_for(_READY_TOKENS), _MOST_READY_BYTES // self.block_bytes)

    def copy_blocks(self, copies: Copies) -> None:
        """In order. On a GPU they are only queued: after the steps so far, and before the next."""
        if self.host_tier:
            self.host_tier.copy_blocks(copies)
        else:
            for source, target in copies:
                self.copy(source, target)

    def give_back(self, blocks: Sequence[int]) -> None:  # noqa: B027
        """These are in order, and what they hold is no longer needed. A GPU's pool keeps its memory."""

    @abstractmethod
    def copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read(self, block: int) -> memoryview: ...

    @abstractmethod
    def writing(self, block: int) -> AbstractContextManager[memoryview]:
        """Bytes to fill, which the block holds afterwards."""


class HostMemory(BlockMemory):
    """A file with no name: a peer can map it if given the descriptor, and it dies with its users.

    Pages are only committed when first written, and none counts against /dev/shm.
    """

    device = "host"

    def __init__(self, blocks: int, block_bytes: int, shareable: bool) -> None:
        super().__init__(blocks, block_bytes)
        size = (blocks + 1) * block_bytes
        self.descriptor = _nameless_file(size) if shareable else -1
        self.buffer = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED if shareable else mmap.MAP_PRIVATE)
        prefer_huge_pages(self.buffer)

    def touch(self) -> None:
        """Commits the pages of the ready blocks."""
        pages = memoryview(self.buffer)[: self.ready_blocks * self.block_bytes : mmap.PAGESIZE]
        pages[:] = bytes(len(pages))

    def give_back(self, blocks: Sequence[int]) -> None:
        """Neighbours go together, so that the pages that they share go too."""
        advice = mmap.MADV_REMOVE if self.descriptor >= 0 else mmap.MADV_DONTNEED
        for _, pairs in groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
            run = [block for _, block in pairs]
            start = -(-run[0] * self.block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            end = (run[-1] + 1) * self.block_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if start < end:
                self.buffer.madvise(advice, start, end - start)

    def copy(self, source: int, target: int) -> None:
        self.read(target)[:] = self.read(source)

    def read(self, block: int) -> memoryview:
        return memoryview(self.buffer)[block * self.block_bytes : (block + 1) * self.block_bytes]

    @contextmanager
    def writing(self, block: int) -> Iterator[memoryview]:
        yield self.read(block)


def prefer_huge_pages(buffer: mmap.mmap) -> None:
    try:
        buffer.madvise(mmap.MADV_HUGEPAGE)
    except (AttributeError, OSError):
        return  # only a hint, which some systems lack


def _nameless_file(size: int) -> int:
    libc = ctypes.CDLL(None, use_errno=True)  # some builds of Python, such as conda-forge's, lack os.memfd_create
    if hasattr(libc, "memfd_create"):
        descriptor: int = libc.memfd_create(b"foretype-kv", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor
