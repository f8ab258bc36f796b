"""Which back end a worker runs, and how large its steps and its pool are."""

import logging
import os

from foretype.kernels.backend import Capacity
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.kv.state_layout import StateLayout
from foretype.model.checkpoint import Checkpoint
from foretype.model.config import ModelConfig
from foretype.model.shards import shard_config, stage_config
from foretype.model.transformers_support import transformers_config
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner.gpu_capacity import BATCHES
from foretype.runner.team import shard_of
from foretype.startup.gpus import count_gpus
from foretype.startup.resources import usable_memory
from foretype.startup.settings import WorkerSettings
from foretype.startup.slices import named_gpus, number_of

log = logging.getLogger(__name__)

_MOST_DEFAULT_TOKENS = 1 << 20
_DEFAULT_STATES = 32  # that a hybrid model's pool has room for, beside its KV


def choose_backend(settings: WorkerSettings) -> tuple[str, bool]:
    """Its name, and whether it runs on a GPU."""
    gpus = 0 if settings.backend == "cpu" else count_gpus()
    if settings.backend == "cuda" and not gpus and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("--backend cuda needs an NVIDIA GPU and a CUDA build of torch, and finds none")
    name = backend_for(settings, gpus > 0)
    if settings.backend != "cpu":
        _check_devices(settings, gpus)
    return name, gpus > 0


def backend_for(settings: WorkerSettings, on_gpu: bool) -> str:
    """It refuses the settings that this back end lacks."""
    name = settings.backend
    if name == "auto":
        name = "cuda" if on_gpu else "cpu" if settings.tensor_parallel == 1 else "reference"
    if name == "cpu" and settings.tensor_parallel > 1:
        raise StartupError("the cpu back end uses all cores in one process; leave out --tensor-parallel")
    if settings.quantize == "int4" and name != "cpu":
        raise StartupError(f"--quantize int4 is only for the cpu back end, and this is {name}; use --quantize int8")
    if settings.quantize == "int4" and settings.precision == "exact":
        raise StartupError("--quantize int4 has no exact arithmetic; leave out --precision exact, or use int8")
    if settings.kv_dtype == "fp8" and name == "cpu":
        raise StartupError("--kv-dtype fp8 is not for the cpu back end; leave it out, or give --backend cuda")
    return name


def settings_for(settings: WorkerSettings, checkpoint: Checkpoint) -> WorkerSettings:
    """With the transformers back end where the model needs it. What cannot work is refused before any download."""
    config = checkpoint.config
    if config.is_native and settings.backend != "transformers":
        shard_config(stage_config(config, 0, settings.pipeline_parallel), settings.tensor_parallel)
        return settings
    if config.delta_net:
        raise StartupError(f"--backend transformers is not for hybrid models such as {config.family}; leave it out")
    if settings.backend not in ("auto", "transformers"):
        raise StartupError(
            f"the {settings.backend} back end has no {config.family} family; give --backend transformers"
        )
    for name in ("quantize", "kv_dtype", "tensor_parallel", "pipeline_parallel"):
        if getattr(settings, name) != WorkerSettings.model_fields[name].default:
            flag = name.replace("_", "-")
            raise StartupError(f"this {config.family} model runs on the transformers back end, which has no --{flag}")
    transformers_config(checkpoint)
    return settings.model_copy(update={"backend": "transformers"})


def _check_devices(settings: WorkerSettings, gpus: int) -> None:
    if not gpus and isinstance(settings.device, str):
        raise StartupError(f"--device {settings.device} needs an NVIDIA GPU and a CUDA build of torch, and finds none")
    if not gpus:
        return
    check_slices(settings, any(gpu.is_slice for gpu in named_gpus(settings.device, settings.local_ranks)))
    if number_of(settings.device) + settings.local_ranks > gpus:
        raise StartupError(
            f"--device, --tensor-parallel and --pipeline-parallel ask for a GPU beyond the {gpus} that are visible"
        )


