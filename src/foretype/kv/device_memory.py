"""A KV pool in a torch tensor: on a GPU, or on the CPU, where the same code runs without streams."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from foretype.kv.memory import BlockMemory, HostMemory

CopyRows = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # source, its rows, target, its rows

STAGING_BYTES = 64 << 20  # the most that a transfer holds outside the pools at a time, on each card

# torch deals streams out round robin, from a pool of 32 for each priority, so two uses of one priority can end up on
# one stream. Steps and graph capture have priority 0, transfers this one, and hand-offs' NCCL streams the highest.
_TRANSFER_PRIORITY = -1


def upload(values: Any, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Through pinned memory, as a plain copy would wait for everything that the device has queued."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if torch.device(device).type == "cuda" else tensor


def as_tensor(memory: BlockMemory) -> Tensor:
    """[blocks and the spare, bytes]"""
    if isinstance(memory, DeviceMemory):
        return memory.tensor
    assert isinstance(memory, HostMemory)
    return torch.frombuffer(memory.buffer, dtype=torch.uint8).view(-1, memory.block_bytes)


def staged_batches(blocks: Sequence[int], pool: Tensor) -> Sequence[Tensor]:
    """The blocks' numbers on the pool's device, in batches that are small enough to stage."""
    if not blocks:
        return ()
    batch_blocks = max(STAGING_BYTES // int(pool[0].nbytes), 1)
    return tuple(upload(blocks, torch.int64, pool.device).split(batch_blocks))


class DeviceMemory(BlockMemory):
    """Transfers do not wait for steps. No step or block copy that is still queued may touch a transfer's targets."""

    def __init__(self, blocks: int, block_bytes: int, device: torch.device) -> None:
        super().__init__(blocks, block_bytes)
        self.device = str(device)
        self.tensor = torch.empty(blocks + 1, block_bytes, dtype=torch.uint8, device=device)
        self.copy_rows: CopyRows | None = None  # a kernel that copies scattered blocks in one launch

    def copy(self, source: int, target: int) -> None:
        self.tensor[target].copy_(self.tensor[source])

    def copy_from(self, pool: Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
        """`pool` may be on another card."""
        if self.copy_rows and pool.device == self.tensor.device and targets:
            with self.transferring():
                rows = upload([sources, targets], torch.int64, pool.device)
                self.copy_rows(pool, rows[0], self.tensor, rows[1])
            return
        # A copy between cards runs on the source's current stream, and torch orders it with the target's.
        with _transferring(pool.device), self.transferring():
            batches = zip(staged_batches(sources, pool), staged_batches(targets, self.tensor), strict=True)
            for source_rows, target_rows in batches:
                gathered = pool.view(torch.int32).index_select(0, source_rows)
                arrived = gathered.to(self.tensor.device, non_blocking=True)
                self.tensor.view(torch.int32).index_copy_(0, target_rows, arrived)

    def read(self, block: int) -> memoryview:
        with self.transferring():
            return memoryview(self.tensor[block].cpu().numpy())

    @contextmanager
    def writing(self, block: int) -> Iterator[memoryview]:
        staged = torch.empty(self.block_bytes, dtype=torch.uint8, pin_memory=self.tensor.is_cuda)
        yield memoryview(staged.numpy())
        with self.transferring():
            self.tensor[block].copy_(staged, non_blocking=True)

    def transferring(self) -> AbstractContextManager[None]:
        """What is queued inside runs on the transfer stream, beside the step, and has finished afterwards."""
        return _transferring(self.tensor.device)

    @cached_property
    def ipc_handle(self) -> tuple[Any, ...]:
        """What `UntypedStorage._new_shared_cuda` takes after the device. The pool is exported once, for all peers."""
        return tuple(self.tensor.untyped_storage()._share_cuda_()[1:])


@cache
def _transfer_stream(device: torch.device) -> Any:
    """One for each card, as torch keeps freed memory apart for each stream, and staging would pile up on each."""
    return torch.cuda.Stream(device, priority=_TRANSFER_PRIORITY)


@contextmanager
def _transferring(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    stream = _transfer_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        try:
            yield
        finally:  # after a failure too, as the worker then computes into the same blocks
            stream.record_event().synchronize()
