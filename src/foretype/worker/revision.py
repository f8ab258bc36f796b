"""A worker's revision: all that must be equal before KV, a cached suggestion or a running answer moves to another."""

from foretype.model.checkpoint import Checkpoint
from foretype.runner.base import Runner
from foretype.startup.settings import WorkerSettings


def revision_of(checkpoint: Checkpoint, settings: WorkerSettings, runner: Runner) -> str:
    """Such as FINGERPRINT-fast-strips-int16, or FINGERPRINT-v2-int8-rows-bfloat16-tp2-pp4.

    The cuda and reference back ends compute in the dtype that their block layout names. Neither promises equal bits,
    so they share revisions, and a cuda worker that has fallen back to the reference stays with its peers.
    """
    parts = [checkpoint.fingerprint(settings.cache_dir)]
    if (edition := _edition(checkpoint, settings, runner)) > 1:
        parts.append(f"v{edition}")
    if runner.name == "cpu":
        parts.append(settings.arithmetic.name)
    elif settings.quantize != "none":
        parts.append(settings.quantize)
    parts.append(runner.layout)
    if settings.tensor_parallel > 1:
        parts.append(f"tp{settings.tensor_parallel}")
    if settings.pipeline_parallel > 1:
        parts.append(f"pp{settings.pipeline_parallel}")
    return "-".join(parts)


def _edition(checkpoint: Checkpoint, settings: WorkerSettings, runner: Runner) -> int:
    """Raise it for the models whose logits a release changes, or old and new workers would mix their KV in one answer.

    Every other model keeps its name, so that its workers stay paired through a rolling upgrade.
    """
    config, raw, quantization = checkpoint.config, checkpoint.read_json("config.json"), checkpoint.quantization
    is_scaled = config.rope.get("rope_type") in ("yarn", "llama3")
    always_read_layer_types = config.family in ("qwen2", "qwen3", "mellum") or config.delta_net
    changed_in_0_3 = (
        checkpoint.is_quantized and runner.name == "cpu" and settings.precision == "fast",  # codes become bytes
        quantization and quantization.name == "AWQ" and not config.gated,  # the activations' scales are applied
        raw.get("layer_types") and not always_read_layer_types,
        raw.get("use_sliding_window") and "sliding_window" not in raw,  # the window has transformers' default
        raw.get("use_sliding_window") and checkpoint.is_gguf,  # the file's window is applied
        is_scaled and ("attn_factor" in config.rope or "original_max_position_embeddings" in raw),
    )
    return 2 if config.is_native and any(changed_in_0_3) else 1
