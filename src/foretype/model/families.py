"""What each native family's config.json means, in the one decoder's terms.

It is read directly: importing transformers would cost every service seconds and hundreds of megabytes.
"""

from collections.abc import Callable
from dataclasses import replace

from foretype.model.config import DeltaNet, Experts, Json, ModelConfig
from foretype.model.other_families import parse_other_config
from foretype.protocol.errors import StartupError

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
}
_ATTENTION, _MLP = frozenset({"qkv", "out"}), frozenset({"up", "down"})
_NORMS = frozenset({"attention_norm", "mlp_norm", "final_norm"})
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_ROPE_OPTIONS = {
    *("type", "rope_type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor"),
    *("low_freq_factor", "high_freq_factor", "divisors"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
    *("finetuned", "mrope_section", "mrope_interleaved"),  # these change nothing for text
}
# Options of transformers, and of models that borrow a native family's model_type, which the decoder does not have.
# Each may be absent, null, or have one of these values.
_FIXED: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "add_cross_attention": (False,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "per_layer_config": ({}, []),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "clip_qkv": (0,),
    "alibi": (False,),
    "attention_chunk_size": (0,),
    "rope_interleaved": (False,),
    "rotary_pct": (1,),
    "position_embedding_type": ("rope", "learned_absolute", "absolute"),
    "routed_scaling_factor": (1,),
    "scoring_func": ("softmax",),
}
_FIXED_OUTSIDE_GRANITE: dict[str, tuple[object, ...]] = {
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "attention_multiplier": (),
}
_FIXED_IN_HYBRIDS: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),  # the convolution has the same one
    "output_gate_type": ("silu", "swish"),
    "attn_output_gate": (True,),
}


def parse_config(raw: Json) -> ModelConfig:
    family = raw.get("model_type")
    if family not in NATIVE_FAMILIES:
        try:
            return parse_other_config(raw)
        except StartupError as refusal:
            raise StartupError(f"{refusal}; the native families are {', '.join(NATIVE_FAMILIES)}") from None
    raw = with_text_config(raw)
    for option, usual in (_FIXED if family == "granite" else _FIXED | _FIXED_OUTSIDE_GRANITE).items():
        if raw.get(option) not in (None, *usual):
            raise StartupError(f"{family} models with {option} {str(raw[option])[:80]} are not supported")
    try:
        return NATIVE_FAMILIES[family](raw)
    except KeyError as missing:
        raise StartupError(f"config.json of this {family} model lacks {missing}") from None


def with_text_config(raw: Json) -> Json:
    """A model that also reads images keeps its decoder's settings one level down. The whole's own go first."""
    text = raw.get("text_config")
    return text | {key: value for key, value in raw.items() if value is not None} if isinstance(text, dict) else raw


def _plain(raw: Json) -> ModelConfig:
    """RoPE, RMSNorm and a gated MLP, with no bias. Most families are a few changes to this."""
    heads = raw["num_attention_heads"]
    head_dim = raw.get("head_dim") or raw["hidden_size"] // heads
    rope = _rope(raw, raw.get("rope_scaling") or raw.get("rope_parameters") or {})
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
        windows=_windows(raw, raw.get("sliding_window") if raw.get("layer_types") else 0),
        norm_eps=raw.get("rms_norm_eps", 1e-6),
        activation=_activation(raw.get("hidden_act", "silu")),
        gated=True,
        centered_norm=False,
        tied_head=raw.get("tie_word_embeddings", False),
        attention_scale=head_dim**-0.5,
        biased=frozenset(),
        rope=rope,
    )


def _llama(raw: Json) -> ModelConfig:
    return replace(_plain(raw), biased=_attention_biases(raw) | (_MLP if raw.get("mlp_bias") else frozenset()))


def _mistral(raw: Json) -> ModelConfig:
    return replace(_plain(raw), windows=_windows(raw, raw.get("sliding_window", 4096)))


def _qwen2(raw: Json) -> ModelConfig:
    return replace(_plain(raw), windows=_qwen_windows(raw), biased=frozenset({"qkv"}))


def _qwen3(raw: Json) -> ModelConfig:
    plain = _plain(raw | {"head_dim": raw.get("head_dim") or 128})
    return replace(plain, windows=_qwen_windows(raw), biased=_attention_biases(raw), normed_heads=True)