def check_slices(settings: WorkerSettings, has_slices: bool) -> None:
    if settings.tensor_parallel > 1 and has_slices:
        raise StartupError(
            "--tensor-parallel does not work over MIG slices, as NCCL does not; use whole cards, or --pipeline-parallel"
        )


def plan_capacity(
    settings: WorkerSettings, role: Role, config: ModelConfig, backend: str, on_gpu: bool, memory: int = 0
) -> Capacity:
    """`memory` is another host's. On a GPU, `fit_capacity` sets the sizes again once the weights are on the card."""
    memory = memory or usable_memory()
    if settings.pipeline_leader:  # otherwise all stages draw on this host's memory
        shard = shard_of(settings.node_rank, 1, settings.pipeline_parallel)
        config = stage_config(config, shard.stage, shard.stages)
    context = min(settings.max_context or config.context, config.context)
    token_bytes = host_token_bytes(settings, config, backend)
    tokens = settings.kv_cache_tokens or _default_pool_tokens(role, config, context, token_bytes, on_gpu, memory)
    context = min(context, tokens)  # any one request must fit
    usual_sequences, usual_step_tokens = (BATCHES[0].sequences, BATCHES[0].step_tokens) if on_gpu else (32, 128)
    sequences = settings.max_running or usual_sequences
    step_tokens = max(settings.step_tokens or usual_step_tokens, sequences)
    return Capacity(context, step_tokens, sequences, blocks_for(tokens), shareable=role is Role.PREFILL)


def host_token_bytes(settings: WorkerSettings, config: ModelConfig, backend: str) -> int:
    """The size of one token's KV in a pool that is not on a GPU."""
    if backend == "cpu" and settings.precision == "fast":
        return _token_bytes(config, number_bytes=2, scale_bytes=4)
    if backend != "cpu" and settings.kv_dtype == "fp8":
        return _token_bytes(config, number_bytes=1, scale_bytes=4)
    is_16_bit = backend != "cpu" and settings.dtype in ("bfloat16", "float16")
    return _token_bytes(config, number_bytes=2 if is_16_bit else 4)


def _token_bytes(config: ModelConfig, number_bytes: int, scale_bytes: int = 0) -> int:
    """A key and a value for each layer and KV head."""
    return 2 * config.kv_layers * config.kv_heads * (config.head_dim * number_bytes + scale_bytes)


def _default_pool_tokens(
    role: Role, config: ModelConfig, context: int, token_bytes: int, on_gpu: bool, memory: int
) -> int:
    # Editors come back to the decode worker's cache. A prefill worker mostly holds what it is about to hand off.
    pool_bytes = min(memory // 5, 256 << 20 if role is Role.PREFILL else 4 << 30)
    # Counted in float32 for every arithmetic, so that smaller KV saves memory and the cache holds as much.
    tokens = min(pool_bytes // _token_bytes(config, number_bytes=4), _MOST_DEFAULT_TOKENS)
    # Pages are committed as they are first written. So a pool that does not fit would start well, and have the worker
    # killed once its cache has filled.
    most_tokens = max(memory // 3 // token_bytes, BLOCK_TOKENS)
    states = StateLayout.of(config, BLOCK_TOKENS * token_bytes)
    if not on_gpu and most_tokens < context:
        log.warning(
            "a third of this worker's %d MiB of memory holds only %d tokens of KV, so that is its context, and not %d; "
            "give it more memory, or set --kv-cache-tokens",
            memory >> 20,
            most_tokens,
            context,
        )
        return most_tokens
    tokens = max(tokens, context + BLOCK_TOKENS)
    if states.saved_blocks:  # one is as large as the KV of thousands of tokens
        return max(min(tokens + _DEFAULT_STATES * states.saved_blocks * BLOCK_TOKENS, most_tokens), tokens)
    return tokens
