"""From settings to a ready engine."""

import logging
from dataclasses import dataclass

from filelock import FileLock

from foretype.engine.batcher import Features
from foretype.engine.drafter import Drafter
from foretype.engine.engine import Engine
from foretype.model.checkpoint import Checkpoint, CheckpointChanged
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner.base import Runner
from foretype.runner.draft_settings import check_draft_model, draft_settings, open_draft_model
from foretype.runner.loading import LoadedPart, load_part
from foretype.runner.parallel import ParallelRunner, PipelineRunner
from foretype.runner.sizing import choose_backend, plan_capacity, settings_for
from foretype.runner.timing import measure_step_timer
from foretype.startup.gpus import take_gpu
from foretype.startup.settings import WorkerSettings, private_folder
from foretype.text.tokenizer_identity import canonical_fingerprint
from foretype.text.vocabulary import Vocabulary
from foretype.worker.draft_model import DraftModel
from foretype.worker.followers import Followers
from foretype.worker.rank import Job
from foretype.worker.revision import revision_of

log = logging.getLogger(__name__)

_RELOADS = 2


@dataclass(frozen=True)
class LoadedModel:
    name: str
    revision: str
    tokenizer: str
    canonical_tokenizer: str
    checkpoint: Checkpoint
    engine: Engine
    runner: Runner
    followers: Followers
    gpus: list[str]
    block_bytes: int  # of all its processes together
    is_degraded: bool  # it failed its self-check, and runs something slower than was asked for
    draft: DraftModel | None = None


def load_model(settings: WorkerSettings, role: Role) -> LoadedModel:
    for _ in range(_RELOADS):
        try:
            return _load(settings, role)
        except CheckpointChanged:
            log.warning("the weights changed while they were loading; loading them again")
    return _load(settings, role)


def plan_job(settings: WorkerSettings, role: Role) -> Job:
    """All that comes before the weights are read. What cannot work is refused here, once, and not on every rank."""
    spec = parse_model(settings.model, settings.adapter)
    _, on_gpu = choose_backend(settings)
    if on_gpu:
        take_gpu(settings.device, 0)  # before anything can start CUDA
    checkpoint = Checkpoint(spec.source, spec.revision, spec.adapter)
    if settings.backend == "auto" and not checkpoint.config.is_native:
        log.warning(
            "%s is not a native family, so it runs on the slower transformers back end", checkpoint.config.family
        )
    if checkpoint.adapter and checkpoint.is_quantized and settings.quantize == "none":
        log.warning(
            "the matrices that the adapter changes do not stay quantized, so they take more memory and time; "
            "--quantize rounds them again"
        )
    settings = settings_for(settings, checkpoint)
    backend, _ = choose_backend(settings)
    return Job(settings, role, checkpoint, plan_capacity(settings, role, checkpoint.config, backend, on_gpu))


def _load(settings: WorkerSettings, role: Role) -> LoadedModel:
    spec = parse_model(settings.model)
    job = plan_job(settings, role)
    checkpoint, (backend, _) = job.checkpoint, choose_backend(job.settings)
    vocabulary = Vocabulary(checkpoint)
    tokenizers = checkpoint.tokenizer_fingerprint, canonical_fingerprint(checkpoint)
    run_dir = private_folder(settings.run_dir)
    followers = Followers()
    # First, so that on a GPU the served model's pool takes only what this leaves.
    draft = _load_draft(settings, checkpoint) if settings.has_draft_model and role is Role.DECODE else None
    merged = f" with the adapter {checkpoint.adapter.source}" if checkpoint.adapter else ""
    log.info("loading %s%s for the %s back end", checkpoint.model, merged, backend)
    try:
        checkpoint.fingerprint(settings.cache_dir)  # first, so that every rank loads these same files
        runner, gpus, block_bytes = _load_with_followers(job, followers)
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
    engine = Engine(vocabulary, runner.capacity, features, step_timer, runner.padded_sizes, runner.stages)
    is_degraded = backend == "cuda" and runner.name != ("cuda" if settings.cuda_graphs else "cuda-without-graphs")
    revision = revision_of(checkpoint, settings, runner)
    draft_model = DraftModel(Drafter(engine, draft.engine, settings.draft_context), draft.runner) if draft else None
    return LoadedModel(
        spec.name,
        revision,
        *tokenizers,
        checkpoint,
        engine,
        runner,
        followers,
        gpus,
        block_bytes,
        is_degraded,
        draft_model,
    )


def _load_draft(settings: WorkerSettings, served: Checkpoint) -> LoadedModel:
    draft = open_draft_model(settings.draft_model)
    check_draft_model(draft, served)
    loaded = _load(draft_settings(settings, draft, on_gpu=choose_backend(settings)[1]), Role.DECODE)
    # Its short steps were timed while other services started. If it looked too slow, it would never run to show better.
    loaded.engine.step_timer.scale(1 / 3)
    return loaded


def _load_with_followers(job: Job, followers: Followers) -> LoadedPart:
    try:
        own = load_part(*job, followers.start(job))
    except BaseException:
        followers.close()
        raise
    if (stages := job.settings.pipeline_parallel) > 1:
        return own._replace(runner=PipelineRunner(own.runner, followers, stages))
    return own._replace(runner=ParallelRunner(own.runner, followers)) if followers else own
