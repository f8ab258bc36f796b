"""How much KV a worker could keep on cards or a host of a given size. It needs the model's config, and no weights."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from foretype.kernels.backend import Capacity
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.kv.state_layout import StateLayout
from foretype.kv.state_places import usual_states
from foretype.model.checkpoint import Checkpoint
from foretype.model.config import ModelConfig
from foretype.model.quantization_config import Quantization, Scheme
from foretype.model.shards import shard_config, stage_config
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner.draft_settings import draft_settings, open_draft_model
from foretype.runner.footprint import Loading, gpu_workspace, is_quantized, rotary_bytes, weight_bytes
from foretype.runner.gpu_capacity import RankMemory, Wishes, fit_capacity
from foretype.runner.sizing import backend_for, check_slices, host_token_bytes, plan_capacity, settings_for
from foretype.runner.team import shard_of
from foretype.startup.gpus import GpuMemory
from foretype.startup.settings import WorkerSettings

EDITOR_TOKENS = 3500  # about what plug-ins send
_HOST_RESERVE = 1 << 30  # for the other services of `foretype up`, with a prefill worker's pool
_NUMBER_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


class Fit(Struct):
    backend: str
    weight_bytes: int
    token_bytes: int
    state_bytes: int  # of one of a hybrid model's saved states
    kv_tokens: int
    default_kv_tokens: int
    sequences: int
    step_tokens: int
    sampled_rows: int

    def editor_bytes(self, editor_tokens: int) -> int:
        """Its KV, and the states that it keeps."""
        states = usual_states(editor_tokens) * self.state_bytes
        return blocks_for(editor_tokens) * BLOCK_TOKENS * self.token_bytes + states

    def editors(self, editor_tokens: int, kv_tokens: int | None = None) -> int:
        """In its pool, or in one of `kv_tokens`. A running request's state takes the room of two more at most."""
        room = (self.kv_tokens if kv_tokens is None else kv_tokens) * self.token_bytes - 2 * self.state_bytes
        return max(room, 0) // self.editor_bytes(editor_tokens)


class WhatIf(NamedTuple):
    """How a model might differ from the checkpoint at hand."""

    in_4_bits: bool = False  # as its AWQ or GPTQ download
    extra_bytes: int = 0  # on each rank


AS_IT_IS = WhatIf()


class _Stage(NamedTuple):
    """One of its ranks."""

    config: ModelConfig
    weight_bytes: int
    token_bytes: int


class _Estimate(NamedTuple):
    loading: Loading
    is_quantized: bool
    planned: Capacity
    stages: list[_Stage]


def usual_editors(fit: Fit, settings: WorkerSettings, checkpoint: Checkpoint) -> int:
    """Each with what plug-ins send, or as much of that as the model and the settings allow."""
    limits = EDITOR_TOKENS, checkpoint.config.context, settings.max_context, settings.kv_cache_tokens
    return fit.editors(min(filter(None, limits)))


def fit_on_host(settings: WorkerSettings, checkpoint: Checkpoint, memory: int, what_if: WhatIf = AS_IT_IS) -> Fit:
    """Each rank has such a host to itself, and the one with the least room counts."""
    estimate = _estimate(settings, checkpoint, what_if, memory)

    def tokens(stage: _Stage) -> int:
        room = max(memory - stage.weight_bytes - what_if.extra_bytes - _HOST_RESERVE, 0)
        return room // stage.token_bytes // BLOCK_TOKENS * BLOCK_TOKENS

    fullest = min(estimate.stages, key=tokens)
    return _fit(estimate, fullest, tokens(fullest), estimate.planned)


def fit_on_gpus(
    settings: WorkerSettings, checkpoint: Checkpoint, gpus: Sequence[GpuMemory], what_if: WhatIf = AS_IT_IS
) -> Fit:
    """The ranks take the first of the GPUs. Weights and a token's KV are those of the fullest rank."""
    estimate = _estimate(settings, checkpoint, what_if)
    ranks = estimate_ranks(settings, checkpoint, gpus, what_if)
    capacity = fit_capacity(estimate.planned, ranks)
    fullest = max(
        estimate.stages, key=lambda stage: stage.weight_bytes + capacity.blocks * BLOCK_TOKENS * stage.token_bytes
    )
    return _fit(estimate, fullest, capacity.blocks * BLOCK_TOKENS, capacity)


