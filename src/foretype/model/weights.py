"""Reads a checkpoint's tensors under the decoder's own names.

Matrices are [outputs, inputs] in the checkpoint's dtype. Query, key and value are fused into `qkv`, and a gated
MLP's gate and up into `up`, gate first. A bias is its matrix's or norm's name with `.bias`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foretype.model.checkpoint import Checkpoint
from foretype.model.config import ModelConfig
from foretype.protocol.errors import StartupError

Tensor = NDArray[Any]

_FLOATS = ("BF16", "F16", "F32", "F64")


def read_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """Yields one tensor at a time, so that a model is never in memory twice.

    As in transformers, the config decides which tensors the model has, and any others in the files are ignored.
    """
    try:
        yield from _decoder_tensors(checkpoint.config, _Stored(checkpoint))
    except (StartupError, OSError):
        checkpoint.check_unchanged()  # a file that is being replaced looks damaged or missing
        raise
    checkpoint.check_unchanged()


class _Stored:
    """The tensors in a checkpoint's files, by their names without the model's prefix."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Gives numpy the bfloat16 that safetensors asks it for. Loading it takes a second or two, which a worker that
        # finds its weights already packed should not spend.
        import ml_dtypes  # noqa: F401

        self.model = checkpoint.model
        self._places: dict[str, tuple[Any, str]] = {}
        try:
            files = [safe_open(path, framework="numpy") for path in checkpoint.weight_files]
        except SafetensorError as error:
            raise StartupError(f"the weights of {self.model} are damaged ({error}); download them again") from None
        for file in files:
            for key in file.keys():  # noqa: SIM118  (not a mapping)
                name = key.removeprefix("model.").removeprefix("transformer.")
                if name in self._places:
                    raise StartupError(f"the weights of {self.model} hold {key} twice")
                self._places[name] = file, key

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> Tensor:
        if name not in self._places:
            raise StartupError(f"the weights of {self.model} lack {name}, which config.json implies")
        file, key = self._places[name]
        if (dtype := file.get_slice(key).get_dtype()) not in _FLOATS:
            raise StartupError(
                f"the tensor {key} of {self.model} has the type {dtype}; use the model's unquantized weights"
            )
        tensor: Tensor = file.get_tensor(key)
        return tensor

    def read_fused(self, names: list[str]) -> Tensor:
        parts = [self.read(name) for name in names]
        if len(parts) == 1:
            return parts[0]
        if len({part.shape[1:] for part in parts}) > 1:
            raise StartupError(f"the shapes of {', '.join(names)} in {self.model} do not fit each other")
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        return np.concatenate(parts)


def _decoder_tensors(config: ModelConfig, stored: _Stored) -> Iterator[tuple[str, Tensor]]:
    for name, sources in _sources(config).items():
        weight = _in_decoder_order(config, name, stored.read_fused([f"{source}.weight" for source in sources]))
        _check_shape(name, weight, _expected_shape(config, name))
        is_also_the_head = name == "embed" and config.tied_head and "lm_head.weight" in stored
        if is_also_the_head and not np.array_equal(stored.read("lm_head.weight"), weight):
            raise StartupError(
                f"lm_head.weight of {stored.model} differs from its embeddings, yet config.json ties the two; "
                "set tie_word_embeddings to false, or remove that tensor"
            )
        yield name, weight
        if name.rpartition(".")[2] in config.biased:
            bias = stored.read_fused([f"{source}.bias" for source in sources])
            _check_shape(f"{name}.bias", bias, weight.shape[:1])
            yield f"{name}.bias", _in_decoder_order(config, name, bias)


def _sources(config: ModelConfig) -> dict[str, list[str]]:
    if config.rope:
        top, prefix = {"embed": ["embed_tokens"], "final_norm": ["norm"]}, "layers"
        layer = {
            "attention_norm": ["input_layernorm"],
            "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            "out": ["self_attn.o_proj"],
            "mlp_norm": ["post_attention_layernorm"],
            "up": ["mlp.gate_proj", "mlp.up_proj"] if config.gated else ["mlp.c_fc"],
            "down": ["mlp.down_proj"] if config.gated else ["mlp.c_proj"],
        }
        if config.family == "qwen3":
            layer |= {"query_norm": ["self_attn.q_norm"], "key_norm": ["self_attn.k_norm"]}
    else:
        top, prefix = {"embed": ["wte"], "positions": ["wpe"], "final_norm": ["ln_f"]}, "h"
        layer = {
            "attention_norm": ["ln_1"],
            "qkv": ["attn.c_attn"],
            "out": ["attn.c_proj"],
            "mlp_norm": ["ln_2"],
            "up": ["mlp.c_fc"],
            "down": ["mlp.c_proj"],
        }
    layers = {
        f"{index}.{name}": [f"{prefix}.{index}.{source}" for source in sources]
        for index in range(config.layers)
        for name, sources in layer.items()
    }
    return layers | top | ({} if config.tied_head else {"head": ["lm_head"]})


def _in_decoder_order(config: ModelConfig, name: str, tensor: Tensor) -> Tensor:
    if config.family == "gpt2" and name[0].isdigit():
        return tensor.T  # its Conv1D stores [inputs, outputs]
    if config.family == "gpt_bigcode" and config.kv_heads > 1 and name.endswith("qkv"):
        by_head = tensor.reshape(config.heads, 3, config.head_dim, -1)
        return by_head.swapaxes(0, 1).reshape(tensor.shape)
    return tensor


def _expected_shape(config: ModelConfig, name: str) -> tuple[int, ...]:
    return {
        "embed": (config.vocab_size, config.hidden),
        "head": (config.vocab_size, config.hidden),
        "positions": (config.context, config.hidden),
        "qkv": ((config.heads + 2 * config.kv_heads) * config.head_dim, config.hidden),
        "out": (config.hidden, config.heads * config.head_dim),
        "up": (config.intermediate * (2 if config.gated else 1), config.hidden),
        "down": (config.hidden, config.intermediate),
        "query_norm": (config.head_dim,),
        "key_norm": (config.head_dim,),
    }.get(name.rpartition(".")[2], (config.hidden,))


def _check_shape(name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
    """Kernels trust the config, so a tensor that disagrees with it must not reach them."""
    if tensor.shape != expected:
        raise StartupError(f"the weight {name} has shape {tensor.shape}, but config.json implies {expected}")
