"""The bytes of the host tier, for a pool in a torch tensor. On the CPU the same code runs with nothing pinned."""

import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from foretype.kv.device_memory import STAGING_BYTES, DeviceMemory, upload
from foretype.kv.host_tier import committed_memory
from foretype.kv.memory import Copies

_HOST_REGISTER_PORTABLE = 1


class PinnedTier:
    """Copies are queued on the steps' own stream, which orders them with the steps. The host never waits for one.

    Only the device reads or writes the tier's memory. A step's other sequences wait for the copies too, and a hand-off
    that evicts blocks starts only after the step that saves them.
    """

    def __init__(self, pool: DeviceMemory, blocks: int, staging_bytes: int = STAGING_BYTES) -> None:
        self._pool = pool
        self._pool_rows = pool.tensor.view(torch.int32)
        buffer = committed_memory(blocks * pool.block_bytes)
        self._host_rows = torch.frombuffer(buffer, dtype=torch.int32).view(blocks, -1)
        batch_blocks = min(max(staging_bytes // 2 // pool.block_bytes, 1), pool.blocks)
        self._outgoing, self._incoming = self._pool_rows.new_empty(2, batch_blocks, self._pool_rows.shape[1])
        if pool.tensor.is_cuda:
            _pin(self._host_rows)
            weakref.finalize(self, _unpin, self._host_rows, pool.tensor.device).atexit = False

    def copy_blocks(self, copies: Copies) -> None:
        for batch in _independent_batches(copies, self._pool.blocks, len(self._outgoing)):
            self._copy_batch(batch)

    def _copy_batch(self, copies: Copies) -> None:
        """Blocks are read before any is overwritten, since a restored block and an evicted one often trade places."""
        first = self._pool.blocks
        saves = sorted((target - first, source) for source, target in copies if target >= first)
        restores = sorted((source - first, target) for source, target in copies if source >= first)
        if saves:
            torch.index_select(self._pool_rows, 0, self._pool_blocks(saves), out=self._outgoing[: len(saves)])
        for staged, host in _runs(restores):
            self._incoming[staged].copy_(self._host_rows[host], non_blocking=True)
        for source, target in copies:
            if source < first and target < first:
                self._pool.copy(source, target)
        if restores:
            self._pool_rows.index_copy_(0, self._pool_blocks(restores), self._incoming[: len(restores)])
        for staged, host in _runs(saves):
            self._host_rows[host].copy_(self._outgoing[staged], non_blocking=True)

    def _pool_blocks(self, moves: Sequence[tuple[int, int]]) -> Tensor:
        return upload([block for _, block in moves], torch.int64, self._pool_rows.device)


def _independent_batches(copies: Copies, pool_blocks: int, most: int) -> Iterator[Copies]:
    """In a batch, no copy touches what an earlier one writes, and neither saves nor restores exceed `most`."""
    batch: list[tuple[int, int]] = []
    written: set[int] = set()
    saves = restores = 0
    for source, target in copies:
        is_save, is_restore = target >= pool_blocks, source >= pool_blocks
        if source in written or target in written or max(saves + is_save, restores + is_restore) > most:
            yield batch
            batch, written, saves, restores = [], set(), 0, 0
        batch.append((source, target))
        written.add(target)
        saves += is_save
        restores += is_restore
    if batch:
        yield batch


def _runs(moves: Sequence[tuple[int, int]]) -> Iterator[tuple[slice, slice]]:
    """Moves are (tier row, pool block), sorted. Gives staged rows and tier rows, for each run of adjacent tier rows."""
    start = 0
    for end, (row, _) in enumerate(moves, start=1):
        if end == len(moves) or moves[end][0] != row + 1:
            yield slice(start, end), slice(moves[start][0], row + 1)
            start = end


def _pin(tensor: Tensor) -> None:
    """In place. torch's own pinned allocator would round the size up to a power of two, and so exceed the budget."""
    if status := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _HOST_REGISTER_PORTABLE)):
        raise MemoryError(f"the driver cannot pin it, with CUDA error {status}")


def _unpin(tensor: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())
