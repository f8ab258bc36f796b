"""From settings to a ready engine."""

import logging
from concurrent.futures import wait
from dataclasses import dataclass

from filelock import FileLock

from foretype.engine.batcher import Features
from foretype.engine.engine import Engine
from foretype.kernels.backend import Backend, Capacity
from foretype.kernels.cpu.cores import CoreBoard, usable_cores
from foretype.model.checkpoint import Checkpoint, CheckpointChanged
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Role
from foretype.startup.extras import require_extra
from foretype.startup.settings import WorkerSettings, private_folder
from foretype.text.vocabulary import Vocabulary
from foretype.worker.ranks import Followers, ParallelBackend
from foretype.worker.sizing import choose_backend, plan_capacity

log = logging.getLogger(__name__)

_RELOADS = 2


@dataclass(frozen=True)
class LoadedModel:
    name: str
    revision: str
    tokenizer: str
    engine: Engine
    board: CoreBoard
    followers: Followers
    gpus: list[str]
    is_degraded: bool  # it failed its self-check, and runs something slower than was asked for


def load_model(settings: WorkerSettings, role: Role) -> LoadedModel:
    for _ in range(_RELOADS):
        try:
            return _load(settings, role)
        except CheckpointChanged:
            log.warning("the weights changed while they were loading; loading them again")
    return _load(settings, role)


def _load(settings: WorkerSettings, role: Role) -> LoadedModel:
    spec, (kind, on_gpu) = parse_model(settings.model), choose_backend(settings)
    checkpoint = Checkpoint(spec.source, spec.revision)
    vocabulary = Vocabulary(checkpoint)
    capacity = plan_capacity(settings, role, checkpoint.config, on_gpu)
    run_dir = private_folder(settings.run_dir)
    board = CoreBoard(None if on_gpu else run_dir, decodes=role is Role.DECODE)
    followers, gpus = Followers(settings), list[str]()
    log.info("loading %s for the %s back end", spec.source, kind)
    backend: Backend
    try:
        int8 = settings.quantize == "int8"
        revision = checkpoint.fingerprint(settings.cache_dir, int8)
        # Imported on demand: the CPU back end runs without torch in memory, and the others without Numba.
        if kind == "cpu":
            from foretype.kernels.cpu.backend import CpuBackend

            threads = settings.threads or usable_cores()
            backend = CpuBackend(checkpoint, capacity, settings.cache_dir, board, threads, int8)
        else:
            backend, capacity, gpus = _load_with_torch(settings, checkpoint, capacity, followers)
    except OSError as error:
        raise StartupError(f"cannot load {spec.source}: {error}; check --cache-dir, the disk and the memory") from None
    features = Features(settings.speculate, settings.prefix_cache, settings.batching == "continuous")
    with FileLock(run_dir / "timing.lock"):  # the engine times a few steps, which a neighbour's would slow
        board.claim(1)
        engine = Engine(backend, vocabulary, capacity, features)
        board.rest()
    is_degraded = kind == "cuda" and backend.name != ("cuda" if settings.cuda_graphs else "cuda-without-graphs")
    return LoadedModel(
        spec.name, revision, checkpoint.tokenizer_fingerprint, engine, board, followers, gpus, is_degraded
    )


def _load_with_torch(
    settings: WorkerSettings, checkpoint: Checkpoint, capacity: Capacity, followers: Followers
) -> tuple[Backend, Capacity, list[str]]:
    require_extra("worker", "torch")
    from foretype.model.shards import shard_config
    from foretype.worker.torch_loading import load_rank

    meeting = followers.meeting
    if meeting is None:
        return load_rank(settings, checkpoint, capacity)
    try:
        shard_config(checkpoint.config, settings.tensor_parallel)  # refuses here, once, and not on every rank
        loading = followers.on_each(lambda follower, rank: follower.load(settings, checkpoint, capacity, rank, meeting))
        own = load_rank(settings, checkpoint, capacity, 0, meeting)
    except BaseException:
        followers.close()
        raise
    wait(loading)
    return ParallelBackend(own.backend, followers), own.capacity, own.gpus
