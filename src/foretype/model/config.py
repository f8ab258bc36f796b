"""What each supported family's config.json means, in the one decoder's terms.

It is read directly: importing transformers would cost every service seconds and hundreds of megabytes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from foretype.protocol.errors import StartupError

Json = dict[str, Any]

_ACTIVATIONS = {"silu": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu"}
_ATTENTION, _MLP = frozenset({"qkv", "out"}), frozenset({"up", "down"})
_NORMS = frozenset({"attention_norm", "mlp_norm", "final_norm"})
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    context: int
    hidden: int
    intermediate: int  # the MLP's width
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # for each layer, how many positions attention sees; 0 for all
    norm_eps: float
    activation: str  # "silu", or "gelu" in its tanh form
    gated: bool
    centered_norm: bool  # LayerNorm rather than RMSNorm
    tied_head: bool
    attention_scale: float
    biased: frozenset[str]  # the matrices and norms that have a bias, by the decoder's names
    rope: Json = field(default_factory=dict)  # empty when positions are learned

    @property
    def layers(self) -> int:
        return len(self.windows)


def parse_config(raw: Json) -> ModelConfig:
    family = raw.get("model_type")
    if family not in _FAMILIES:
        name = ", ".join(raw.get("architectures") or []) or "this architecture"
        raise StartupError(f"{name} (model_type {family!r}) is not supported; use one of: {', '.join(_FAMILIES)}")
    for section in ("quantization_config", "compression_config", "quantization"):
        if quantization := raw.get(section):
            method = quantization.get("quant_method", "quantized") if isinstance(quantization, dict) else quantization
            raise StartupError(
                f"{method} checkpoints ({section} in config.json) are not supported; use the unquantized weights"
            )
    try:
        return _FAMILIES[family](raw)
    except KeyError as missing:
        raise StartupError(f"config.json of this {family} model lacks {missing}") from None


def _rotary_family(raw: Json) -> ModelConfig:
    starcoder = raw["model_type"] == "starcoder2"
    heads = raw["num_attention_heads"]
    head_dim = raw.get("head_dim") or (128 if raw["model_type"] == "qwen3" else raw["hidden_size"] // heads)
    rope = _rope(raw)
    context = raw["max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        context = max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return ModelConfig(
        family=raw["model_type"],
        vocab_size=raw["vocab_size"],
        context=context,
        hidden=raw["hidden_size"],
        intermediate=raw["intermediate_size"],
        heads=heads,
        kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        windows=_windows(raw),
        norm_eps=raw.get("norm_epsilon", 1e-5) if starcoder else raw.get("rms_norm_eps", 1e-6),
        activation=_activation(raw.get("hidden_act", "gelu_pytorch_tanh" if starcoder else "silu")),
        gated=not starcoder,
        centered_norm=starcoder,
        tied_head=raw.get("tie_word_embeddings", starcoder),
        attention_scale=head_dim**-0.5,
        biased=_biased(raw),
        rope=rope,
    )


def _biased(raw: Json) -> frozenset[str]:
    family, none = raw["model_type"], frozenset[str]()
    if family == "starcoder2":
        return _NORMS | (_ATTENTION | _MLP if raw.get("use_bias", True) else none)
    if family == "qwen2":
        return frozenset({"qkv"})
    attention = _ATTENTION if family != "mistral" and raw.get("attention_bias") else none
    return attention | (_MLP if family == "llama" and raw.get("mlp_bias") else none)


def _learned_position_family(raw: Json) -> ModelConfig:
    for option in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if raw.get(option):
            raise StartupError(f"{raw['model_type']} models with {option} are not supported")
    head_dim = raw["n_embd"] // raw["n_head"]
    multi_query = raw["model_type"] == "gpt_bigcode" and raw.get("multi_query", True)
    return ModelConfig(
        family=raw["model_type"],
        vocab_size=raw["vocab_size"],
        context=raw["n_positions"],
        hidden=raw["n_embd"],
        intermediate=raw.get("n_inner") or 4 * raw["n_embd"],
        heads=raw["n_head"],
        kv_heads=1 if multi_query else raw["n_head"],
        head_dim=head_dim,
        windows=(0,) * raw["n_layer"],
        norm_eps=raw.get("layer_norm_epsilon", 1e-5),
        activation=_activation(raw.get("activation_function", "gelu_new")),
        gated=False,
        centered_norm=True,
        tied_head=raw.get("tie_word_embeddings", True),
        attention_scale=head_dim**-0.5 if raw.get("scale_attn_weights", True) else 1.0,
        biased=_NORMS | _ATTENTION | _MLP,
    )


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _windows(raw: Json) -> tuple[int, ...]:
    layers: int = raw["num_hidden_layers"]
    window: int = raw.get("sliding_window", 4096 if raw["model_type"] == "mistral" else 0) or 0
    if raw["model_type"] in ("mistral", "starcoder2"):
        return (window,) * layers
    if raw["model_type"] == "llama" or not raw.get("use_sliding_window"):
        return (0,) * layers
    if kinds := raw.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
    return tuple(window if layer >= raw.get("max_window_layers", 28) else 0 for layer in range(layers))


def _rope(raw: Json) -> Json:
    """One spelling for what transformers 4 calls rope_scaling and transformers 5 rope_parameters."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {
        "rope_theta": raw.get("rope_theta", 10_000.0),
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": raw["max_position_embeddings"],
        **{key: value for key, value in given.items() if value is not None},
    }
    if rope["rope_type"] not in _ROPE_TYPES:
        raise StartupError(f"RoPE scaling {rope['rope_type']!r} is not supported; supported: {', '.join(_ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor", 1)) != 1:
        raise StartupError("models with a partial_rotary_factor are not supported")
    return rope


_FAMILIES: dict[str, Callable[[Json], ModelConfig]] = {
    "llama": _rotary_family,
    "qwen2": _rotary_family,
    "qwen3": _rotary_family,
    "mistral": _rotary_family,
    "starcoder2": _rotary_family,
    "gpt_bigcode": _learned_position_family,
    "gpt2": _learned_position_family,
}
