"""How much host memory a worker keeps evicted KV in, and giving that tier to a runner."""

from dataclasses import replace

from foretype.kv.host_tier import PlainTier
from foretype.kv.memory import HostMemory
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner.base import Runner
from foretype.startup.settings import WorkerSettings

_DEFAULT_SHARE = 16  # so eight workers pin half of their host, or of the container that they share
_MOST_DEFAULT_BYTES = 4 << 30  # a pod cannot see its memory request, and our manifests allow for this much
_RESERVE_BYTES = 256 << 20  # for the worker's own growth once it serves


def host_tier_bytes(settings: WorkerSettings, role: Role, on_gpu: bool, usable: int, available: int) -> int:
    """For all the worker's processes on this host. `available` is what is left of `usable` after loading the model."""
    # Editors come back to decode workers. A prefill worker could also offer a block that has yet to be restored.
    if role is not Role.DECODE or not settings.prefix_cache:
        return 0
    room = max(available - _RESERVE_BYTES, 0)
    if settings.kv_host_mb is None:
        return min(usable // _DEFAULT_SHARE, _MOST_DEFAULT_BYTES, room // 2) if on_gpu else 0
    if settings.kv_host_mb << 20 > room:
        raise StartupError(
            f"--kv-host-mb {settings.kv_host_mb} exceeds the {room >> 20} MiB of memory that this worker has to spare"
        )
    return settings.kv_host_mb << 20


def add_host_tier(runner: Runner, blocks: int) -> None:
    memory = runner.memory
    try:
        if isinstance(memory, HostMemory):
            memory.host_tier = PlainTier(memory, blocks)
        else:  # imported on demand, as the CPU back end runs without torch
            from foretype.kv.device_memory import DeviceMemory
            from foretype.kv.pinned_tier import PinnedTier

            assert isinstance(memory, DeviceMemory)
            memory.host_tier = PinnedTier(memory, blocks)
    except (MemoryError, OSError, RuntimeError) as error:  # torch's out-of-memory error is a RuntimeError
        reason = str(error).partition("\n")[0] or "out of memory"
        raise StartupError(f"cannot set up host memory for KV ({reason}); lower --kv-host-mb, or give 0") from None
    runner.capacity = replace(runner.capacity, host_blocks=blocks)