def _qwen3_moe(raw: Json) -> ModelConfig:
    windows = _windows(raw, _qwen_window(raw))
    experts = _experts(raw, _sparse_layers(raw), normalized=raw.get("norm_topk_prob", False))
    return replace(_plain(raw), windows=windows, biased=_attention_biases(raw), normed_heads=True, experts=experts)


def _qwen3_5(raw: Json) -> ModelConfig:
    rope = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    rotated_share = rope.pop("partial_rotary_factor", None) or raw.get("partial_rotary_factor") or 0.25
    as_plain = {"rope_scaling": rope, "rope_parameters": None, "partial_rotary_factor": 1, "layer_types": None}
    config = replace(
        _plain(raw | as_plain | {"head_dim": raw.get("head_dim") or 256}),
        biased=_ATTENTION | {"gate"} if raw.get("attention_bias") else frozenset(),
        normed_heads=True,
        rotated_share=rotated_share,
        norm_offset=1.0,
        delta_net=_delta_net(raw),
    )
    for option, usual in _FIXED_IN_HYBRIDS.items():
        if raw.get(option) not in (None, *usual):
            raise StartupError(f"{config.family} models with {option} {str(raw[option])[:80]} are not supported")
    if config.rotated_dim % 2 or not 0 < config.rotated_dim <= config.head_dim:
        raise StartupError(f"partial_rotary_factor {rotated_share} does not give whole pairs of a head's dimensions")
    return config


def _qwen3_next(raw: Json) -> ModelConfig:
    experts = _experts(raw, _sparse_layers(raw), normalized=raw.get("norm_topk_prob", True))
    shared = experts and replace(experts, shared_width=raw["shared_expert_intermediate_size"])
    return replace(_qwen3_5(raw), experts=shared)


def _qwen3_5_moe(raw: Json) -> ModelConfig:
    """Every layer has experts."""
    fixed = {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}
    return _qwen3_next(raw | fixed | {"intermediate_size": raw["moe_intermediate_size"]})


def _mellum(raw: Json) -> ModelConfig:
    """The Mellum with experts. The first Mellum is a Llama."""
    layers = raw["num_hidden_layers"]
    mlp_kinds = raw.get("mlp_layer_types") or ["sparse"] * layers
    ropes = raw.get("rope_parameters") or {"full_attention": {"rope_theta": 500_000.0}}
    plain = _plain(raw | {"head_dim": raw.get("head_dim") or 128, "rope_parameters": ropes["full_attention"]})
    sparse = [layer for layer in range(layers) if mlp_kinds[layer] == "sparse"]
    return replace(
        plain,
        windows=_windows(raw, raw.get("sliding_window", 1024) if raw.get("layer_types") else 0),
        windowed_rope=_rope(raw, ropes.get("sliding_attention") or {}),
        biased=_attention_biases(raw),
        normed_heads=True,
        experts=_experts(raw, sparse, normalized=raw.get("norm_topk_prob", True)),
    )


def _gemma(raw: Json) -> ModelConfig:
    given = {"head_dim": 256, "tie_word_embeddings": True, "hidden_act": "gelu"} | raw
    if given["hidden_act"] == "gelu":  # the official configs say so, and mean the tanh form
        given["hidden_act"] = "gelu_pytorch_tanh"
    return replace(
        _plain(given), biased=_attention_biases(raw), embedding_scale=raw["hidden_size"] ** 0.5, norm_offset=1.0
    )


def _granite(raw: Json) -> ModelConfig:
    # Granite multiplies all that it adds to the residual by one factor. Dividing the embeddings by that factor gives
    # the same residual in other units, and only norms read it, which take those units out again.
    llama, residual = _llama(raw), raw.get("residual_multiplier", 1.0)
    return replace(
        llama,
        embedding_scale=raw.get("embedding_multiplier", 1.0) / residual,
        norm_eps=llama.norm_eps / residual**2,
        attention_scale=raw.get("attention_multiplier", 1.0),
        logit_scale=1 / raw.get("logits_scaling", 1.0),
    )


