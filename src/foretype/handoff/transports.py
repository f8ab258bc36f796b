"""The ways in which blocks can move. One object serves one end of one authenticated connection."""

import mmap
import os
import pkgutil
import socket
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from foretype.handoff.wire import HandoffError, receive_into
from foretype.kv.memory import BlockMemory, HostMemory


class Transport(ABC):
    def __init__(self, connection: socket.socket, memory: BlockMemory) -> None:
        self._connection = connection
        self._memory = memory

    @abstractmethod
    def open(self, sending: bool) -> None:
        """Both ends call it after the handshake. If it fails, the receiver tries the next transport."""

    @abstractmethod
    def send(self, blocks: list[int]) -> None: ...

    @abstractmethod
    def receive(self, sources: list[int], targets: list[int]) -> None: ...

    def close(self) -> None:
        self._connection.close()


class Kind(NamedTuple):
    class_path: str  # imported on first use, as some need torch
    local: bool  # needs both workers on one host, and so runs over the sender's Unix socket
    devices: tuple[str, ...]  # of the memory that it can move

    def load(self) -> type[Transport]:
        return pkgutil.resolve_name(f"foretype.handoff.{self.class_path}")  # type: ignore[no-any-return]


TRANSPORTS = {  # the best first
    "cuda-ipc": Kind("cuda_ipc:CudaIpc", True, ("cuda",)),
    "nccl": Kind("pair_group:PairGroup", False, ("cuda",)),
    "shm": Kind("transports:SharedMemory", True, ("host",)),
    "tcp": Kind("transports:Tcp", False, ("cuda", "host", "cpu")),
    "gloo": Kind("pair_group:PairGroup", False, ("host", "cpu")),
}


def check_sources(sources: list[int], pool_blocks: int) -> None:
    if not all(0 <= source < pool_blocks for source in sources):
        raise HandoffError("a block is outside the sender's pool")


class SharedMemory(Transport):
    """The receiver is passed the descriptor of the sender's pool, maps it, and copies out of it."""

    def open(self, sending: bool) -> None:
        assert isinstance(self._memory, HostMemory)
        if sending:
            socket.send_fds(self._connection, [b"."], [self._memory.descriptor])
            return
        _, descriptors, _, _ = socket.recv_fds(self._connection, 1, 1)
        if not descriptors:
            raise HandoffError("the sender did not share its memory")
        try:
            pool = mmap.mmap(descriptors[0], 0, access=mmap.ACCESS_READ)
        finally:
            os.close(descriptors[0])
        self._blocks = np.frombuffer(pool, np.uint8).reshape(-1, self._memory.block_bytes)

    def send(self, blocks: list[int]) -> None:
        """The receiver does the work."""

    def receive(self, sources: list[int], targets: list[int]) -> None:
        check_sources(sources, len(self._blocks))
        for source, target in zip(sources, targets, strict=True):
            with self._memory.writing(target) as block:
                np.frombuffer(block, np.uint8)[:] = self._blocks[source]  # without the GIL


class Tcp(Transport):
    """The blocks follow the grant on the same connection. Host memory needs no buffer in between."""

    def open(self, sending: bool) -> None:
        """The connection is all that it needs."""

    def send(self, blocks: list[int]) -> None:
        for block in blocks:
            self._connection.sendall(self._memory.read(block))

    def receive(self, sources: list[int], targets: list[int]) -> None:
        for target in targets:
            with self._memory.writing(target) as block:
                receive_into(self._connection, block)