def estimate_ranks(
    settings: WorkerSettings, checkpoint: Checkpoint, gpus: Sequence[GpuMemory], what_if: WhatIf = AS_IT_IS
) -> list[RankMemory]:
    """What each rank would find, once it has loaded its weights."""
    if settings.ranks > len(gpus):
        raise StartupError(f"a worker needs {settings.ranks} GPUs, and there are {len(gpus)}")
    check_slices(settings, any(gpu.is_slice for gpu in gpus[: settings.ranks]))
    loading, quantized, planned, stages = _estimate(settings, checkpoint, what_if)
    ranks = []
    for number, gpu in enumerate(gpus[: settings.ranks]):
        stage = stages[shard_of(number, settings.tensor_parallel, settings.pipeline_parallel).stage]
        weights = stage.weight_bytes + rotary_bytes(stage.config, planned.context) + what_if.extra_bytes
        workspace = gpu_workspace(stage.config, loading.backend, loading.number_bytes, planned.context, quantized)
        block_bytes = BLOCK_TOKENS * stage.token_bytes
        ranks.append(RankMemory(gpu.total, gpu.free - weights, weights, block_bytes, workspace, Wishes.of(settings)))
    return ranks


def _fit(estimate: _Estimate, stage: _Stage, kv_tokens: int, capacity: Capacity) -> Fit:
    by_default = min(capacity.blocks * BLOCK_TOKENS, kv_tokens)
    batch = capacity.sequences, capacity.step_tokens, capacity.sampled_rows
    block_bytes = BLOCK_TOKENS * stage.token_bytes
    sizes = stage.weight_bytes, stage.token_bytes, StateLayout.of(stage.config, block_bytes).saved_blocks * block_bytes
    return Fit(estimate.loading.backend, *sizes, kv_tokens, by_default, *batch)


def _estimate(
    settings: WorkerSettings, checkpoint: Checkpoint, what_if: WhatIf, host_memory: int | None = None
) -> _Estimate:
    """For GPUs, unless it is given a host's memory."""
    on_gpu = host_memory is None
    if what_if.in_4_bits:
        checkpoint = _in_4_bits(checkpoint)
    asked, settings = settings, settings_for(settings, checkpoint)
    if settings.dtype == "auto":
        settings = settings.model_copy(update={"dtype": "bfloat16" if on_gpu else "float32"})
    backend = backend_for(settings, on_gpu)
    loading = Loading(backend, _NUMBER_BYTES[settings.dtype], settings.arithmetic, settings.tensor_parallel)
    stages = []
    for number in range(settings.pipeline_parallel):
        stage = stage_config(checkpoint.config, number, settings.pipeline_parallel)
        shard = shard_config(stage, settings.tensor_parallel)
        weights = _stage_weights(checkpoint, number, settings.pipeline_parallel, loading)
        if settings.has_draft_model and number == settings.pipeline_parallel - 1:
            weights += _draft_bytes(asked, host_memory)
        stages.append(_Stage(shard, weights, host_token_bytes(settings, shard, backend)))
    planned = plan_capacity(settings, Role.DECODE, checkpoint.config, backend, on_gpu, host_memory or 0)
    return _Estimate(loading, is_quantized(checkpoint, loading), planned, stages)


_open_draft_model = lru_cache(maxsize=1)(open_draft_model)  # advice asks many times


def _draft_bytes(settings: WorkerSettings, host_memory: int | None) -> int:
    """Its weights and its pool. Only a decode worker loads it, so for a prefill worker this errs on the safe side."""
    draft = _open_draft_model(settings.draft_model)
    own = draft_settings(settings, draft, on_gpu=host_memory is None)
    estimate = _estimate(own, draft, AS_IT_IS, host_memory)
    [stage] = estimate.stages
    return stage.weight_bytes + stage.token_bytes * estimate.planned.blocks * BLOCK_TOKENS


@lru_cache(maxsize=256)  # advice asks many times, and a model with experts has thousands of tensors
def _stage_weights(checkpoint: Checkpoint, stage: int, stages: int, loading: Loading) -> int:
    return weight_bytes(checkpoint, stage_config(checkpoint.config, stage, stages), loading)


@lru_cache(maxsize=16)
def _in_4_bits(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.is_gguf:
        return checkpoint  # its embeddings are quantized too, so such a download would rarely be much smaller
    other = copy.copy(checkpoint)
    other.quantization = Quantization("AWQ", Scheme(4, 128))
    return other
