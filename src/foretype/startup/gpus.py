"""Finding GPUs, and sharing them and their memory out."""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from foretype.protocol.errors import StartupError
from foretype.startup.slices import has_nvmls_order, named_gpus, number_of, show, using_nvml, visible_gpus

_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))
_OLDEST_CAPABILITY = (8, 0)  # Ampere, the oldest that Triton supports
_CONTEXT_BYTES = 512 << 20  # allowed for what CUDA takes when a process first uses a card


class Placement(NamedTuple):
    device: int
    gpu_memory_fraction: float


class GpuMemory(NamedTuple):
    """In bytes, as a worker finds it once CUDA has started."""

    total: int
    free: int
    is_slice: bool = False

    @classmethod
    def before_start(cls, total: int, free: int, is_slice: bool) -> "GpuMemory":
        return cls(total, max(free - _CONTEXT_BYTES, 0), is_slice)


def gpu_memories(device: int | str) -> list[GpuMemory]:
    """Of the GPUs from --device on. Empty if NVML cannot tell. It does not start CUDA, which would take memory."""
    memories = []
    with using_nvml() as nvml:
        if not nvml:
            return []
        try:
            for gpu in visible_gpus()[number_of(device) :] if has_nvmls_order(device) else []:
                memory = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(gpu.uuid), nvml.nvmlMemory_v2)
                # CUDA's total leaves out what the driver reserves.
                memories.append(GpuMemory.before_start(memory.total - memory.reserved, memory.free, gpu.is_slice))
        except nvml.NVMLError:
            return []
    return memories


def count_gpus() -> int:
    """Cards and MIG slices. torch is imported only where there is a driver, so that CPU workers run without it."""
    if not any(path.exists() for path in _DRIVERS) or find_spec("torch") is None:
        return 0
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # the cards are hidden, so the driver does not matter
        return 0
    import torch

    # Under too old a driver, torch either counts cards that it then cannot use, or only warns and counts none.
    _require_driver_for(torch.version.cuda)
    gpus = visible_gpus()
    return len(gpus) if any(gpu.is_slice for gpu in gpus) else int(torch.cuda.device_count())


def take_gpu(device: int | str, offset: int) -> int:
    """CUDA's number for the GPU that is `offset` after --device. Call it before CUDA starts."""
    named = named_gpus(device, offset + 1)
    return show(named[offset]) if named else int(device) + offset


def require_usable_gpu(device: int) -> None:
    """Call it before anything else touches the card, as torch's own errors are tracebacks."""
    import torch

    _require_driver_for(torch.version.cuda)
    try:
        card = torch.cuda.get_device_properties(device)
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"CUDA cannot start on GPU {device}: {reason}") from None
    if (card.major, card.minor) < _OLDEST_CAPABILITY:
        raise StartupError(
            f"GPU {device} ({card.name}) has compute capability {card.major}.{card.minor}, and 8.0 (Ampere) or later "
            "is needed; choose another --device, or --backend cpu"
        )


def _require_driver_for(torch_cuda: str | None) -> None:
    """A driver runs every release of CUDA up to its own major version."""
    driver = _driver_cuda_version()
    if torch_cuda is None or driver is None:
        return
    major, minor = driver
    if major < int(torch_cuda.partition(".")[0]):
        raise StartupError(
            f"the NVIDIA driver supports only CUDA {major}.{minor}, and torch was built for {torch_cuda}; "
            f"update the driver, install a torch built for CUDA {major}, or give --backend cpu"
        )


def _driver_cuda_version() -> tuple[int, int] | None:
    """None if there is no driver library. Asking does not initialize CUDA."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()  # 1000 * major + 10 * minor
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def spread(workers: int, gpus: range, ranks: int, fraction: float) -> list[Placement]:
    """Round robin over groups of `ranks` cards or slices. Workers that meet on a group split `fraction` of it."""
    groups = len(gpus) // ranks
    if not groups:
        raise StartupError(f"a worker needs {ranks} GPUs from --device {gpus.start} on, and there are {len(gpus)}")
    first_cards = [gpus[worker % groups * ranks] for worker in range(workers)]
    return [Placement(card, fraction / first_cards.count(card)) for card in first_cards]


def pool_bytes(total: int, free: int, own: int, fraction: float, workspace: int) -> int:
    """What is left for KV of a worker's share of a card, of which it uses `own` already."""
    return max(min(int(total * fraction) - own, free) - workspace, 0)
