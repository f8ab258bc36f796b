"""Naming GPUs by UUID, and MIG slices, which CUDA does not number.

A process sees only the first slice that is visible to it. So where there are slices, they are numbered here, each in
its card's place, and a process is shown its own through CUDA_VISIBLE_DEVICES before CUDA starts.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from foretype.protocol.errors import StartupError

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_VISIBLE_AT_START = "FORETYPE_GPUS_AT_START"  # for this process and its children, once `show` has narrowed the other


class Gpu(NamedTuple):
    """A whole card, or a slice of one."""

    uuid: str

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


def visible_gpus() -> list[Gpu]:
    """In the order of nvidia-smi -L, or of CUDA_VISIBLE_DEVICES. Empty without NVML. It does not start CUDA."""
    cards = _cards()
    everything = [gpu for _, parts in cards for gpu in parts]
    names = os.environ.get(_VISIBLE_AT_START, os.environ.get(_VISIBLE))
    if names is None:
        return everything
    visible: list[Gpu] = []
    for name in map(str.strip, names.split(",")):
        found = [parts for index, (uuid, parts) in enumerate(cards) if name == str(index) or _is_named(uuid, name)]
        found = found or [[gpu] for gpu in everything if _is_named(gpu.uuid, name)]
        if len(found) != 1:
            break  # as CUDA does
        visible += found[0]
    return visible


def number_of(device: int | str) -> int:
    """Of a --device, among the visible GPUs. The start of a UUID will do."""
    if isinstance(device, int):
        return device
    gpus = visible_gpus()
    found = [number for number, gpu in enumerate(gpus) if _is_named(gpu.uuid, device)]
    if len(found) != 1:
        known = ", ".join(gpu.uuid for gpu in gpus) or "NVML lists none"
        raise StartupError(f"--device {device} does not name exactly one of the visible GPUs and MIG slices ({known})")
    return found[0]


def named_gpus(device: int | str, count: int) -> list[Gpu]:
    """This many from --device on. Empty where CUDA's own numbers serve: for a number, on a host without slices."""
    gpus, first = visible_gpus(), number_of(device)
    return gpus[first : first + count] if isinstance(device, str) or any(gpu.is_slice for gpu in gpus) else []


def has_nvmls_order(device: int | str) -> bool:
    """Whether workers number the GPUs as `visible_gpus` does. Left to itself, CUDA puts the fastest kind first."""
    if named_gpus(device, 1) or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return True
    if os.environ.get(_VISIBLE, "").startswith("GPU-"):
        return True
    with using_nvml() as nvml:
        return len({nvml.nvmlDeviceGetName(nvml.nvmlDeviceGetHandleByUUID(uuid)) for uuid, _ in _cards()}) == 1


def show(gpu: Gpu) -> int:
    """Call it before CUDA starts. It gives CUDA's number for the GPU. Whole cards stay visible to each other."""
    gpus = visible_gpus()
    shown = [gpu] if gpu.is_slice else [each for each in gpus if not each.is_slice]
    os.environ[_VISIBLE_AT_START] = ",".join(each.uuid for each in gpus)
    os.environ[_VISIBLE] = ",".join(each.uuid for each in shown)
    return shown.index(gpu)


def _is_named(uuid: str, name: str) -> bool:
    return name.startswith(("GPU-", "MIG-")) and uuid.startswith(name)


@contextmanager
def using_nvml() -> Iterator[Any]:
    """The module, or None if it is not usable. It leaves nothing on a card."""
    try:
        import pynvml as nvml
    except ImportError:
        yield None
        return
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        yield None
        return
    try:
        yield nvml
    finally:
        nvml.nvmlShutdown()


def _cards() -> list[tuple[str, list[Gpu]]]:
    """Each card's UUID, with its slices if it is in MIG mode, and otherwise itself."""
    cards = []
    with using_nvml() as nvml:
        for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
            with suppress(nvml.NVMLError):  # a card that this process may not use
                card = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid = nvml.nvmlDeviceGetUUID(card)
                cards.append((uuid, _slices_of(nvml, card) if _is_split(nvml, card) else [Gpu(uuid)]))
    return cards


def _is_split(nvml: Any, card: Any) -> bool:
    try:
        current, _pending = nvml.nvmlDeviceGetMigMode(card)
    except nvml.NVMLError:  # most cards have no such mode
        return False
    return bool(current == nvml.NVML_DEVICE_MIG_ENABLE)


def _slices_of(nvml: Any, card: Any) -> list[Gpu]:
    slices = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(nvml.NVMLError):  # an empty place, or another container's slice
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
            slices.append(Gpu(nvml.nvmlDeviceGetUUID(handle)))
    return slices
