"""What a list of models says about one, in Ollama's terms. It needs neither the weights nor torch."""

import math
import statistics
from typing import NamedTuple

from foretype.model.checkpoint import Checkpoint
from foretype.model.families import with_text_config
from foretype.model.tensor_names import expected_shape, has_bias, sources_of_tensors

_FLOAT_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class ModelDetails(NamedTuple):
    format: str  # "gguf" or "safetensors"
    family: str
    parameter_size: str  # such as "1.5B"; empty for a family that is not native, whose tensors only transformers knows
    quantization_level: str  # of the files, such as "Q4_K_M", "BF16" or "AWQ-4bit"


def model_details(checkpoint: Checkpoint) -> ModelDetails:
    config = checkpoint.config
    size = _short_number(_count_parameters(checkpoint)) if config.is_native else ""
    if checkpoint.is_gguf:
        return ModelDetails("gguf", checkpoint.gguf_metadata["general.architecture"], size, _gguf_level(checkpoint))
    return ModelDetails("safetensors", config.family, size, _safetensors_level(checkpoint))


def _count_parameters(checkpoint: Checkpoint) -> int:
    config, total = checkpoint.config, 0
    for name in sources_of_tensors(config):
        shape = expected_shape(config, name)
        total += math.prod(shape) + (shape[0] if has_bias(config, name) else 0)
    return total


def _short_number(count: int) -> str:
    if count >= 10**9:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.2f}M" if count >= 10**6 else f"{count / 1e3:.0f}K"


def _gguf_level(checkpoint: Checkpoint) -> str:
    """The name that the file gives its mixture of types, or else the type of most of its matrices."""
    from gguf import LlamaFileType  # slow to import

    for file_type in LlamaFileType:
        if file_type == checkpoint.gguf_metadata.get("general.file_type") and file_type != LlamaFileType.GUESSED:
            return file_type.name.partition("_")[2]  # after MOSTLY_ or ALL_
    kinds = [kind for kind in checkpoint.stored_types().values() if kind != "F32"]  # which norms always are
    return statistics.mode(kinds or ["F32"])


def _safetensors_level(checkpoint: Checkpoint) -> str:
    if quantization := checkpoint.quantization:
        return "FP8" if quantization.usual.is_fp8 else f"{quantization.name}-{quantization.usual.bits}bit"
    raw = with_text_config(checkpoint.read_json("config.json"))
    return _FLOAT_NAMES.get(str(raw.get("dtype") or raw.get("torch_dtype")), "F32")
