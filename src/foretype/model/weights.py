"""Reads a checkpoint's tensors under the decoder's own names.

Matrices are [outputs, inputs], in the checkpoint's dtype or quantized as it has them. Query, key and value are fused
into `qkv`, and a gated MLP's gate and up into `up`, gate first. A bias is its matrix's or norm's name with `.bias`.
Where a checkpoint scales an MLP's activations, `up.gains` multiplies them.

A delta net layer's `rates` give each head's logit for writing, and then each one's for forgetting. Its `decay` has
each head's negative rate, and then each one's bias. Its `convolution` is [taps, channels] in one row, the oldest first.
"""

from collections.abc import Iterator

import numpy as np

from foretype.model.checkpoint import Checkpoint
from foretype.model.config import ModelConfig
from foretype.model.stored import open_tensors
from foretype.model.tensor_names import (
    activation_scales_of,
    expected_shape,
    has_bias,
    sources_of_tensors,
    stays_in_floats,
    weight_key,
)
from foretype.model.tensors import Quantized, StoredTensors, Weight, as_float32, concatenate
from foretype.protocol.errors import StartupError


def read_weights(checkpoint: Checkpoint, config: ModelConfig | None = None) -> Iterator[tuple[str, Weight]]:
    """Yields one tensor at a time, so that a model is never in memory twice. `config` may be that of one stage."""
    try:
        yield from _decoder_tensors(config or checkpoint.config, open_tensors(checkpoint), checkpoint.model)
    except (StartupError, OSError):
        checkpoint.check_unchanged()  # a file that is being replaced looks damaged or missing
        raise
    checkpoint.check_unchanged()


def _decoder_tensors(config: ModelConfig, stored: StoredTensors, model: str) -> Iterator[tuple[str, Weight]]:
    def read_fused(name: str, names: list[str]) -> Weight:
        parts = [stored.read(each) for each in names]
        if config.delta_net and ".q_proj." in names[0]:
            parts[0] = _queries_or_gates(config, name, parts[0])
        if len({part.shape[1:] for part in parts}) > 1:
            raise StartupError(f"the shapes of {', '.join(names)} in {model} do not fit each other")
        return concatenate(parts)

    for name, sources in sources_of_tensors(config).items():
        weight = _in_decoder_form(config, name, read_fused(name, [weight_key(source) for source in sources]))
        _check_shape(name, weight, expected_shape(config, name))
        is_also_the_head = name == "embed" and config.tied_head and "lm_head.weight" in stored
        if is_also_the_head and not _are_equal(stored.read("lm_head.weight"), weight):
            raise StartupError(
                f"lm_head.weight of {model} differs from its embeddings, yet config.json ties the two; "
                "set tie_word_embeddings to false, or remove that tensor"
            )
        yield name, weight
        if has_bias(config, name):
            bias = read_fused(name, [f"{source}.bias" for source in sources])
            _check_shape(f"{name}.bias", bias, weight.shape[:1])
            yield f"{name}.bias", _in_decoder_form(config, name, bias)
        if (scales := activation_scales_of(config, name, sources)) and scales in stored:
            divisors = as_float32(stored.read(scales))
            if divisors.shape != weight.shape[:1] or not (divisors > 0).all():
                raise StartupError(f"the tensor {scales} of {model} is not {len(weight)} positive numbers")
            yield f"{name}.gains", 1 / divisors


def _queries_or_gates(config: ModelConfig, name: str, both: Weight) -> Weight:
    _check_shape(name, both, (2 * config.heads * config.head_dim, *both.shape[1:]))
    by_head = np.arange(len(both)).reshape(config.heads, 2, config.head_dim)
    return both[by_head[:, int(name.endswith("gate"))].ravel()]


def _in_decoder_form(config: ModelConfig, name: str, weight: Weight) -> Weight:
    if name.endswith("convolution"):
        return as_float32(weight).T.ravel()  # from [channels, 1, taps]
    if name.endswith("decay"):
        rates, biases = np.array_split(as_float32(weight), 2)
        return np.concatenate([-np.exp(rates), biases])
    if name.endswith("_norm") and not name.endswith("delta_norm") and (config.norm_offset or config.logit_scale != 1):
        scale = config.logit_scale if name == "final_norm" else 1.0
        return (as_float32(weight) + np.float32(config.norm_offset)) * np.float32(scale)
    if stays_in_floats(name) and isinstance(weight, Quantized):
        return as_float32(weight)
    if config.family == "gpt2" and name[0].isdigit() and not isinstance(weight, Quantized):
        return weight.T  # its Conv1D stores [inputs, outputs]
    if config.family == "gpt_bigcode" and config.kv_heads > 1 and name.endswith("qkv"):
        by_head = np.arange(len(weight)).reshape(config.heads, 3, config.head_dim)
        return weight[by_head.swapaxes(0, 1).ravel()]
    return weight


def _are_equal(first: Weight, second: Weight) -> bool:
    if isinstance(first, Quantized) or isinstance(second, Quantized):
        return np.array_equal(as_float32(first), as_float32(second))
    return np.array_equal(first, second)


def _check_shape(name: str, tensor: Weight, expected: tuple[int, ...]) -> None:
    """Kernels trust the config, so a tensor that disagrees with it must not reach them."""
    if tensor.shape != expected:
        raise StartupError(f"the weight {name} has shape {tensor.shape}, but config.json implies {expected}")