def _starcoder2(raw: Json) -> ModelConfig:
    return replace(
        _plain({"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True} | raw),
        windows=_windows(raw, raw.get("sliding_window")),
        norm_eps=raw.get("norm_epsilon", 1e-5),
        gated=False,
        centered_norm=True,
        biased=_NORMS | (_ATTENTION | _MLP if raw.get("use_bias", True) else frozenset()),
    )


def _gpt2(raw: Json) -> ModelConfig:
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


def _attention_biases(raw: Json) -> frozenset[str]:
    return _ATTENTION if raw.get("attention_bias") else frozenset()


def _delta_net(raw: Json) -> DeltaNet:
    count, interval = raw["num_hidden_layers"], raw.get("full_attention_interval") or 4
    usual = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(count)]
    kinds = _layer_kinds(raw, usual, ("linear_attention", "full_attention"))
    if len(set(kinds)) == 1:
        raise StartupError(f"{raw['model_type']} models with only {kinds[0]} in layer_types are not supported")
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    key_heads, value_heads, key_dim, value_dim, taps = (raw[f"linear_{size}"] for size in sizes)
    if min(key_heads, value_heads, key_dim, value_dim, taps) < 1 or value_heads % key_heads:
        raise StartupError("config.json needs positive linear_ sizes, and as many value heads for each key head")
    recurrent = frozenset(layer for layer, kind in enumerate(kinds) if kind == "linear_attention")
    return DeltaNet(key_heads, value_heads, key_dim, value_dim, taps, recurrent)


def _sparse_layers(raw: Json) -> list[int]:
    dense, every = raw.get("mlp_only_layers") or [], raw.get("decoder_sparse_step", 1)
    return [layer for layer in range(raw["num_hidden_layers"]) if layer not in dense and (layer + 1) % every == 0]


def _experts(raw: Json, layers: list[int], normalized: bool) -> Experts | None:
    count = raw["num_local_experts"] if "num_local_experts" in raw else raw["num_experts"]
    if not (count and layers):
        return None
    active = raw["num_experts_per_tok"]
    if not 1 <= active <= count:
        raise StartupError(f"num_experts_per_tok is {active} in config.json, and the model has {count} experts")
    return Experts(count, active, raw["moe_intermediate_size"], normalized, frozenset(layers))


def _qwen_window(raw: Json) -> int | None:
    return raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None


def _qwen_windows(raw: Json) -> tuple[int, ...]:
    first = 0 if raw.get("layer_types") else raw.get("max_window_layers", 28)
    return tuple(window if layer >= first else 0 for layer, window in enumerate(_windows(raw, _qwen_window(raw))))


def _windows(raw: Json, window: int | None) -> tuple[int, ...]:
    """Every layer has the window, unless layer_types says which do."""
    kinds = _layer_kinds(raw, ["sliding_attention"] * raw["num_hidden_layers"], ("full_attention", "sliding_attention"))
    return tuple((window or 0) if kind == "sliding_attention" else 0 for kind in kinds)


def _layer_kinds(raw: Json, usual: list[str], supported: tuple[str, ...]) -> list[str]:
    kinds, layers = raw.get("layer_types") or usual, len(usual)
    if len(kinds) < layers:
        raise StartupError(f"config.json has {len(kinds)} layer_types for {layers} layers")
    for kind in kinds:
        if kind not in supported:
            raise StartupError(f"{raw['model_type']} models with {kind} in layer_types are not supported")
    return kinds[:layers]


def _rope(raw: Json, given: Json) -> Json:
    """`given` is what transformers 4 calls rope_scaling, and transformers 5 rope_parameters."""
    rope = {
        "rope_theta": raw.get("rope_theta", 10_000.0),
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": raw["max_position_embeddings"],
        **{key: value for key, value in given.items() if value is not None},
    }
    if rope["rope_type"] not in _ROPE_TYPES:
        raise StartupError(f"RoPE scaling {rope['rope_type']!r} is not supported; supported: {', '.join(_ROPE_TYPES)}")
    if unknown := sorted(rope.keys() - _ROPE_OPTIONS):
        raise StartupError(f"RoPE with the option {unknown[0]} is not supported")
    if original := raw.get("original_max_position_embeddings"):  # transformers prefers this one
        rope["original_max_position_embeddings"] = original
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor", 1)) != 1:
        raise StartupError("models with a partial_rotary_factor are not supported")
    return rope


NATIVE_FAMILIES: dict[str, Callable[[Json], ModelConfig]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_next": _qwen3_next,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), _qwen3_5),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), _qwen3_5_moe),
    "mellum": _mellum,
    "gemma": _gemma,
    "granite": _granite,
    "starcoder2": _starcoder2,
    "gpt_bigcode": _gpt2,
    "gpt2": _gpt2,
}
