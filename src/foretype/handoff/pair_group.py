"""Blocks over a torch.distributed group of two: NCCL between GPUs, gloo between CPUs.

NCCL has no tags, so both ends must post the same transfers in the same order. The protocol sees to that: a connection
carries one transfer at a time, and one that was granted always runs to its end, cancelled or not. After any failure
the group is aborted with its connection, and the next transfer makes a new one.
"""

import socket
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from foretype.handoff import wire
from foretype.handoff.transports import Transport
from foretype.kv.device_memory import DeviceMemory, as_tensor, staged_batches
from foretype.kv.process_group import SET_UP_S, open_group

_SENDER, _RECEIVER = 0, 1  # their ranks
_TAG = 0
_POLL_S = 0.0001
_MOST_KEYS = 64


class PairGroup(Transport):
    _group: Any = None

    def open(self, sending: bool) -> None:
        self._pool = as_tensor(self._memory).view(torch.int32)
        self._sending = sending
        self._store = _ConnectionStore(self._connection)
        self._connection.settimeout(SET_UP_S)
        with self._beside_the_step():
            host = self._connection.getsockname()[0]
            rank = _SENDER if sending else _RECEIVER
            self._group = open_group(self._store, rank, 2, self._pool.device, host, SET_UP_S)
            self._move(self._pool.new_zeros(1), SET_UP_S)  # NCCL only connects at the first transfer
        self._store.finish()
        self._connection.settimeout(wire.TIMEOUT_S)

    def send(self, blocks: list[int]) -> None:
        with self._beside_the_step():
            for batch in staged_batches(blocks, self._pool):
                self._move(self._pool.index_select(0, batch), wire.TIMEOUT_S)

    def receive(self, sources: list[int], targets: list[int]) -> None:
        with self._beside_the_step():
            for batch in staged_batches(targets, self._pool):
                # Staged, so that a transfer which outlives its time-out cannot write into the pool.
                staged = self._pool.new_empty(len(batch), self._pool.shape[1])
                self._move(staged, wire.TIMEOUT_S)
                self._pool.index_copy_(0, batch, staged)

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            with suppress(RuntimeError):
                group.abort()
        super().close()

    def _move(self, tensor: Tensor, timeout_s: float) -> None:
        work = (
            self._group.send([tensor], _RECEIVER, _TAG) if self._sending else self._group.recv([tensor], _SENDER, _TAG)
        )
        deadline = time.monotonic() + timeout_s
        while tensor.is_cuda and not work.is_completed():  # NCCL would wait for a dead peer for ever
            if time.monotonic() > deadline:
                raise wire.HandoffError(f"the peer was silent for {timeout_s:g} s")
            time.sleep(_POLL_S)
        # Only now, as it makes the transfer stream wait too, which other peers' transfers share.
        work.wait(timedelta(seconds=timeout_s))

    def _beside_the_step(self) -> AbstractContextManager[None]:
        return self._memory.transferring() if isinstance(self._memory, DeviceMemory) else nullcontext()


class _ConnectionStore(torch.distributed.Store):  # type: ignore[misc]
    """The pair's rendezvous, over its authenticated connection. torch's TCPStore would answer anybody."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection = connection
        self._values: dict[str, bytes] = {}
        self._said_all = False
        self._heard_all = False

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = bytes(value)
        if not self._said_all:
            wire.send_frame(self._connection, wire.Rendezvous(key, self._values[key]))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        while not self.check(keys):
            self._hear()

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def clone(self) -> "_ConnectionStore":
        return self

    def finish(self) -> None:
        """Gives the connection back to the hand-off protocol."""
        self._said_all = True
        wire.send_frame(self._connection, wire.Rendezvous(None, b""))
        while not self._heard_all:
            self._hear()

    def _hear(self) -> None:
        if self._heard_all or len(self._values) > _MOST_KEYS:
            raise wire.HandoffError("the rendezvous broke down")
        frame = wire.receive_frame(self._connection, wire.Rendezvous)
        if frame.key is None:
            self._heard_all = True
        else:
            self._values[frame.key] = frame.value
