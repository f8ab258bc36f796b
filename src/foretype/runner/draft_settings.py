"""Whether a draft model suits the served one, and the settings that it is loaded with."""

from itertools import zip_longest

from foretype.kv import BLOCK_TOKENS
from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.runner.sizing import backend_for
from foretype.startup.settings import WorkerSettings
from foretype.text.vocabulary import Vocabulary

_SEQUENCES = 32  # that it drafts for at once, and whose windows its pool holds


def open_draft_model(model: str) -> Checkpoint:
    spec = parse_model(model)
    return Checkpoint(spec.source, spec.revision)


def check_draft_model(draft: Checkpoint, served: Checkpoint) -> None:
    if draft.config.delta_net:
        raise StartupError(f"--draft-model must have attention alone, and {draft.model} is a hybrid model")
    # The sizes of one family pad their vocabularies differently, with tokens that have no text.
    pairs = zip_longest(Vocabulary(draft).pieces, Vocabulary(served).pieces, fillvalue=b"")
    for token, (own, theirs) in enumerate(pairs):
        if own != theirs:
            raise StartupError(
                f"the draft model {draft.model} has another tokenizer than {served.model}: its token {token} is "
                f"{own.decode(errors='replace')!r}, and not {theirs.decode(errors='replace')!r}; "
                "give --draft-model a smaller model of the same family"
            )


def draft_settings(settings: WorkerSettings, draft: Checkpoint, on_gpu: bool) -> WorkerSettings:
    """It runs whole in the worker's own process. No answer depends on its precision, so on CPUs it has 8 bits."""
    context = 2 * settings.draft_context + BLOCK_TOKENS  # the longest window, and a draft
    own = settings.model_copy(
        update={
            "model": settings.draft_model,
            "adapter": "",
            "draft_model": "",
            "tensor_parallel": 1,
            "pipeline_parallel": 1,
            "pipeline_leader": "",
            "max_context": context,
            "max_running": _SEQUENCES,
            "step_tokens": 256,
            "kv_cache_tokens": _SEQUENCES * context,
            "kv_host_mb": 0,
            "kv_dtype": "auto",
            "precision": "fast",
            "quantize": "none",
            "prefix_cache": True,
            "batching": "continuous",
        }
    )
    has_cpu_kernels = draft.config.is_native and backend_for(own, on_gpu) == "cpu"
    return own.model_copy(update={"quantize": "int8"}) if has_cpu_kernels else own
