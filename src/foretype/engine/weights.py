"""Reads a checkpoint's tensors under the decoder's own names.

Matrices are [outputs, inputs] in the checkpoint's dtype. Query, key and value are fused into `qkv`, and a gated
MLP's gate and up into `up`, gate first. A bias is its matrix's or norm's name with `.bias`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foretype.errors import StartupError
from foretype.model.checkpoint import Checkpoint
from foretype.model.config import ModelConfig

Tensor = NDArray[Any]


def read_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """Yields one tensor at a time, so that a model is never in memory twice."""
    # Gives numpy the bfloat16 that safetensors asks it for. Loading it takes a second or two, which a worker that
    # finds its weights already packed should not spend.
    import ml_dtypes  # noqa: F401

    config = checkpoint.config
    try:
        files = [safe_open(path, framework="numpy") for path in checkpoint.weight_files]
    except SafetensorError as error:
        raise StartupError(f"the weights of {checkpoint.model} are damaged ({error}); download them again") from None
    stored = {
        key.removeprefix("model.").removeprefix("transformer."): (file, key)
        for file in files
        for key in file.keys()  # noqa: SIM118  (not a mapping)
    }
    for name, sources in _sources(config).items():
        for suffix, target in ((".weight", name), (".bias", f"{name}.bias")):
            keys = [source + suffix for source in sources]
            if all(key in stored for key in keys):
                parts = [stored[key][0].get_tensor(stored[key][1]) for key in keys]
                tensor = _in_decoder_order(config, name, np.concatenate(parts) if len(parts) > 1 else parts[0])
                if suffix == ".weight":
                    _check_shape(config, name, tensor)
                yield target, tensor
            elif suffix == ".weight":
                raise StartupError(f"the weights of {checkpoint.model} lack {' or '.join(keys)}")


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


def _check_shape(config: ModelConfig, name: str, tensor: Tensor) -> None:
    """Kernels trust the config, so a tensor that disagrees with it must not reach them."""
    expected = {
        "embed": (config.vocab_size, config.hidden),
        "head": (config.vocab_size, config.hidden),
        "positions": (config.context, config.hidden),
        "qkv": ((config.heads + 2 * config.kv_heads) * config.head_dim, config.hidden),
        "out": (config.hidden, config.heads * config.head_dim),
        "up": (tensor.shape[0], config.hidden),
        "down": (config.hidden, tensor.shape[-1]),
        "query_norm": (config.head_dim,),
        "key_norm": (config.head_dim,),
    }.get(name.rpartition(".")[2], (config.hidden,))
    if tensor.shape != expected:
        raise StartupError(f"the weight {name} has shape {tensor.shape}, but config.json implies {expected}")
