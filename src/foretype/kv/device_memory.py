"""A KV pool in a torch tensor: on a GPU, or on the CPU, where the same code runs without streams."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from foretype.kv.memory import BlockMemory, HostMemory

CopyRows = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # source, its rows, target, its rows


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


class DeviceMemory(BlockMemory):
    def __init__(self, blocks: int, block_bytes: int, device: torch.device) -> None:
        super().__init__(blocks, block_bytes)
        self.device = str(device)
        self.tensor = torch.empty(blocks + 1, block_bytes, dtype=torch.uint8, device=device)
        self.copy_rows: CopyRows | None = None  # a kernel that copies scattered blocks in one launch
        self._last_copy: Any = None  # an event

    def copy(self, source: int, target: int) -> None:
        self.tensor[target].copy_(self.tensor[source])
        if self.tensor.is_cuda:
            self._last_copy = torch.cuda.current_stream(self.tensor.device).record_event()

    def copy_from(self, pool: Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
        with self.transferring():
            if self.copy_rows and pool.device == self.tensor.device and targets:
                rows = upload([sources, targets], torch.int64, pool.device)
                self.copy_rows(pool, rows[0], self.tensor, rows[1])
            else:
                for source, target in zip(sources, targets, strict=True):
                    self.tensor[target].copy_(pool[source], non_blocking=True)

    def read(self, block: int) -> memoryview:
        with self.transferring():
            return memoryview(self.tensor[block].cpu().numpy())

    @contextmanager
    def writing(self, block: int) -> Iterator[memoryview]:
        staged = torch.empty(self.block_bytes, dtype=torch.uint8, pin_memory=self.tensor.is_cuda)
        yield memoryview(staged.numpy())
        with self.transferring():
            self.tensor[block].copy_(staged, non_blocking=True)

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """Runs on a side stream, beside the step, and has finished when the block ends without an error."""
        if not self.tensor.is_cuda:
            yield
            return
        stream = torch.cuda.Stream(self.tensor.device)
        if self._last_copy:
            stream.wait_event(self._last_copy)  # it may still be reading a block that has since become a target
        with torch.cuda.device(self.tensor.device), torch.cuda.stream(stream):
            yield
        stream.record_event().synchronize()

    @cached_property
    def ipc_handle(self) -> tuple[Any, ...]:
        """What `UntypedStorage._new_shared_cuda` takes after the device. The pool is exported once, for all peers."""
        return tuple(self.tensor.untyped_storage()._share_cuda_()[1:])
