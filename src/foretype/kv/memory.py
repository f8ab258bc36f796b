"""The bytes behind a KV pool in host memory."""

import mmap
import os
import tempfile


class BlockMemory:
    """Equal blocks in a file with no name: a peer can map it if given the descriptor, and it dies with its users.

    Pages are only committed when first written, and none counts against /dev/shm.
    """

    def __init__(self, blocks: int, block_bytes: int, shareable: bool) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes
        self.descriptor = _nameless_file(blocks * block_bytes) if shareable else -1
        flags = mmap.MAP_SHARED if shareable else mmap.MAP_PRIVATE
        self.buffer = mmap.mmap(self.descriptor, blocks * block_bytes, flags)
        prefer_huge_pages(self.buffer)

    def block(self, block_id: int) -> memoryview:
        return memoryview(self.buffer)[block_id * self.block_bytes : (block_id + 1) * self.block_bytes]

    def copy(self, source: int, target: int) -> None:
        self.block(target)[:] = self.block(source)


def prefer_huge_pages(buffer: mmap.mmap) -> None:
    try:
        buffer.madvise(mmap.MADV_HUGEPAGE)
    except (AttributeError, OSError):
        return  # only a hint, which some systems lack


def _nameless_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("foretype-kv")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor
