"""The cores and the memory that this process may use, within the limits of its container or other control group."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class CpuQuota(NamedTuple):
    cores: float
    group: int  # the inode of the control group, which is the same in every process that draws on this quota


def usable_cores() -> int:
    quota = cpu_quota()
    return math.ceil(quota.cores) if quota else len(allowed_cores())


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def cpu_quota(root: Path = Path("/")) -> CpuQuota | None:
    """The tightest one, if it is less than the cores that the process may run on."""
    quotas = []
    for group in _control_groups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, v1
            with suppress(OSError, ValueError):  # the other version, or a quota of "max"
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if 0 < quota < period * len(allowed_cores()):
                    quotas.append(CpuQuota(quota / period, group.stat().st_ino))
    return min(quotas, default=None)


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2, v1
            with suppress(OSError, ValueError):  # the other version, or a limit of "max"
                limits.append(int((group / name).read_text()))
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    """How many more bytes the process can take now. The page cache counts as room, since the kernel gives it up."""
    room = [usable_memory(root)]
    with suppress(OSError, KeyError):  # not Linux
        room.append(_counts_in(root / "proc/meminfo")["MemAvailable:"] << 10)
    for group in _control_groups("memory", root):
        versions = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        for limit, usage, prefix in versions:
            with suppress(OSError, ValueError, KeyError):  # the other version, or a limit of "max"
                counts = _counts_in(group / "memory.stat")
                page_cache = counts[f"{prefix}active_file"] + counts[f"{prefix}inactive_file"]
                room.append(int((group / limit).read_text()) - int((group / usage).read_text()) + page_cache)
    return max(min(room), 0)


def _counts_in(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, as a limit on any of them applies.

    Some may not exist: a container can have its own group mounted as the top one, and still see the host's path for it.
    """
    with suppress(FileNotFoundError):  # not Linux
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)  # cgroup v2 names no controllers
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))
