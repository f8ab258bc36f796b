"""Loads one process's part of a model, on any back end."""

import logging
from dataclasses import replace
from typing import NamedTuple

from foretype.kv import BLOCK_TOKENS
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner.base import Capacity, Runner
from foretype.runner.host_tier import add_host_tier, host_tier_bytes
from foretype.runner.sizing import choose_backend
from foretype.runner.team import Team
from foretype.startup.extras import require_extra
from foretype.startup.resources import available_memory, usable_memory
from foretype.startup.settings import WorkerSettings

log = logging.getLogger(__name__)


class LoadedPart(NamedTuple):
    runner: Runner
    gpus: list[str]  # NVML's names for those that the worker has on this host
    block_bytes: int  # of all the worker's processes together


def load_part(
    settings: WorkerSettings, role: Role, checkpoint: Checkpoint, capacity: Capacity, team: Team
) -> LoadedPart:
    """Every process of the worker calls it at once, each with the capacity that its own host allows."""
    sizes = ("context", "step_tokens", "sequences", "blocks")
    capacities = team.gather(capacity)
    least = {size: min(getattr(each, size) for each in capacities) for size in sizes}
    capacity = replace(capacity, **least)
    runner: Runner
    backend, on_gpu = choose_backend(settings)
    # Imported on demand: the CPU back end runs without torch in memory, and the others without Numba.
    if backend == "cpu":
        from foretype.runner.cpu import load_cpu_runner

        runner, gpus = load_cpu_runner(settings, role, checkpoint, capacity, team), list[str]()
    else:
        require_extra("worker", "torch")
        from foretype.runner.torch_loading import load_rank

        runner, gpus = load_rank(settings, checkpoint, capacity, team)
    if len(layouts := set(team.gather(runner.layout))) > 1:
        raise StartupError(f"the stages compute in {' and '.join(sorted(layouts))}; give them all the same --dtype")
    block_bytes = sum(team.gather(runner.memory.block_bytes))
    # A pipeline's nodes each have a budget of their own, for the equal ranks of their one stage.
    local_block_bytes = runner.memory.block_bytes * settings.local_ranks if settings.pipeline_leader else block_bytes
    budget = host_tier_bytes(settings, role, on_gpu, usable_memory(), available_memory())
    if host_blocks := min(team.gather(budget // local_block_bytes)):
        add_host_tier(runner, host_blocks)
    if role is Role.DECODE and not team.number and (host_blocks or settings.kv_host_mb):
        mebibytes = host_blocks * local_block_bytes / 2**20
        log.info("keeping up to %d evicted tokens in %.0f MiB of host memory", host_blocks * BLOCK_TOKENS, mebibytes)
    return LoadedPart(runner, gpus, block_bytes)
