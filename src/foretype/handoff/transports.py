"""The ways in which blocks can move. One object serves one end of one authenticated connection."""

import mmap
import os
import socket
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from foretype.handoff.wire import HandoffError, receive_into
from foretype.kv.memory import BlockMemory


class Transport(ABC):
    local: ClassVar[bool]
    """Whether it needs both workers on one host, and so runs over the sender's Unix socket."""

    def __init__(self, connection: socket.socket, memory: BlockMemory) -> None:
        self._connection, self._memory = connection, memory

    @abstractmethod
    def open(self, sending: bool) -> None:
        """Both ends call it after the handshake. If it fails, the receiver tries the next transport."""

    @abstractmethod
    def send(self, blocks: list[int]) -> None: ...

    @abstractmethod
    def receive(self, sources: list[int], targets: list[int]) -> None: ...

    def close(self) -> None:
        self._connection.close()


class SharedMemory(Transport):
    """The receiver is passed the descriptor of the sender's pool, maps it, and copies out of it."""

    local = True

    def open(self, sending: bool) -> None:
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
        for source, target in zip(sources, targets, strict=True):
            if not 0 <= source < len(self._blocks):
                raise HandoffError(f"block {source} is outside the sender's pool")
            np.frombuffer(self._memory.block(target), np.uint8)[:] = self._blocks[source]  # without the GIL


class Tcp(Transport):
    """The blocks follow the grant on the same connection, from pool to pool with no buffer between."""

    local = False

    def open(self, sending: bool) -> None:
        """The connection is all that it needs."""

    def send(self, blocks: list[int]) -> None:
        for block in blocks:
            self._connection.sendall(self._memory.block(block))

    def receive(self, sources: list[int], targets: list[int]) -> None:
        for target in targets:
            receive_into(self._connection, self._memory.block(target))


TRANSPORTS: dict[str, type[Transport]] = {"shm": SharedMemory, "tcp": Tcp}  # the best first
