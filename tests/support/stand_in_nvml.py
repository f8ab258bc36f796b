"""NVML and the driver, for a host whose cards are not there."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from foretype.startup import gpus

GIB = 1 << 30


class Nvml:
    """A handle is a UUID. As in a container, a card in MIG mode does not tell its memory."""

    NVML_DEVICE_MIG_ENABLE = 1
    nvmlMemory_v2 = 0x02000028

    class NVMLError(Exception):
        pass

    def __init__(self, cards, card_bytes=80 * GIB, used=GIB, reserved=0):
        """For each card, None, or its slices by their places, with their GiB."""
        self.cards, self.card_bytes, self.used, self.reserved = cards, card_bytes, used, reserved
        self.names = {}
        self.nvmlInit = self.nvmlShutdown = lambda: None
        self.nvmlDeviceGetUUID = self.nvmlDeviceGetHandleByUUID = lambda handle: handle
        self.nvmlDeviceGetName = lambda card: self.names.get(card, "NVIDIA")
        self.nvmlDeviceGetCount = lambda: len(self.cards)
        self.nvmlDeviceGetHandleByIndex = lambda index: list(self.cards)[index]
        self.nvmlDeviceGetMaxMigDeviceCount = lambda card: 7

    def install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "pynvml", self)
        monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "CUDA" not in name})
        monkeypatch.setattr(gpus, "_DRIVERS", [Path(__file__)])
        monkeypatch.setattr(gpus, "_driver_cuda_version", lambda: None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(self.cards))
        return self

    def nvmlDeviceGetMigMode(self, card):
        if self.cards[card] is None:
            raise self.NVMLError("not supported")
        return [1, 1]

    def nvmlDeviceGetMigDeviceHandleByIndex(self, card, index):
        if index not in self.cards[card]:
            raise self.NVMLError("not found")
        return self.cards[card][index][0]

    def nvmlDeviceGetMemoryInfo(self, handle, version=None):
        sizes = {uuid: gib * GIB for slices in self.cards.values() if slices for uuid, gib in slices.values()}
        sizes |= {card: self.card_bytes for card, slices in self.cards.items() if slices is None}
        if not sizes.get(handle):
            raise self.NVMLError("insufficient permissions")
        free = sizes[handle] - self.reserved - self.used
        if version == self.nvmlMemory_v2:
            return SimpleNamespace(total=sizes[handle], reserved=self.reserved, used=self.used, free=free)
        return SimpleNamespace(total=sizes[handle], used=self.reserved + self.used, free=free)

    def nvmlDeviceGetUtilizationRates(self, handle):
        raise self.NVMLError("not supported")
