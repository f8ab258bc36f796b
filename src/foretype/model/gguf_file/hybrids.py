"""What llama.cpp's converter calls a hybrid model's own tensors, and what it does to them."""

import re
from collections.abc import Container

import numpy as np

from foretype.model.config import DeltaNet
from foretype.model.gguf_file.header import damaged
from foretype.model.tensors import Quantized, Weight, as_float32

# By the name in StoredTensors: its own name in the file, and then those of tensors that may hold it beside another.
_NAMES = {
    "post_attention_layernorm.weight": ("post_attention_norm.weight",),
    "linear_attn.in_proj_qkv.weight": ("attn_qkv.weight", "attn_qkv_gate.weight", "ssm_in.weight"),
    "linear_attn.in_proj_z.weight": ("attn_gate.weight", "attn_qkv_gate.weight", "ssm_in.weight"),
    "linear_attn.in_proj_b.weight": ("ssm_beta.weight", "ssm_beta_alpha.weight", "ssm_ba.weight"),
    "linear_attn.in_proj_a.weight": ("ssm_alpha.weight", "ssm_beta_alpha.weight", "ssm_ba.weight"),
    "linear_attn.conv1d.weight": ("ssm_conv1d.weight",),
    "linear_attn.A_log": ("ssm_a",),
    "linear_attn.dt_bias": ("ssm_dt.bias",),
    "linear_attn.norm.weight": ("ssm_norm.weight",),
    "linear_attn.out_proj.weight": ("ssm_out.weight",),
    "mlp.experts.gate_proj.weight": ("ffn_gate_exps.weight", "ffn_gate_up_exps.weight"),
    "mlp.experts.up_proj.weight": ("ffn_up_exps.weight", "ffn_gate_up_exps.weight"),
    "mlp.shared_expert.gate_proj.weight": ("ffn_gate_shexp.weight",),
    "mlp.shared_expert.up_proj.weight": ("ffn_up_shexp.weight",),
    "mlp.shared_expert.down_proj.weight": ("ffn_down_shexp.weight",),
    "mlp.shared_expert_gate.weight": ("ffn_gate_inp_shexp.weight",),
}
FUSED_BY_KEY_HEAD = ("ssm_in.weight", "ssm_ba.weight")
FUSED = (*FUSED_BY_KEY_HEAD, "attn_qkv_gate.weight", "ssm_beta_alpha.weight", "ffn_gate_up_exps.weight")
_IN_A_LAYER = re.compile(r"layers\.(\d+)\.(.+)")


def name_in_file(name: str, tensors: Container[str]) -> str | None:
    """None for a tensor that is named as in any other model."""
    parsed = _IN_A_LAYER.fullmatch(name)
    if not parsed or parsed[2] not in _NAMES:
        return None
    candidates = [f"blk.{parsed[1]}.{each}" for each in _NAMES[parsed[2]]]
    return next((each for each in candidates if each in tensors), candidates[0])


def restored(model: str, net: DeltaNet, name: str, weight: Weight, tiles_value_heads: bool) -> Weight:
    """A tensor of a delta net layer, as transformers has it."""
    module = name.split(".")[3]
    if module == "A_log":
        negated = as_float32(weight)
        if not (negated < 0).all():
            raise damaged(model, f"{name} has a rate of decay that is not negative")
        weight = np.log(-negated)
    if tiles_value_heads and module != "norm":
        weight = _grouped_by_key_head(model, net, name, weight)
    return as_float32(weight)[:, None] if module == "conv1d" else weight


def _grouped_by_key_head(model: str, net: DeltaNet, name: str, weight: Weight) -> Weight:
    """The file has the first value head of every key head, then the second of each, and so on."""
    module = name.split(".")[3]
    before = 2 * net.key_width if module in ("in_proj_qkv", "conv1d") else 0
    head_size = 1 if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else net.value_dim
    by_head = np.arange(net.value_heads * head_size).reshape(-1, net.key_heads, head_size)
    order = np.concatenate([np.arange(before), before + by_head.swapaxes(0, 1).ravel()])
    if weight.shape[-1 if module == "out_proj" else 0] != len(order):
        raise damaged(model, f"{name} has the shape {weight.shape}")
    if module != "out_proj":
        return weight[order]
    return weight.reordered_inputs(order, head_size) if isinstance(weight, Quantized) else weight[:, order]
