"""The tensors that a config implies: the decoder's name for each, its shape, and what transformers calls its parts."""

from foretype.model.config import ModelConfig

_DELTA_NET_SOURCES = {
    "delta": ["linear_attn.in_proj_qkv"],
    "rates": ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
    "convolution": ["linear_attn.conv1d"],
    "decay": ["linear_attn.A_log", "linear_attn.dt_bias"],
    "delta_norm": ["linear_attn.norm"],
    "gate": ["linear_attn.in_proj_z"],
    "out": ["linear_attn.out_proj"],
}
_SHARED_EXPERT_SOURCES = {
    "shared.up": ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
    "shared.router": ["mlp.shared_expert_gate"],
    "shared.down": ["mlp.shared_expert.down_proj"],
}


def sources_of_tensors(config: ModelConfig) -> dict[str, list[str]]:
    """For a pipeline's stage, only those that it needs."""
    sources = {
        f"{layer}.{name}": [f"{'layers' if config.rope else 'h'}.{config.first_layer + layer}.{part}" for part in parts]
        for layer in range(config.layers)
        for name, parts in _layer_sources(config, layer).items()
    }
    if config.is_first_stage or (config.is_last_stage and config.tied_head):
        sources["embed"] = ["embed_tokens" if config.rope else "wte"]
    if config.is_first_stage and not config.rope:
        sources["positions"] = ["wpe"]
    if config.is_last_stage:
        sources["final_norm"] = ["norm" if config.rope else "ln_f"]
    if config.is_last_stage and not config.tied_head:
        sources["head"] = ["lm_head"]
    return sources


def stored_names(config: ModelConfig) -> set[str]:
    """All that reading the weights asks StoredTensors for. A tied head is read to compare it with the embeddings."""
    names = {"lm_head.weight"}
    for name, sources in sources_of_tensors(config).items():
        names.update(keys_of(config, name, sources))
        if scales := activation_scales_of(config, name, sources):
            names.add(scales)
    return names


def without_prefix(key: str) -> str:
    return key.removeprefix("model.").removeprefix("transformer.").removeprefix("language_model.")


def weight_key(source: str) -> str:
    return source if source.endswith((".A_log", ".dt_bias")) else f"{source}.weight"


def keys_of(config: ModelConfig, name: str, sources: list[str]) -> list[str]:
    """The names in StoredTensors of a tensor's parts, and of their biases."""
    biases = [f"{source}.bias" for source in sources] if has_bias(config, name) else []
    return [*map(weight_key, sources), *biases]


def has_bias(config: ModelConfig, name: str) -> bool:
    is_in_delta_net = name[0].isdigit() and config.is_recurrent(int(name.partition(".")[0]))
    return name.rpartition(".")[2] in config.biased and not is_in_delta_net


def stays_in_floats(name: str) -> bool:
    """These matrices are small, and rounding them would do much harm."""
    return name.endswith(("positions", "router", "rates"))


def activation_scales_of(config: ModelConfig, name: str, sources: list[str]) -> str | None:
    """For an MLP without a gate, where AWQ may store numbers that divide the activations of `up`."""
    return f"{sources[0].rpartition('.')[0]}.act.scales" if name.endswith(".up") and not config.gated else None


def expert_name(layer: int, expert: int, matrix: str) -> str:
    """`matrix` is "up" or "down"."""
    return f"{layer}.experts.{expert}.{matrix}"


def expected_shape(config: ModelConfig, name: str) -> tuple[int, ...]:
    layer, kind = name.partition(".")[0], name.rpartition(".")[2]
    width, choices, heads_width = config.intermediate, 0, config.heads * config.head_dim
    if experts := config.experts:
        width = experts.width if ".experts." in name else experts.shared_width if ".shared." in name else width
        choices = 1 if ".shared." in name else experts.count
    shapes: dict[str, tuple[int, ...]] = {}
    if (net := config.delta_net) and layer.isdigit() and config.is_recurrent(int(layer)):
        heads_width = net.value_width
        shapes = {
            "delta": (net.channels, config.hidden),
            "rates": (2 * net.value_heads, config.hidden),
            "convolution": (net.taps * net.channels,),
            "decay": (2 * net.value_heads,),
            "delta_norm": (net.value_dim,),
        }
    shapes |= {
        "embed": (config.vocab_size, config.hidden),
        "head": (config.vocab_size, config.hidden),
        "positions": (config.context, config.hidden),
        "qkv": ((config.heads + 2 * config.kv_heads) * config.head_dim, config.hidden),
        "gate": (heads_width, config.hidden),
        "out": (config.hidden, heads_width),
        "router": (choices, config.hidden),
        "up": (width * (2 if config.gated else 1), config.hidden),
        "down": (config.hidden, width),
        "query_norm": (config.head_dim,),
        "key_norm": (config.head_dim,),
    }
    return shapes.get(kind, (config.hidden,))


def _layer_sources(config: ModelConfig, layer: int) -> dict[str, list[str]]:
    if not config.rope:
        return {
            "attention_norm": ["ln_1"],
            "qkv": ["attn.c_attn"],
            "out": ["attn.c_proj"],
            "mlp_norm": ["ln_2"],
            "up": ["mlp.c_fc"],
            "down": ["mlp.c_proj"],
        }
    sources = {
        "attention_norm": ["input_layernorm"],
        **(_DELTA_NET_SOURCES if config.is_recurrent(layer) else _attention_sources(config)),
        "mlp_norm": ["post_attention_layernorm"],
    }
    if config.experts and config.has_experts(layer):
        sources["router"] = ["mlp.gate"]
        for expert in (f"experts.{index}" for index in range(config.experts.count)):
            sources[f"{expert}.up"] = [f"mlp.{expert}.gate_proj", f"mlp.{expert}.up_proj"]
            sources[f"{expert}.down"] = [f"mlp.{expert}.down_proj"]
        if config.experts.shared_width:
            sources |= _SHARED_EXPERT_SOURCES
    elif config.gated:
        sources |= {"up": ["mlp.gate_proj", "mlp.up_proj"], "down": ["mlp.down_proj"]}
    else:
        sources |= {"up": ["mlp.c_fc"], "down": ["mlp.c_proj"]}
    return sources


def _attention_sources(config: ModelConfig) -> dict[str, list[str]]:
    sources = {"qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], "out": ["self_attn.o_proj"]}
    if config.normed_heads:
        sources |= {"query_norm": ["self_attn.q_norm"], "key_norm": ["self_attn.k_norm"]}
    if config.delta_net:
        sources["gate"] = ["self_attn.q_proj"]  # each head's gates follow its queries there
    return sources
