"""The receiver maps the sender's pool, once, and copies out of it from device to device.

No event crosses the processes: a block is only offered after the sender has waited for the step that wrote it.
"""

import torch

from foretype.handoff import wire
from foretype.handoff.transports import Transport, check_sources
from foretype.kv.device_memory import DeviceMemory


class CudaIpc(Transport):
    _memory: DeviceMemory

    def open(self, sending: bool) -> None:
        if sending:
            wire.send_frame(self._connection, wire.Export(_uuid(self._memory.tensor.device), self._memory.ipc_handle))
            return
        export = wire.receive_frame(self._connection, wire.Export)
        # The same card may have another index here.
        devices = [index for index in range(torch.cuda.device_count()) if _uuid(index) == export.gpu]
        if not devices:
            raise wire.HandoffError("the sender's GPU is not visible to this worker")
        storage = torch.UntypedStorage._new_shared_cuda(devices[0], *export.handle)
        pool = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._pool = pool.view(-1, self._memory.block_bytes)

    def send(self, blocks: list[int]) -> None:
        """The receiver does the work."""

    def receive(self, sources: list[int], targets: list[int]) -> None:
        check_sources(sources, len(self._pool))
        self._memory.copy_from(self._pool, sources, targets)

    def close(self) -> None:
        self._pool = None  # a mapping would keep a dead sender's memory allocated
        super().close()


def _uuid(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)
