"""The shapes of models that people serve, from their published configs, and models of those shapes with no weights."""

from dataclasses import replace

import numpy as np
import torch

from foretype.kernels.packed import pack
from foretype.kernels.torch_model import TorchModel
from foretype.model.families import parse_config
from foretype.model.tensor_names import expected_shape, sources_of_tensors, stays_in_floats
from support.quantizing import KINDS, quantize


def _config(family, layers, hidden, inner, heads, kv_heads, vocabulary, context, tied, **more):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
        "torch_dtype": "bfloat16",
    } | more


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
CONFIGS = {
    "Qwen2.5-Coder-1.5B": _config("qwen2", 28, 1536, 8960, 12, 2, 151_936, 32_768, True),
    "Qwen2.5-Coder-7B": _config("qwen2", 28, 3584, 18_944, 28, 4, 152_064, 32_768, False),
    "Qwen3-Coder-30B-A3B": _config(
        "qwen3_moe", 48, 2048, 6144, 32, 4, 151_936, 262_144, False, head_dim=128, **_EXPERTS
    ),
    "CodeGemma-2B": _config("gemma", 18, 2048, 16_384, 8, 1, 256_000, 8192, True, head_dim=256),
    "CodeGemma-7B": _config("gemma", 28, 3072, 24_576, 16, 16, 256_000, 8192, True, head_dim=256),
}
_DELTA_NET = {
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_MANY_EXPERTS = {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
HYBRID_CONFIGS = {
    "Qwen3.5-0.8B": _config("qwen3_5", 24, 1024, 3584, 8, 2, 248_320, 262_144, True, linear_num_value_heads=16)
    | _DELTA_NET,
    "Qwen3-Coder-Next": _config("qwen3_next", 48, 2048, 5120, 16, 2, 151_936, 262_144, False, linear_num_value_heads=32)
    | _DELTA_NET
    | _MANY_EXPERTS,
}


def model_without_weights(raw, card, dtype=torch.bfloat16, kind=None, only="", fp8_kv=False, context=4096):
    """Its matrices take no memory. Those with `only` in their name are quantized in that `kind`."""
    config = parse_config(raw)
    weights, packed = {}, {}
    for name in sources_of_tensors(config):
        shape = expected_shape(config, name)
        if ".experts." in name:
            if ".experts.0." not in name:
                continue
            name, shape = name.replace(".experts.0.", ".experts."), (config.experts.count * shape[0], shape[1])
        is_in_a_layer = name[0].isdigit() and not stays_in_floats(name)
        if len(shape) == 1:
            weights[name] = torch.zeros(shape)
        elif kind and only in name and is_in_a_layer:
            packed[name] = _unwritten_packed_matrix(shape, kind, dtype)
        else:
            weights[name] = torch.zeros(shape[1], dtype=dtype).expand(shape)
        if name.rpartition(".")[2] in config.biased:
            weights[f"{name}.bias"] = torch.zeros(shape[0], dtype=dtype if len(shape) > 1 else torch.float32)
    rotary = dict.fromkeys(config.windows if config.rope else (), torch.zeros(context, config.rotated_dim))
    options = {"packed": packed, "fp8_kv": fp8_kv, "has_fp8": card.architecture >= 89, "card": card}
    return TorchModel(config, weights, rotary, torch.device("cpu"), dtype, **options)


def _unwritten_packed_matrix(shape, kind, dtype):
    row = pack(quantize(np.arange(shape[1])[None] / 7, **KINDS[kind]), torch.device("cpu"), dtype)
    parts = {
        name: part.new_empty(shape[0], *part.shape[1:]) for name, part in vars(row).items() if torch.is_tensor(part)
    }
    return replace(row, **parts)
