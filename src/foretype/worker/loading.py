"""From settings to a ready engine."""

import logging
from dataclasses import dataclass

from filelock import FileLock

from foretype.engine.batcher import Features
from foretype.engine.engine import Engine
from foretype.model.checkpoint import Checkpoint, CheckpointChanged
from foretype.model.shards import shard_config
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Role
from foretype.runner.base import Capacity, Runner
from foretype.runner.parallel import ParallelRunner
from foretype.runner.sizing import choose_backend, plan_capacity
from foretype.runner.timing import measure_step_timer
from foretype.startup.extras import require_extra
from foretype.startup.settings import WorkerSettings, private_folder
from foretype.text.vocabulary import Vocabulary
from foretype.worker.followers import Followers
from foretype.worker.revision import revision_of

log = logging.getLogger(__name__)

_RELOADS = 2


@dataclass(frozen=True)
class LoadedModel:
    name: str
    revision: str
    tokenizer: str
    engine: Engine
    runner: Runner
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
    spec = parse_model(settings.model)
    backend, on_gpu = choose_backend(settings)
    checkpoint = Checkpoint(spec.source, spec.revision)
    vocabulary = Vocabulary(checkpoint)
    capacity = plan_capacity(settings, role, checkpoint.config, backend, on_gpu)
    run_dir = private_folder(settings.run_dir)
    followers = Followers()
    gpus: list[str] = []
    runner: Runner
    log.info("loading %s for the %s back end", spec.source, backend)
    try:
        fingerprint = checkpoint.fingerprint(settings.cache_dir)  # first, so that every rank loads these same files
        # Imported on demand: the CPU back end runs without torch in memory, and the others without Numba.
        if backend == "cpu":
            from foretype.runner.cpu import load_cpu_runner

            runner = load_cpu_runner(settings, role, checkpoint, capacity)
        else:
            runner, gpus = _load_with_torch(settings, checkpoint, capacity, followers)
    except OSError as error:
        raise StartupError(f"cannot load {spec.source}: {error}; check --cache-dir, the disk and the memory") from None
    with FileLock(run_dir / "timing.lock"):  # a neighbour's steps would slow these
        step_timer = measure_step_timer(runner)
    features = Features(
        speculate=settings.speculate,
        prefix_cache=settings.prefix_cache,
        continuous=settings.batching == "continuous",
        decodes=role is Role.DECODE,
    )
    engine = Engine(vocabulary, runner.capacity, features, step_timer, runner.padded_sizes)
    is_degraded = backend == "cuda" and runner.name != ("cuda" if settings.cuda_graphs else "cuda-without-graphs")
    revision = revision_of(fingerprint, settings, runner)
    tokenizer = checkpoint.tokenizer_fingerprint
    return LoadedModel(spec.name, revision, tokenizer, engine, runner, followers, gpus, is_degraded)


def _load_with_torch(
    settings: WorkerSettings, checkpoint: Checkpoint, capacity: Capacity, followers: Followers
) -> tuple[Runner, list[str]]:
    require_extra("worker", "torch")
    from foretype.runner.torch_loading import load_rank

    if settings.tensor_parallel == 1:
        return load_rank(settings, checkpoint, capacity)
    shard_config(checkpoint.config, settings.tensor_parallel)  # refuses here, once, and not on every rank
    try:
        meeting = followers.start(settings, checkpoint, capacity)
        own = load_rank(settings, checkpoint, capacity, 0, meeting)
    except BaseException:
        followers.close()
        raise
    return ParallelRunner(own.runner, followers.step_pipes, followers.abandon), own.gpus
