"""Hybrid models from GGUF and quantized safetensors, their sizes, and what is refused."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from foretype.cli.main import app
from foretype.kernels.backend import Capacity
from foretype.model.checkpoint import Checkpoint
from foretype.model.families import parse_config
from foretype.model.tensors import Quantized, as_float32
from foretype.model.weights import read_weights
from foretype.protocol.errors import StartupError
from foretype.runner.draft_settings import check_draft_model
from foretype.runner.sizing import settings_for
from foretype.startup.settings import WorkerSettings
from foretype.text.tokenizer import Tokenizer
from support import checkpoints, hybrid_gguf, hybrids
from support.engines import generate, make_backend, make_engine
from support.messages import make_request
from support.quantized_checkpoints import awq, compressed, fp8_blocks, gptq, save_quantized
from support.real_shapes import HYBRID_CONFIGS

# Rows of whole blocks and groups.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "linear_key_head_dim": 32, "linear_value_head_dim": 64}
EXPERT_SIZES = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
PROMPT = list(range(100, 170))


def sizes_of(family):
    return SIZES | ({} if family == "qwen3_5" else EXPERT_SIZES)


def weights_of(path):
    return dict(read_weights(Checkpoint(str(path))))


def answer_of(path, **options):
    return generate(make_engine(path, blocks=200, **options), make_request(PROMPT))[0]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", hybrids.FAMILIES)
def test_gguf_files_hold_the_same_model(family, fused, tmp_path, byte_tokenizer):
    model = hybrids.build(family, byte_tokenizer, **sizes_of(family))
    exact = hybrid_gguf.save(tmp_path / "exact", model, byte_tokenizer, fused=fused)
    checkpoints.assert_greedy(model, PROMPT, answer_of(exact, precision="exact"))

    expected = weights_of(exact)
    rounded = weights_of(hybrid_gguf.save(tmp_path / "rounded", model, byte_tokenizer, "Q5_1", fused))
    assert rounded.keys() == expected.keys()
    for name, weight in rounded.items():
        assert np.std(as_float32(weight) - expected[name]) < 0.05 * np.std(expected[name]), name
    assert all(isinstance(rounded[name], Quantized) for name in ("0.delta", "0.gate", "0.out", "2.qkv", "2.gate"))
    assert len(answer_of(tmp_path / "rounded")) == 12


IGNORED = ("lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate$", "re:.*conv1d$", "re:.*visual.*")
FORMATS = {
    "fp8": fp8_blocks((8, 64)),
    "awq": awq(),
    "gptq": gptq(),
    "compressed": compressed(("pack-quantized", ["Linear"], {"num_bits": 4, "group_size": 64}), ignore=IGNORED),
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("family", hybrids.FAMILIES)
def test_quantized_safetensors_hold_their_rounded_weights(family, form, tmp_path, byte_tokenizer):
    def quantize(module, weight):
        if "visual" in module or module.endswith(("in_proj_a", "in_proj_b", "in_proj_ba")):
            return None
        return FORMATS[form].quantize(module + "_proj" * ("in_proj" in module), weight)

    source = hybrids.save(tmp_path / "floats", family, byte_tokenizer, **sizes_of(family))
    quantized, twin = save_quantized(source, tmp_path, FORMATS[form]._replace(quantize=quantize))
    held, expected = weights_of(quantized), weights_of(twin)
    assert all(isinstance(held[name], Quantized) for name in ("0.delta", "0.gate", "0.out", "2.qkv", "2.gate"))
    for name, weight in expected.items():
        np.testing.assert_allclose(as_float32(held[name]), weight, atol=1e-3, err_msg=name)
    assert answer_of(quantized, kind="reference") == answer_of(twin, kind="reference")
    assert len(answer_of(quantized)) == 12


def test_a_vision_model_keeps_its_end_token_one_level_down(tmp_path, byte_tokenizer):
    hybrids.save(tmp_path, "qwen3_5", byte_tokenizer, eos_token_id=77)
    (tmp_path / "generation_config.json").unlink()
    assert 77 in Tokenizer(Checkpoint(str(tmp_path))).end_tokens


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["linear_attention"] * 24}, "only linear_attention"),
        ({"layer_types": ["sliding_attention"] * 24}, "sliding_attention in layer_types"),
        ({"linear_num_value_heads": 24}, "as many value heads for each key head"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type sigmoid"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"partial_rotary_factor": 0.1}, "whole pairs"),
    ],
)
def test_options_that_the_decoder_lacks_are_refused(changes, cause):
    with pytest.raises(StartupError, match=cause):
        parse_config(HYBRID_CONFIGS["Qwen3.5-0.8B"] | changes)


def test_what_cannot_combine_is_refused_by_name(tmp_path, byte_tokenizer):
    checkpoint = Checkpoint(str(hybrids.save(tmp_path, "qwen3_5", byte_tokenizer, num_key_value_heads=3)))
    for settings, cause in [
        ({"pipeline_parallel": 2}, "--pipeline-parallel is not for hybrid models"),
        ({"tensor_parallel": 3}, "--tensor-parallel 3 does not divide the delta net's 2 key heads"),
        ({"backend": "transformers"}, "--backend transformers is not for hybrid models"),
    ]:
        with pytest.raises(StartupError, match=cause):
            settings_for(WorkerSettings(**settings), checkpoint)
    with pytest.raises(StartupError, match="--draft-model must have attention alone"):
        check_draft_model(checkpoint, checkpoint)
    with pytest.raises(StartupError, match="larger --kv-cache-tokens"):
        make_engine(tmp_path, blocks=4)


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout


def test_inspect_gives_the_size_that_a_state_has(tmp_path, byte_tokenizer):
    hybrids.save(tmp_path, "qwen3_next", byte_tokenizer)
    backend = make_backend("cpu", tmp_path, Capacity(64, 8, 2, 64))
    fit = json.loads(inspect(tmp_path, "--host", "8GiB", "--json"))["fit"]
    assert 32 * fit["token_bytes"] == backend.memory.block_bytes
    assert fit["state_bytes"] == backend.states.saved_blocks * backend.memory.block_bytes


def test_inspect_counts_an_editors_states_without_weights(tmp_path, byte_tokenizer):
    (tmp_path / "config.json").write_text(json.dumps(HYBRID_CONFIGS["Qwen3.5-0.8B"]))
    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    report = json.loads(inspect(tmp_path, "--gpu", "L4", "--json"))
    fit, state = report["fit"], 18 * 16 * 4 * (128 * 128 + 3 * 3 * 128)
    assert fit["token_bytes"] == 6 * 2 * 2 * 256 * 2 and fit["state_bytes"] == pytest.approx(state, rel=0.02)
    assert fit["weight_bytes"] == pytest.approx(2 * 752e6, rel=0.01)
    assert 4 * state < report["editor_bytes"] - 3520 * fit["token_bytes"] < 12 * state
    assert 0 <= fit["kv_tokens"] * fit["token_bytes"] // report["editor_bytes"] - report["editors"] <= 1
    assert "A saved state" in inspect(tmp_path, "--gpu", "L4")
