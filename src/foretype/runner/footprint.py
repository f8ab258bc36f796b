"""The memory that a model will take, from its config alone."""

import math
from typing import NamedTuple

from foretype.kernels.cpu.formats import STRIP, format_for_codes
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.kv.state_layout import StateLayout
from foretype.model.arithmetic import Arithmetic
from foretype.model.checkpoint import Checkpoint
from foretype.model.config import ModelConfig
from foretype.model.families import with_text_config
from foretype.model.tensor_names import expected_shape, sources_of_tensors, stays_in_floats
from foretype.model.transformers_support import count_parameters
from foretype.runner.gpu_capacity import Workspace

# Allowances, of which none has been measured on a card.
_LIBRARIES = 768 << 20  # the CUDA context, cuBLAS and loaded kernels
_SERVING = 768 << 20  # recorded graphs, attention's scratch, healing masks and staged transfers
_ALLOCATOR_SLACK = 1.5  # on activations, as freed blocks do not always suit the next tensor
_SAMPLER_BYTES = 8 << 10  # a row's results and ranking
_WIDENED_SLICE = 128 << 20  # of a quantized matrix, for a large step's product: WIDENED_BYTES in kernels/packed.py
_SCORED_CONTEXT = 4096  # that plain torch has room to attend over in a full step
# Of the self-check's run in float32.
_CHECKED_TOKENS = 320
_CHECKED_OUTPUTS = 16384  # of a matrix, that the reference back end widens at once


class _Stored(NamedTuple):
    bits: int  # 16 and 32 are floats
    group: int = 0  # inputs that share a scale; 0 for all
    has_offsets: bool = False


_GGUF_TYPES = {
    "F32": _Stored(32),
    "F16": _Stored(16),
    "BF16": _Stored(16),
    "Q2_K": _Stored(2, 16, True),
    "Q3_K": _Stored(3, 16),
    "Q4_0": _Stored(4, 32),
    "Q4_1": _Stored(4, 32, True),
    "Q4_K": _Stored(4, 32, True),
    "Q5_0": _Stored(5, 32),
    "Q5_1": _Stored(5, 32, True),
    "Q5_K": _Stored(5, 32, True),
    "Q6_K": _Stored(6, 16),
}
_IN_8_BITS = _Stored(8, 32)  # any other type


class Loading(NamedTuple):
    """The settings on which the weights' size depends."""

    backend: str
    number_bytes: int  # of --dtype
    arithmetic: Arithmetic
    ranks: int  # of a stage


def is_quantized(checkpoint: Checkpoint, loading: Loading) -> bool:
    return checkpoint.is_quantized or loading.arithmetic.quantize != "none"


def weight_bytes(checkpoint: Checkpoint, stage: ModelConfig, loading: Loading) -> int:
    """For one rank of the stage."""
    backend, number_bytes, arithmetic, ranks = loading
    if backend == "transformers":
        return count_parameters(checkpoint) * number_bytes
    types = checkpoint.stored_types()
    total = 0.0
    for name, sources in sources_of_tensors(stage).items():
        shape = expected_shape(stage, name)
        if len(shape) == 1 or stays_in_floats(name):
            total += 4 * math.prod(shape)
            continue
        is_merged = any(f"{source}.weight" in checkpoint.changes for source in sources)
        stored = _Stored(32) if is_merged else _stored_as(checkpoint, types, name, sources)
        if backend == "cpu" and name.endswith("qkv") and types and not is_merged:  # values may have their own format
            parts = (_stored_as(checkpoint, types, name, each) for each in (sources[:2], sources))
            narrow, wide = (_bits_on_cpus(stage, name, each, arithmetic) for each in parts)
            bits = narrow + (wide - narrow) * stage.kv_heads / (stage.heads + 2 * stage.kv_heads)
        elif backend == "cpu":
            bits = _bits_on_cpus(stage, name, stored, arithmetic)
        else:
            bits = _bits_in_torch(stored, arithmetic, number_bytes)
        total += math.prod(shape) * bits / 8 / (ranks if name[0].isdigit() else 1)
    return int(total)


def rotary_bytes(config: ModelConfig, context: int) -> int:
    return 4 * context * config.rotated_dim * len(set(config.windows)) if config.rope else 0


