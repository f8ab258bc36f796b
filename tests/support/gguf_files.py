"""GGUF files of generated models, written by the gguf package and laid out as llama.cpp's converter does it."""

import json
import re

import gguf
import numpy as np
import torch

from support import checkpoints

_ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gpt_bigcode": "starcoder"}
NAMES = {
    "token_embd": "embed_tokens|wte",
    "position_embd": "wpe",
    "output_norm": "norm|ln_f",
    "output": "lm_head",
    "attn_norm": "input_layernorm|ln_1",
    "ffn_norm": "post_attention_layernorm|ln_2",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_qkv": "attn.c_attn",
    "attn_output": "self_attn.o_proj|attn.c_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj|mlp.c_fc",
    "ffn_down": "mlp.down_proj|mlp.c_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{each}_exps": f"mlp.experts.{each}_proj" for each in ("gate", "up", "down")},
}
# Rows of whole blocks, for the types whose blocks have 32 weights.
BLOCK_SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 160}


def save(path, model, tokenizer, kind="F32", metadata=(), tensors=(), **options):
    """Rounds the model's own matrices to `kind`, so that it stays the oracle for the file.

    `kind` may be a function of the tensor's name. In `metadata` and `tensors`, None leaves an entry out.
    """
    architecture = _ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    described = {f"{architecture}.{key}": value for key, value in hyperparameters(model).items()}
    described |= {"general.architecture": architecture} | vocabulary(tokenizer, model.config.vocab_size)
    return write(path, described | dict(metadata), _tensors(model, architecture, kind) | dict(tensors), **options)


def write(path, metadata, tensors, **options):
    """A tensor is an array, or its bytes and its type."""
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary(tokenizer, size):
    spec, kinds = json.loads(tokenizer.to_str()), gguf.TokenType
    pieces = [tokenizer.id_to_token(token) or f"[PAD{token}]" for token in range(size)]
    types = [kinds.NORMAL if tokenizer.id_to_token(token) else kinds.UNUSED for token in range(size)]
    for added in spec["added_tokens"]:
        types[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    merges = spec["model"]["merges"]
    if spec["model"]["byte_fallback"]:
        types = [kinds.BYTE if piece.startswith("<0x") else kind for piece, kind in zip(pieces, types, strict=True)]
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        own = {"model": "llama", "scores": [-float(ranks.get(piece, 0)) for piece in pieces]}
    else:
        own = {"model": "gpt2", "pre": "gpt-2", "merges": [" ".join(pair) for pair in merges]}
        own |= {"bos_token_id": 0, "eos_token_id": 0}
    own |= {"tokens": pieces, "token_type": [int(kind) for kind in types]}
    template = checkpoints.CHAT_TEMPLATE if "<|im_start|>" in pieces else None
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": template}


def hyperparameters(model):
    config = model.config
    given = config.to_dict()
    ropes = given.get("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    is_scaled = rope.get("rope_type") in ("linear", "yarn")
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": given.get("intermediate_size") or given.get("n_inner"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": given.get("num_key_value_heads"),
        "attention.key_length": given.get("head_dim"),
        "attention.layer_norm_rms_epsilon": given.get("rms_norm_eps"),
        "attention.layer_norm_epsilon": given.get("norm_epsilon") or given.get("layer_norm_epsilon"),
        "attention.sliding_window": given.get("sliding_window"),
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in given.get("layer_types") or []]
        or None,
        "rope.freq_base": rope.get("rope_theta"),
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.type": rope["rope_type"] if is_scaled else None,
        "rope.scaling.factor": rope["factor"] if is_scaled else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings") if is_scaled else None,
        "rope.scaling.yarn_attn_factor": rope.get("attention_factor"),
        "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
        "expert_count": given.get("num_local_experts") or given.get("num_experts"),
        "expert_used_count": given.get("num_experts_per_tok"),
        "expert_weights_norm": given.get("norm_topk_prob"),
        "attention.scale": given.get("attention_multiplier"),
        "embedding_scale": given.get("embedding_multiplier"),
        "residual_scale": given.get("residual_multiplier"),
        "logit_scale": given.get("logits_scaling"),
    }


def _tensors(model, architecture, kind):
    tensors = {}
    for name, weight in parameters(model):
        layer, source, ending = re.fullmatch(r"(?:model\.|transformer\.)?(?:\w+\.(\d+)\.)?(.+)\.(\w+)", name).groups()
        stem = next(stem for stem, sources in NAMES.items() if source in sources.split("|"))
        name = f"blk.{layer}.{stem}.{ending}" if layer else f"{stem}.{ending}"
        if architecture == "gpt2" and layer and weight.ndim == 2:
            weight = weight.T
        stored = "F32" if weight.ndim == 1 or stem == "ffn_gate_inp" else kind(name) if callable(kind) else kind
        values = weight.numpy() + (architecture == "gemma" and stem.endswith("norm"))
        data = gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[stored])
        if stored != "F32":
            weight.copy_(torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[stored])))
        if architecture in ("llama", "granite") and stem in ("attn_q", "attn_k"):
            heads = model.config.num_attention_heads if stem == "attn_q" else model.config.num_key_value_heads
            data = data.reshape(heads, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        tensors[name] = data, stored
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        tensors["rope_freqs.weight"] = (
            rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
        ).numpy()
    return tensors


def parameters(model):
    for name, parameter in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for half, weight in zip(("gate", "up"), parameter.detach().chunk(2, dim=1), strict=True):
                yield name.replace("gate_up", half) + ".weight", weight
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), parameter.detach()
