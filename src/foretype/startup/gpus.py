"""Finding GPUs, and sharing them and their memory out."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from foretype.protocol.errors import StartupError

_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))


class Placement(NamedTuple):
    device: int
    gpu_memory_fraction: float


def count_gpus() -> int:
    """torch is imported only where there is a driver, so that CPU workers run without it."""
    if not any(path.exists() for path in _DRIVERS) or find_spec("torch") is None:
        return 0
    import torch

    return int(torch.cuda.device_count())


def spread(workers: int, gpus: range, ranks: int, fraction: float) -> list[Placement]:
    """Round robin over groups of `ranks` cards. Workers that meet on a group split `fraction` of it."""
    groups = len(gpus) // ranks
    if not groups:
        raise StartupError(f"a worker needs {ranks} GPUs from --device {gpus.start} on, and there are {len(gpus)}")
    sharers = [len(range(group, workers, groups)) for group in range(groups)]
    return [Placement(gpus[each % groups * ranks], fraction / sharers[each % groups]) for each in range(workers)]


def pool_bytes(total: int, free: int, own: int, fraction: float, workspace: int) -> int:
    """What is left for KV of a worker's share of a card, of which it uses `own` already."""
    return max(min(int(total * fraction) - own, free) - workspace, 0)
