"""Which back end a worker runs, and how large its steps and its pool are."""

import os
from contextlib import suppress
from pathlib import Path

from foretype.kernels.backend import Capacity
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.model.config import ModelConfig
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Role
from foretype.startup.gpus import count_gpus
from foretype.startup.settings import WorkerSettings

_MOST_DEFAULT_TOKENS = 1 << 20


def choose_backend(settings: WorkerSettings) -> tuple[str, bool]:
    """Its name, and whether it runs on a GPU."""
    gpus = 0 if settings.backend == "cpu" else count_gpus()
    name = settings.backend
    if name == "auto":
        name = "cuda" if gpus else "cpu" if settings.tensor_parallel == 1 else "reference"
    if name == "cuda" and not gpus and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("--backend cuda needs an NVIDIA GPU and a CUDA build of torch, and finds none")
    if name == "cpu" and settings.tensor_parallel > 1:
        raise StartupError("the cpu back end uses all cores in one process; leave out --tensor-parallel")
    if gpus and settings.device + settings.tensor_parallel > gpus:
        raise StartupError(f"--device and --tensor-parallel ask for a GPU beyond the {gpus} that are visible")
    return name, gpus > 0


def plan_capacity(settings: WorkerSettings, role: Role, config: ModelConfig, on_gpu: bool) -> Capacity:
    """On a GPU, the default pool is set again once the weights are on the card."""
    context = min(settings.max_context or config.context, config.context)
    if settings.kv_cache_tokens:
        tokens = settings.kv_cache_tokens
        context = min(context, tokens)  # any one request must fit
    else:
        token_bytes = 2 * 4 * config.layers * config.kv_heads * config.head_dim
        tokens = max(min(_host_pool_bytes(role) // token_bytes, _MOST_DEFAULT_TOKENS), context + BLOCK_TOKENS)
    sequences = settings.max_running or (256 if on_gpu else 32)
    step_tokens = max(settings.step_tokens or (2048 if on_gpu else 128), sequences)
    return Capacity(context, step_tokens, sequences, blocks_for(tokens), shareable=role is Role.PREFILL)


def _host_pool_bytes(role: Role) -> int:
    """Editors come back to the decode worker's cache. A prefill worker mostly holds what it is about to hand off."""
    if role is Role.PREFILL:
        return 256 << 20
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(memory // 5, 4 << 30)
