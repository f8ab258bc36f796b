"""The models of real_shapes.py as files that can be sized, and not loaded."""

import json
import math
import os

import gguf
import numpy as np

from support import gguf_files
from support.real_shapes import CONFIGS

Q4_K_M = "Qwen2.5-Coder-7B-Q4_K_M.gguf"
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


def save_all(folder, tokenizer):
    """A folder for each, another whose name ends in -AWQ, and one GGUF file."""
    for name, raw in CONFIGS.items():
        for ending, more in (("", {}), ("-AWQ", AWQ)):
            own = folder / f"{name}{ending}"
            own.mkdir(parents=True)
            (own / "config.json").write_text(json.dumps(raw | more))
            (own / "model.safetensors").touch()
            tokenizer.save(str(own / "tokenizer.json"))
    _save_q4_k_m(folder / Q4_K_M, CONFIGS["Qwen2.5-Coder-7B"], tokenizer)
    return folder


def _save_q4_k_m(path, raw, tokenizer):
    """A header, and then a hole as large as the tensors."""
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_block_count(raw["num_hidden_layers"])
    writer.add_context_length(raw["max_position_embeddings"])
    writer.add_embedding_length(raw["hidden_size"])
    writer.add_feed_forward_length(raw["intermediate_size"])
    writer.add_head_count(raw["num_attention_heads"])
    writer.add_head_count_kv(raw["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-6)
    for key, value in gguf_files.vocabulary(tokenizer, tokenizer.get_vocab_size()).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    total = 0
    for name, shape, kind in _q4_k_m_tensors(raw):
        stored = gguf.GGMLQuantizationType[kind]
        weights, size = gguf.GGML_QUANT_SIZES[stored]
        size *= math.prod(shape) // weights
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, stored)
        total += size + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total)


def _q4_k_m_tensors(raw):
    """The head has 6 bits, as have two matrices in the outer eighths of the layers and in every third between."""
    layers, hidden, inner = raw["num_hidden_layers"], raw["hidden_size"], raw["intermediate_size"]
    kv = hidden // raw["num_attention_heads"] * raw["num_key_value_heads"]
    yield "token_embd.weight", (raw["vocab_size"], hidden), "Q4_K"
    yield "output.weight", (raw["vocab_size"], hidden), "Q6_K"
    yield "output_norm.weight", (hidden,), "F32"
    for layer in range(layers):
        is_outer = not layers // 8 <= layer < 7 * layers // 8
        finer = "Q6_K" if is_outer or (layer - layers // 8) % 3 == 2 else "Q4_K"
        for name, outputs, kind in (("attn_q", hidden, "Q4_K"), ("attn_k", kv, "Q4_K"), ("attn_v", kv, finer)):
            yield f"blk.{layer}.{name}.weight", (outputs, hidden), kind
            yield f"blk.{layer}.{name}.bias", (outputs,), "F32"
        yield f"blk.{layer}.attn_output.weight", (hidden, hidden), "Q4_K"
        yield f"blk.{layer}.ffn_gate.weight", (inner, hidden), "Q4_K"
        yield f"blk.{layer}.ffn_up.weight", (inner, hidden), "Q4_K"
        yield f"blk.{layer}.ffn_down.weight", (hidden, inner), finer
        yield f"blk.{layer}.attn_norm.weight", (hidden,), "F32"
        yield f"blk.{layer}.ffn_norm.weight", (hidden,), "F32"
