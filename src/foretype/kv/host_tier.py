"""The bytes of the host tier, for a pool that is itself in host memory."""

import mmap

from foretype.kv.memory import BlockMemory, Copies, prefer_huge_pages


def committed_memory(size: int) -> mmap.mmap:
    """Backed by no file. All its pages are taken now, so that a lack of memory shows at the start."""
    buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    prefer_huge_pages(buffer)
    pages = memoryview(buffer)[:: mmap.PAGESIZE]
    pages[:] = bytes(len(pages))
    return buffer


class PlainTier:
    def __init__(self, pool: BlockMemory, blocks: int) -> None:
        self._pool = pool
        self._buffer = memoryview(committed_memory(blocks * pool.block_bytes))

    def copy_blocks(self, copies: Copies) -> None:
        for source, target in copies:
            self._bytes_of(target)[:] = self._bytes_of(source)

    def _bytes_of(self, block: int) -> memoryview:
        pool = self._pool
        if block < pool.blocks:
            return pool.read(block)
        start = (block - pool.blocks) * pool.block_bytes
        return self._buffer[start : start + pool.block_bytes]