def gpu_workspace(config: ModelConfig, backend: str, number_bytes: int, context: int, is_quantized: bool) -> Workspace:
    """`config` is that of the rank's shard."""
    # An MLP's two halves and their product are held at once, beside the residual and the attention's rows.
    attention = 2 * (config.heads + config.kv_heads) * config.head_dim
    if net := config.delta_net:
        attention = max(attention + 2 * config.heads * config.head_dim, net.channels + 3 * net.value_width)
    mlp, experts = 3 * config.intermediate, config.experts
    if experts:
        dense = mlp if len(experts.layers) < config.layers else 0
        mlp = max(dense, experts.active * (3 * experts.width + config.hidden) + 3 * experts.shared_width)
    activations = int(_ALLOCATOR_SLACK * (mlp + attention + 4 * config.hidden))
    vocabulary = config.vocab_size if config.is_last_stage else 0
    fixed = _LIBRARIES + _SERVING
    if backend != "cuda":
        # Plain torch keeps more copies of everything, and attention's scores in float32.
        scores = 3 * 4 * config.heads * min(context, _SCORED_CONTEXT)
        fixed += _widened_bytes(config, is_quantized) if is_quantized else 0
        return Workspace(fixed, 2 * number_bytes * activations + scores, (2 * number_bytes + 4) * vocabulary, 0, 0)
    checked_kv = 2 * config.kv_layers * config.kv_heads * config.head_dim
    self_check = _widened_bytes(config, is_quantized) + 4 * _CHECKED_TOKENS * (2 * activations + checked_kv)
    checked_block = 4 * BLOCK_TOKENS * checked_kv
    self_check += StateLayout.of(config, checked_block).working_blocks * checked_block
    return Workspace(
        fixed=fixed + _WIDENED_SLICE * is_quantized,
        for_token=number_bytes * activations + _SAMPLER_BYTES,
        # Its logits, a copy in float32 for the penalties, and the sampler's summaries of that.
        for_sampled_row=int((number_bytes + 4.5) * vocabulary),
        for_sequence=4 * (context + blocks_for(context)),
        at_start=_LIBRARIES + self_check,
    )


def _widened_bytes(config: ModelConfig, is_quantized: bool) -> int:
    """What the reference back end takes to have the largest part of a matrix in float32."""
    inner = max(config.intermediate, config.heads * config.head_dim)
    weights = config.hidden * max(inner, min(max(2 * inner, config.vocab_size), _CHECKED_OUTPUTS))
    return weights * (8 if is_quantized else 4)  # unpacking also holds the codes, and a scale for each


def _stored_as(checkpoint: Checkpoint, gguf_types: dict[str, str], name: str, sources: list[str]) -> _Stored:
    if gguf_types:
        if name == "head" and checkpoint.base_config.tied_head:  # an adapter has untied it
            sources = sources_of_tensors(checkpoint.config)["embed"]
        parts = [_GGUF_TYPES.get(gguf_types[f"{source}.weight"], _IN_8_BITS) for source in sources]
        groups = [part.group for part in parts]
        return _Stored(max(part.bits for part in parts), min(groups), any(part.has_offsets for part in parts))
    if checkpoint.quantization and name[0].isdigit():  # quantizers nearly always leave embeddings and head alone
        if checkpoint.quantization.is_reordered:
            return _Stored(8, 32, True)
        scheme = checkpoint.quantization.scheme_of(f"model.{sources[0]}")
        has_offsets = checkpoint.quantization.name in ("AWQ", "GPTQ") or not scheme.is_symmetric
        return _Stored(scheme.bits, scheme.group, has_offsets)
    raw = with_text_config(checkpoint.read_json("config.json"))
    return _Stored(32 if (raw.get("dtype") or raw.get("torch_dtype") or "float32") == "float32" else 16)


def _bits_on_cpus(config: ModelConfig, name: str, stored: _Stored, arithmetic: Arithmetic) -> float:
    """For each weight, with its share of the scales. It follows kernels/cpu/strips.py."""
    eight = 8 + 32 / 192
    is_exact, is_in_a_layer = arithmetic.precision == "exact", name[0].isdigit()
    if stored.bits < 16:
        if is_exact:
            return 32
        kind = format_for_codes(stored.bits, stored.group, row_bits=8)
        return 8 * kind.strip_bytes(kind.group_inputs) / (STRIP * kind.group_inputs) if kind else eight
    if arithmetic.quantize != "none":
        return 4.5 if arithmetic.quantize == "int4" and name.endswith((".up", ".down")) else eight
    if name == config.head_name:
        return eight + (stored.bits if is_exact else eight)
    return stored.bits if is_exact or not is_in_a_layer else 32 / 3 + 32 / 192


def _bits_in_torch(stored: _Stored, arithmetic: Arithmetic, number_bytes: int) -> float:
    """It follows kernels/packed.py."""
    if stored.bits >= 16:
        return 8 if arithmetic.quantize == "int8" else 8 * number_bytes
    factor_bits = 8 * number_bytes * (1 + stored.has_offsets)
    return (4 if stored.bits <= 4 else 8) + (factor_bits / stored.group if stored.group else 0)
