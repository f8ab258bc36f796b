"""A GGUF file's metadata as the config.json of a native family."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from gguf import MODEL_ARCH, ExpertGatingFuncType

from foretype.model.config import Json
from foretype.model.gguf_file.header import TensorInfo, damaged
from foretype.protocol.errors import StartupError

_Value = TypeVar("_Value", int, float, bool, str)
_MOST_EXPERTS = 4096
_STARCODER2_WINDOW = 4096  # that of every published size; the converter does not record it
_MELLUM_PERIOD = 4  # llama.cpp's default: the last of so many layers has no window
_YARN_OPTIONS = {"attn_factor": "attention_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
# Each changes the arithmetic in a way that no native family does, unless it has a value given here.
_FIXED = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "router_logit_softcapping": (0,),
    "expert_gating_func": (ExpertGatingFuncType.SOFTMAX,),
    "expert_group_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "swiglu_clamp_exp": (0,),
    "use_parallel_residual": (False,),
}
_FIXED_OUTSIDE_GRANITE = {
    "attention.scale": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
}
_WINDOW_PATTERN = "attention.sliding_window_pattern"


class Described:
    """The metadata under the architecture's prefix, and the list of tensors."""

    def __init__(self, name: str, metadata: Json, tensors: Mapping[str, TensorInfo]) -> None:
        self.name, self.tensors = name, tensors
        if metadata.get("general.type") == "adapter":
            raise StartupError(
                f"{name} is a LoRA adapter in GGUF, and only PEFT's are applied; "
                "merge it into its base model with llama-export-lora, and give --model the result"
            )
        self.architecture = str(metadata.get("general.architecture"))
        if self.architecture not in ARCHITECTURES:
            raise StartupError(
                f"the GGUF architecture {self.architecture!r} of {name} is not supported; "
                f"use the model's safetensors, or a file of one of: {', '.join(ARCHITECTURES)}"
            )
        prefix = f"{self.architecture}."
        self.values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        for key, value in self.values.items():
            # A number may be given once for each layer. The decoder needs them all to be equal.
            if isinstance(value, list) and len(set(value)) == 1 and key != _WINDOW_PATTERN:
                self.values[key] = value[0]
        self.layers = self.get("block_count", int) - self.get("nextn_predict_layers", int, 0)
        if not 0 < self.layers <= len(tensors):
            raise damaged(name, f"it claims {self.layers} layers, and has {len(tensors)} tensors")

    def get(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        """A number is positive. As in llama.cpp, 0 stands for the default."""
        value: Any = self.values.get(key)
        if default is not None and (value is None or (value == 0 and kind is not bool)):
            return default
        if value is None:
            raise damaged(self.name, f"it lacks {self.architecture}.{key}")
        is_right_kind = type(value) is kind
        if not is_right_kind or (kind in (int, float) and not 0 < value < math.inf):
            raise self.refusal(key)
        return cast(_Value, value)

    def refusal(self, key: str) -> StartupError:
        value = str(self.values[key])[:80]
        return StartupError(f"{self.name} sets {self.architecture}.{key} to {value}, which is not supported")

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.tensors:
            raise damaged(self.name, f"it lacks the tensor {tensor}")
        return self.tensors[tensor].shape


def make_config(file: Described) -> Json:
    for key, usual in (_FIXED if file.architecture == "granite" else _FIXED | _FIXED_OUTSIDE_GRANITE).items():
        if key in file.values and file.values[key] not in usual:
            raise file.refusal(key)
    architecture = ARCHITECTURES[file.architecture]
    shared = {
        "model_type": architecture.family,
        "vocab_size": file.shape("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    return shared | architecture.config(file)


def _rotary(file: Described, may_be_partial: bool = False) -> Json:
    hidden, heads = file.get("embedding_length", int), file.get("attention.head_count", int)
    head_dim = file.get("attention.key_length", int, hidden // heads)
    rotated_dim = file.get("rope.dimension_count", int, head_dim)
    if rotated_dim != head_dim and not may_be_partial:
        raise file.refusal("rope.dimension_count")
    return {
        "hidden_size": hidden,
        "intermediate_size": file.get(
            "feed_forward_length", int, file.get("expert_feed_forward_length", int, 0) or None
        ),
        "num_hidden_layers": file.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": file.get("attention.head_count_kv", int, heads),
        "head_dim": head_dim,
        "max_position_embeddings": file.get("context_length", int),
        "rope_parameters": _rope(file) | ({"partial_rotary_factor": rotated_dim / head_dim} if may_be_partial else {}),
    } | _windows(file)


def _windows(file: Described) -> Json:
    """Most converters record no window."""
    if not (window := file.get("attention.sliding_window", int, 0)):
        return {}
    if not isinstance(windowed := file.values.get(_WINDOW_PATTERN), list):
        period = file.get(_WINDOW_PATTERN, int, _MELLUM_PERIOD if file.architecture == "mellum" else 0)
        windowed = [not period or (layer + 1) % period for layer in range(file.layers)]
    if len(windowed) < file.layers:
        raise file.refusal(_WINDOW_PATTERN)
    kinds = ["sliding_attention" if each else "full_attention" for each in windowed[: file.layers]]
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}


def _rope(file: Described) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", float, 10_000.0)}
    kind = file.get("rope.scaling.type", str, "linear")
    factor = file.get("rope.scaling.factor", float, file.get("rope.scale_linear", float, 1.0))  # its older name
    if kind not in ("none", "linear", "yarn"):
        raise file.refusal("rope.scaling.type")
    if kind == "none" or factor == 1:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = file.get("rope.scaling.original_context_length", int, file.get("context_length", int))
        truncate = file.get("rope.scaling.yarn_truncate", bool, True)
        rope |= {"original_max_position_embeddings": original, "truncate": truncate}
        for key, option in _YARN_OPTIONS.items():
            if value := file.get(f"rope.scaling.yarn_{key}", float, 0.0):
                rope[option] = value
    return rope


def _llama(file: Described, may_be_partial: bool = False) -> Json:
    return _rotary(file, may_be_partial) | {
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon", float),
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }


def _granite(file: Described) -> Json:
    if not file.get("rope.scaling.finetuned", bool, True):  # for Granite, this turns RoPE off
        raise file.refusal("rope.scaling.finetuned")
    config = _llama(file)
    return config | {
        "attention_multiplier": file.get("attention.scale", float, config["head_dim"] ** -0.5),
        "embedding_multiplier": file.get("embedding_scale", float, 1.0),
        "residual_multiplier": file.get("residual_scale", float, 1.0),
        "logits_scaling": file.get("logit_scale", float, 1.0),
    }


def _qwen3_moe(file: Described) -> Json:
    return _llama(file) | _experts(file)


def _experts(file: Described) -> Json:
    """In GGUF, every layer has them."""
    shape = file.shape("blk.0.ffn_down_exps.weight")
    if len(shape) != 3 or shape[0] != file.get("expert_count", int) or shape[0] > _MOST_EXPERTS:
        raise damaged(file.name, f"its experts have the shape {shape}")
    return {
        "num_experts": shape[0],
        "num_experts_per_tok": file.get("expert_used_count", int),
        "moe_intermediate_size": shape[2],
        "norm_topk_prob": file.get("expert_weights_norm", bool, True),
    }


def _qwen3_5(file: Described) -> Json:
    value_heads = file.get("ssm.time_step_rank", int)
    config = _llama(file, may_be_partial=True) | {
        "attention_bias": any(name.endswith(".attn_q.bias") for name in file.tensors),
        "linear_num_key_heads": file.get("ssm.group_count", int),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.get("ssm.state_size", int),
        "linear_value_head_dim": file.get("ssm.inner_size", int) // value_heads,
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel", int),
    }
    # Files say which layers are which in several ways, and their tensors always do.
    is_recurrent = [f"blk.{layer}.ssm_a" in file.tensors for layer in range(file.layers)]
    return config | {"layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent]}


def _hybrid_with_experts(file: Described) -> Json:
    shared_width = file.shape("blk.0.ffn_down_shexp.weight")[-1]
    return _qwen3_5(file) | _experts(file) | {"shared_expert_intermediate_size": shared_width}


def _mellum(file: Described) -> Json:
    config = _qwen3_moe(file)
    rope = config["rope_parameters"]
    unscaled = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", float, rope["rope_theta"])}
    return config | {"rope_parameters": {"full_attention": rope, "sliding_attention": unscaled}}


def _starcoder2(file: Described) -> Json:
    return _rotary(file) | {
        "norm_epsilon": file.get("attention.layer_norm_epsilon", float),
        "use_bias": "blk.0.attn_q.bias" in file.tensors,
        "sliding_window": file.get("attention.sliding_window", int, _STARCODER2_WINDOW),
    }


def _gpt2(file: Described) -> Json:
    return {
        "n_embd": file.get("embedding_length", int),
        "n_inner": file.get("feed_forward_length", int),
        "n_layer": file.layers,
        "n_head": file.get("attention.head_count", int),
        "n_positions": file.get("context_length", int),
        "layer_norm_epsilon": file.get("attention.layer_norm_epsilon", float),
    }


class Architecture(NamedTuple):
    family: str
    config: Callable[[Described], Json]
    tensor_names: MODEL_ARCH
    pairs_neighbours: bool = False  # RoPE turns rows 2i and 2i + 1 of a head, and not its two halves
    tiles_value_heads: bool = False  # a delta net's value heads are not grouped by their key head


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, MODEL_ARCH.LLAMA, pairs_neighbours=True),
    "qwen2": Architecture("qwen2", _llama, MODEL_ARCH.QWEN2),
    "qwen3": Architecture("qwen3", _llama, MODEL_ARCH.QWEN3),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe, MODEL_ARCH.QWEN3MOE),
    "qwen3next": Architecture("qwen3_next", _hybrid_with_experts, MODEL_ARCH.QWEN3MOE),
    "qwen35": Architecture("qwen3_5", _qwen3_5, MODEL_ARCH.QWEN3, tiles_value_heads=True),
    "qwen35moe": Architecture("qwen3_5_moe", _hybrid_with_experts, MODEL_ARCH.QWEN3MOE, tiles_value_heads=True),
    "mellum": Architecture("mellum", _mellum, MODEL_ARCH.QWEN3MOE),
    "gemma": Architecture("gemma", _llama, MODEL_ARCH.LLAMA),  # the same names, and one for a head of its own
    "granite": Architecture("granite", _granite, MODEL_ARCH.GRANITE, pairs_neighbours=True),
    "starcoder2": Architecture("starcoder2", _starcoder2, MODEL_ARCH.STARCODER2),
    "starcoder": Architecture("gpt_bigcode", _gpt2, MODEL_ARCH.STARCODER),
    "gpt2": Architecture("gpt2", _gpt2, MODEL_ARCH.GPT2),
}
