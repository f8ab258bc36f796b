"""Families that are not native, over the paged cache, against transformers with its own attention."""

import json

import numpy as np
import pytest
import torch

from foretype.kernels.backend import Span
from foretype.kernels.transformers_backend.loading import load_paged_model
from foretype.kv.device_memory import DeviceMemory
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from support import checkpoints, tokenizing
from support.families import OTHER_CASES


def save(folder, tokenizer, family, **overrides):
    return checkpoints.save(folder, checkpoints.build_model(family, tokenizer, **overrides), tokenizer)


def load(folder, dtype=torch.float32):
    return load_paged_model(Checkpoint(str(folder)), torch.device("cpu"), dtype)


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize("family", OTHER_CASES)
def test_logits_equal_transformers(tmp_path, byte_tokenizer, family):
    save(tmp_path, byte_tokenizer, family, **OTHER_CASES[family])
    tokens = byte_tokenizer.encode(tokenizing.source("heapq")).ids[:300]
    expected = checkpoints.oracle_logits(checkpoints.load_oracle(tmp_path), tokens)
    model, config = load(tmp_path), Checkpoint(str(tmp_path)).config
    assert model.block_bytes == 32 * 2 * config.layers * config.kv_heads * config.head_dim * 4  # as pools are planned
    memory = DeviceMemory(40, model.block_bytes, model.device)
    memory.tensor.fill_(0xFF)  # NaN, so that reading what was never written shows
    backend, scattered = model.backend_over(memory), [7, 3, 30, 11, 0, 22, 5, 9, 38, 14]
    for start, end, wanted in [(0, 1, 1), (1, 50, 0), (50, 51, 1), (51, 263, 212), (263, 300, 5)]:
        spans = [Span(tokens[5:45], 0, [1, 2], 0), Span(tokens[start:end], start, scattered, wanted)]
        np.testing.assert_allclose(backend.forward(spans), expected[end - wanted : end], atol=2e-3)


def test_sixteen_bits_pass_the_check_at_the_start(tmp_path, byte_tokenizer):
    save(tmp_path, byte_tokenizer, "gemma2", **OTHER_CASES["gemma2"])
    assert 2 * load(tmp_path, torch.bfloat16).block_bytes == load(tmp_path).block_bytes


def test_a_models_own_code_is_never_run(tmp_path, byte_tokenizer):
    save(tmp_path, byte_tokenizer, "olmo2")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own_code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    change_config(tmp_path, auto_map=own_code, attn_implementation="owner/kernel", experts_implementation="deepgemm")
    assert load(tmp_path).block_bytes
    change_config(tmp_path, model_type="home_made")
    with pytest.raises(StartupError, match=r"'home_made'.*never run"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"model_type": "bloom"}, "cannot replace their attention"),
        ({"model_type": "vit"}, "not decoders of text"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "recurrent state .linear_attention"),
        ({"quantization_config": {"quant_method": "fp8"}}, "only unquantized"),
        ({"max_position_embeddings": None}, "lacks max_position_embeddings"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(tmp_path, byte_tokenizer, changes, named):
    change_config(save(tmp_path, byte_tokenizer, "olmo2"), **changes)
    with pytest.raises(StartupError, match=named):
        load(tmp_path)


def test_state_that_the_config_does_not_show_is_found_by_the_trial(tmp_path, byte_tokenizer, monkeypatch):
    save(tmp_path, byte_tokenizer, "lfm2", layer_types=["conv", "full_attention"])
    monkeypatch.setattr("foretype.model.other_families._ATTENTION_LAYERS", {"conv", "full_attention"})
    monkeypatch.setattr("foretype.model.other_families._RECURRENT_SIGNS", ())
    with pytest.raises(StartupError, match="lfm2 models cannot run over a paged KV cache: its answers then change"):
        load(tmp_path)


def test_longrope_is_served_only_up_to_the_length_at_which_it_switches(tmp_path, byte_tokenizer):
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 10, "long_factor": [4.0] * 10}
    save(tmp_path, byte_tokenizer, "phi3", pad_token_id=0)
    change_config(tmp_path, rope_parameters=factors, original_max_position_embeddings=128)
    assert Checkpoint(str(tmp_path)).config.context == 128
