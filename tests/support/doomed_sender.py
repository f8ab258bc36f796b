"""A sender that is killed in mid-transfer. Usage: doomed_sender.py TRANSPORT DEVICE FOLDER. Prints its address."""

import os
import signal
import sys
import threading
from pathlib import Path

import msgspec

from foretype.handoff.config import HandoffConfig
from foretype.handoff.sender import Sender
from foretype.handoff.transports import TRANSPORTS
from foretype.kv.memory import HostMemory

BLOCK_BYTES = 300_000


def make_memory(device, blocks=8):
    if device == "host":
        return HostMemory(blocks, BLOCK_BYTES, True)
    import torch

    from foretype.kv.device_memory import DeviceMemory

    memory = DeviceMemory(blocks, BLOCK_BYTES, torch.device(device))
    with memory.transferring():
        memory.tensor.zero_()
    return memory


if __name__ == "__main__":
    transport, device, folder = sys.argv[1:]
    kind = TRANSPORTS[transport].load()
    send = kind.send

    def die_half_way(self, blocks):
        if len(blocks) < 3:
            return send(self, blocks)
        send(self, blocks[:1] if transport == "tcp" else [])
        os.kill(os.getpid(), signal.SIGKILL)

    kind.send = die_half_way
    memory = make_memory(device)
    with memory.writing(4) as block:
        block[:] = b"\7" * BLOCK_BYTES
    sender = Sender(
        HandoffConfig(b"secret", "layout", memory, [transport]), "127.0.0.1", 0, Path(folder), lambda _: None
    )
    sender.offer([4], "safe"), sender.offer([1, 2, 3], "fatal")
    print(msgspec.json.encode(sender.address).decode(), flush=True)
    threading.Event().wait()
