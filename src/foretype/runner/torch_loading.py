"""Loads one rank of a back end that runs on torch."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from foretype.kernels.backend import Capacity
from foretype.kernels.reference import ReferenceBackend
from foretype.kernels.torch_model import TorchModel, load_torch_model
from foretype.kv import BLOCK_TOKENS
from foretype.kv.device_memory import DeviceMemory
from foretype.kv.memory import BlockMemory, HostMemory
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.runner.advice import Outcome, find_advice, in_words
from foretype.runner.base import Runner
from foretype.runner.cuda.self_check import checked_runner
from foretype.runner.fit import WhatIf, estimate_ranks, fit_on_gpus, usual_editors
from foretype.runner.footprint import gpu_workspace
from foretype.runner.gpu_capacity import RankMemory, Wishes, fit_capacity
from foretype.runner.host import HostRunner
from foretype.runner.sizing import choose_backend
from foretype.runner.team import Team
from foretype.runner.torch_team import Group, GroupNeighbors, HostNeighbors, TensorNeighbors
from foretype.startup.gpus import GpuMemory, gpu_memories, require_usable_gpu, take_gpu
from foretype.startup.resources import usable_cores
from foretype.startup.settings import WorkerSettings
from foretype.startup.slices import Gpu, named_gpus

if TYPE_CHECKING:  # transformers takes seconds to import, which the native back ends should not spend
    from foretype.kernels.transformers_backend.backend import PagedModel

log = logging.getLogger(__name__)


class Rank(NamedTuple):
    runner: Runner
    gpus: list[str]  # NVML's names for the cards or slices that the worker has on this host


def load_rank(settings: WorkerSettings, checkpoint: Checkpoint, capacity: Capacity, team: Team | None = None) -> Rank:
    """Every process of the team calls it at once."""
    team = team or Team()
    name, on_gpu = choose_backend(settings)
    shard, offset = team.shard, team.number % settings.local_ranks
    device = torch.device("cuda", take_gpu(settings.device, offset)) if on_gpu else torch.device("cpu")
    if on_gpu:
        if name == "cuda":
            require_usable_gpu(device.index)
        torch.cuda.set_device(device)
    cores = min(torch.get_num_threads(), usable_cores())
    torch.set_num_threads(settings.threads or max(cores // settings.local_ranks, 1))
    gpus = _gpu_uuids(settings) if on_gpu else []
    is_on_slice = _is_slice(device, gpus[offset : offset + 1])
    group = Group(team, f"stage/{shard.stage}", shard.rank, shard.ranks, device) if shard.ranks > 1 else None
    neighbors: TensorNeighbors | None = None
    if shard.stages > 1:
        kind = HostNeighbors if any(team.gather(is_on_slice)) else GroupNeighbors
        neighbors = kind(team, checkpoint.config.hidden, device)

    def on_any_rank(condition: bool) -> bool:
        return any(team.gather(condition))

    try:
        int8, dtype, fp8_kv = settings.quantize == "int8", _dtype(settings, device), settings.kv_dtype == "fp8"
        model: TorchModel | PagedModel
        if name == "transformers":
            from foretype.kernels.transformers_backend.loading import load_paged_model

            model = load_paged_model(checkpoint, device, dtype)
        else:
            model = load_torch_model(checkpoint, capacity.context, device, dtype, int8, shard, fp8_kv)
            model = replace(model, sum_over_ranks=group.add_up if group else None)
        if on_gpu:
            capacity = _capacity_that_fits(model, name, capacity, settings, checkpoint, team)
        memory: BlockMemory
        if name != "cuda" and not on_gpu:
            memory = HostMemory(capacity.blocks, model.block_bytes, capacity.shareable)
        else:
            memory = DeviceMemory(capacity.blocks, model.block_bytes, device)
            memory.is_on_slice = is_on_slice
        if not isinstance(model, TorchModel):
            return Rank(HostRunner(model.backend_over(memory), capacity), gpus)
        if name == "cuda":
            assert isinstance(memory, DeviceMemory)
            return Rank(checked_runner(model, memory, capacity, settings.cuda_graphs, on_any_rank, neighbors), gpus)
        return Rank(HostRunner(ReferenceBackend(model, memory), capacity, neighbors, team.is_last_stage), gpus)
    except (torch.OutOfMemoryError, MemoryError):
        if not on_gpu:
            raise StartupError("this host lacks the memory for the model and its KV; see foretype inspect") from None
        free, total = torch.cuda.mem_get_info(device)
        own = GpuMemory(total, free + torch.cuda.memory_reserved(device), is_on_slice)
        raise StartupError(f"{device} ran out of memory while loading; {_advice(settings, checkpoint, own)}") from None


def _gpu_uuids(settings: WorkerSettings) -> list[str]:
    """For a slice, NVML needs its own UUID: a container may not ask about the card."""
    if named := named_gpus(settings.device, settings.local_ranks):
        return [gpu.uuid for gpu in named]
    numbers = range(int(settings.device), int(settings.device) + settings.local_ranks)
    return [f"GPU-{torch.cuda.get_device_properties(number).uuid}" for number in numbers]


def _is_slice(device: torch.device, uuids: list[str]) -> bool:
    """Without NVML only the name tells, such as NVIDIA A100-SXM4-80GB MIG 1g.10gb."""
    return any(Gpu(uuid).is_slice or " MIG " in torch.cuda.get_device_properties(device).name for uuid in uuids)


def _dtype(settings: WorkerSettings, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type != "cuda":
        return torch.float32
    # Older cards have no bfloat16. Only the reference back end runs on them.
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def _capacity_that_fits(
    model: "TorchModel | PagedModel",
    backend: str,
    planned: Capacity,
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    team: Team,
) -> Capacity:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(model.device)
    is_quantized = isinstance(model, TorchModel) and bool(model.packed)
    workspace = gpu_workspace(model.config, backend, model.dtype.itemsize, planned.context, is_quantized)
    weights = torch.cuda.memory_reserved(model.device)
    ranks = team.gather(RankMemory(total, free, weights, model.block_bytes, workspace, Wishes.of(settings)))
    capacity = fit_capacity(planned, ranks)
    if not capacity.blocks:
        is_slice = any(gpu.is_slice for gpu in named_gpus(settings.device, settings.local_ranks))
        least = GpuMemory(min(rank.total for rank in ranks), min(rank.free + rank.weights for rank in ranks), is_slice)
        pool = f"--kv-cache-tokens {settings.kv_cache_tokens}" if settings.kv_cache_tokens else "KV"
        advice = _advice(settings, checkpoint, least, max(rank.weights for rank in ranks))
        raise StartupError(f"no GPU memory is left for {pool}; {advice}")
    if not team.number:
        sizes = capacity.blocks * BLOCK_TOKENS, capacity.sequences, capacity.step_tokens, capacity.sampled_rows
        log.info("the GPU holds %d tokens of KV, %d sequences, and steps of %d tokens with %d sampled", *sizes)
    if capacity.context < planned.context:
        log.warning("the KV pool holds only %d tokens, so that is this worker's context", capacity.context)
    return capacity


def _advice(settings: WorkerSettings, checkpoint: Checkpoint, own: GpuMemory, loaded_weights: int = 0) -> str:
    """`own` is what each of the worker's cards has, without the worker."""
    others = [] if settings.pipeline_leader else gpu_memories(settings.device)[settings.ranks :]
    gpus = [own] * settings.ranks + others
    estimated = max(rank.weights for rank in estimate_ranks(settings, checkpoint, gpus))
    unforeseen = max(loaded_weights - estimated, 0)

    def size(changed: WorkerSettings, what_if: WhatIf) -> Outcome:
        what_if = what_if._replace(extra_bytes=what_if.extra_bytes + unforeseen)
        fit = fit_on_gpus(changed, checkpoint, gpus, what_if)
        return Outcome(fit.kv_tokens, usual_editors(fit, changed, checkpoint))

    memory = f"{own.free / 2**30:.1f} of the card's {own.total / 2**30:.1f} GiB were free"
    if size(settings, WhatIf()).editors:
        return f"{memory}, which should be enough, so see in nvidia-smi whether another process took some meanwhile"
    share = f"this worker's --gpu-memory-fraction is {settings.gpu_memory_fraction:.2g}"
    return f"{memory}, and {share}; {in_words(find_advice(settings, size))}"
