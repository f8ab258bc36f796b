"""GGUF files of the small hybrid models, laid out as llama.cpp's converter does it."""

import re

import gguf
import numpy as np

from support import gguf_files

_ARCHITECTURES = {"qwen3_next": "qwen3next", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
_STEMS = {source: stem for stem, sources in gguf_files.NAMES.items() for source in sources.split("|")} | {
    "post_attention_layernorm": "post_attention_norm",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
}
_PAIRS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def save(path, model, tokenizer, kind="F32", fused=False):
    """`fused` files hold matrices in pairs, as the newest converter writes Qwen3.5, and the oldest Qwen3-Next."""
    config, tensors = model.config, {}
    for name, weight in gguf_files.parameters(model):
        if ".linear_attn." not in name:
            layer, source = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.weight", name).groups()
            prefix = f"blk.{layer}." if layer else ""
            tensors[f"{prefix}{_STEMS[source]}.weight"] = weight.numpy().squeeze() + name.endswith("norm.weight")
    for number, layer in enumerate(model.model.layers):
        own = _delta_net(layer.linear_attn, fused) if hasattr(layer, "linear_attn") else {}
        tensors |= {f"blk.{number}.{name}": values for name, values in own.items()}
        for whole, parts in _PAIRS.items() if fused else ():
            names = [f"blk.{number}.{part}.weight" for part in parts]
            if names[0] in tensors:
                tensors[f"blk.{number}.{whole}.weight"] = np.concatenate(list(map(tensors.pop, names)), axis=-2)
    for name, values in tensors.items():
        stored = kind if values.ndim > 1 and not re.search("conv1d|gate_inp", name) else "F32"
        tensors[name] = gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[stored]), stored

    described = gguf_files.hyperparameters(model) | {
        "attention.sliding_window_pattern": None,
        "rope.dimension_count": config.head_dim // 4,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
    architecture = _ARCHITECTURES[config.model_type]
    metadata = {f"{architecture}.{key}": value for key, value in described.items()}
    metadata |= {"general.architecture": architecture} | gguf_files.vocabulary(tokenizer, config.vocab_size)
    return gguf_files.write(path, metadata, tensors)


def _delta_net(net, fused):
    own = {name.removesuffix(".weight"): each.detach().numpy().squeeze() for name, each in net.named_parameters()}
    is_next = "in_proj_qkvz" in own

    def tiled(values, first=0):
        """Qwen3.5's files have the first value head of every key head, and then the second."""
        by_head = values[first:].reshape(net.num_k_heads, net.num_v_heads // net.num_k_heads, -1)
        return (
            values
            if is_next
            else np.concatenate([values[:first], by_head.swapaxes(0, 1).reshape(values[first:].shape)])
        )

    tensors = {
        "ssm_conv1d.weight": tiled(own["conv1d"], 2 * net.key_dim),
        "ssm_a": tiled(-np.exp(own["A_log"])),
        "ssm_dt.bias": tiled(own["dt_bias"]),
        "ssm_norm.weight": own["norm"],
        "ssm_out.weight": tiled(own["out_proj"].T).T,
    }
    if not is_next:
        tensors["attn_qkv.weight"] = tiled(own["in_proj_qkv"], 2 * net.key_dim)
        stems = {"attn_gate": "z", "ssm_beta": "b", "ssm_alpha": "a"}
        return tensors | {f"{stem}.weight": tiled(own[f"in_proj_{letter}"]) for stem, letter in stems.items()}
    tensors["ssm_ba.weight"] = own["in_proj_ba"]
    if fused:
        return tensors | {"ssm_in.weight": own["in_proj_qkvz"]}
    ends = np.cumsum([net.key_dim, net.key_dim, net.value_dim]) // net.num_k_heads
    parts = np.split(own["in_proj_qkvz"].reshape(net.num_k_heads, -1, net.hidden_size), ends, axis=1)
    *qkv, gates = (part.reshape(-1, net.hidden_size) for part in parts)
    return tensors | {"attn_qkv.weight": np.concatenate(qkv), "attn_gate.weight": gates}
