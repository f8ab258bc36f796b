"""From settings to a ready engine."""

import logging
from dataclasses import dataclass

from foretype.engine.engine import Engine
from foretype.errors import StartupError
from foretype.kernels.backend import Backend, Capacity
from foretype.kernels.cpu.cores import CoreBoard, usable_cores
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.messages import Role
from foretype.model.checkpoint import Checkpoint
from foretype.model.config import ModelConfig
from foretype.model.spec import parse_model
from foretype.settings import WorkerSettings, private_folder
from foretype.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# Editors come back to the decode worker's cache. A prefill worker mostly holds what it is about to hand off.
_DEFAULT_POOL_BYTES = {Role.PREFILL: 256 << 20, Role.DECODE: 2 << 30}
_MOST_DEFAULT_TOKENS = 1 << 20


@dataclass(frozen=True)
class LoadedModel:
    name: str
    revision: str
    tokenizer: str
    engine: Engine
    board: CoreBoard


def load_model(settings: WorkerSettings, role: Role) -> LoadedModel:
    spec = parse_model(settings.model)
    checkpoint = Checkpoint(spec.source, spec.revision)
    vocabulary = Vocabulary(checkpoint)
    capacity = _capacity(settings, role, checkpoint.config)
    board = CoreBoard(private_folder(settings.run_dir), decodes=role is Role.DECODE)
    log.info("loading %s", spec.source)
    try:
        backend = _backend(settings, checkpoint, capacity, board)
        revision = checkpoint.fingerprint(settings.cache_dir)
    except OSError as error:
        raise StartupError(f"cannot load {spec.source}: {error}; check --cache-dir, the disk and the memory") from None
    board.claim(1)
    engine = Engine(backend, vocabulary, capacity, settings.max_running, settings.speculate)
    board.rest()
    return LoadedModel(spec.name, revision, checkpoint.tokenizer_fingerprint, engine, board)


def _capacity(settings: WorkerSettings, role: Role, config: ModelConfig) -> Capacity:
    context = min(settings.max_context or config.context, config.context)
    if settings.kv_cache_tokens:
        tokens = settings.kv_cache_tokens
        context = min(context, tokens)  # any one request must fit
    else:
        token_bytes = 2 * 4 * config.layers * config.kv_heads * config.head_dim
        tokens = max(min(_DEFAULT_POOL_BYTES[role] // token_bytes, _MOST_DEFAULT_TOKENS), context + BLOCK_TOKENS)
    step_tokens = max(settings.step_tokens, settings.max_running)
    return Capacity(context, step_tokens, blocks_for(tokens), shareable=role is Role.PREFILL)


def _backend(settings: WorkerSettings, checkpoint: Checkpoint, capacity: Capacity, board: CoreBoard) -> Backend:
    # Imported on demand: the CPU back end runs without torch in memory, and the reference without Numba.
    if settings.backend == "reference":
        from foretype.kernels.reference import ReferenceBackend

        return ReferenceBackend(checkpoint, capacity)
    from foretype.kernels.cpu.backend import CpuBackend

    return CpuBackend(checkpoint, capacity, settings.cache_dir, board, settings.threads or usable_cores())
