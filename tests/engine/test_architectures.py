"""Every family, on every back end, against transformers."""

import json
from itertools import pairwise

import numpy as np
import pytest
import transformers

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.sampler import SampleRequest, sample
from foretype.model.checkpoint import Checkpoint
from foretype.model.families import parse_config
from foretype.model.rope import rotary_tables
from foretype.protocol.errors import StartupError
from foretype.protocol.request import SamplingParams
from support import checkpoints, tokenizing
from support.engines import make_backend
from support.families import CASES, rope

CAPACITY = Capacity(context=512, step_tokens=320, sequences=8, blocks=40)


def chunked_logits(backend, tokens, cuts, blocks):
    bounds = [0, *cuts, len(tokens)]
    spans = [Span(tokens[start:end], start, blocks, end - start) for start, end in pairwise(bounds)]
    return np.concatenate([backend.forward([span]).copy() for span in spans])


def relative_error(logits, expected):
    return np.std(logits - expected) / np.std(expected)


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(case, tmp_path, byte_tokenizer):
    family, dtype, overrides = CASES[case]
    model = checkpoints.build_model(family, byte_tokenizer, **overrides)
    checkpoints.save(tmp_path, model, byte_tokenizer, dtype, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    tokens = byte_tokenizer.encode(tokenizing.source("heapq")).ids[:300]
    expected = checkpoints.oracle_logits(checkpoints.load_oracle(tmp_path), tokens)
    scattered = [7, 3, 30, 11, 0, 22, 5, 9, 38, 14]
    for kind in ("reference", "cpu"):
        backend = make_backend(kind, tmp_path, CAPACITY, precision="exact")
        logits = chunked_logits(backend, tokens, [1, 50, 51, 263], scattered)
        np.testing.assert_allclose(logits, expected, atol=2e-3, err_msg=kind)
    fast = chunked_logits(make_backend("cpu", tmp_path, CAPACITY), tokens, [1, 50, 51, 263], scattered)
    if "num_experts" in overrides:  # where a router's choice is all but tied, rounding decides it
        assert np.median(list(map(relative_error, fast, expected))) < 0.01
    else:
        assert relative_error(fast, expected) < 0.01


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", checkpoints.SMOL])
def test_real_models_equal_transformers(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(tokenizing.source("bisect")[:900]).input_ids[:200]
    expected = checkpoints.oracle_logits(checkpoints.load_oracle(name), tokens)
    for kind in ("reference", "cpu"):
        logits = chunked_logits(make_backend(kind, name, CAPACITY, precision="exact"), tokens, [90], list(range(10)))
        np.testing.assert_allclose(logits, expected, atol=2e-3, err_msg=kind)


@pytest.mark.parametrize("case", ["llama-biased-tied", "qwen3", "gpt2"])
def test_rounded_weights_stay_near_the_model(case, tmp_path, byte_tokenizer):
    family, dtype, overrides = CASES[case]
    odd = {"n_inner": 151} if family == "gpt2" else {"intermediate_size": 151}
    checkpoints.save(
        tmp_path, checkpoints.build_model(family, byte_tokenizer, **overrides | odd), byte_tokenizer, dtype
    )

    def logits(kind, cuts, precision, quantize):
        backend = make_backend(kind, tmp_path, CAPACITY, precision=precision, quantize=quantize)
        return chunked_logits(backend, list(range(90)), cuts, [2, 0, 1])

    exact = logits("cpu", [], "exact", "none")
    for *arithmetic, most in [("exact", "int8", 0.15), ("fast", "int8", 0.15), ("fast", "int4", 0.5)]:
        rounded = logits("cpu", [1, 3, 50], *arithmetic)
        assert np.array_equal(rounded, logits("cpu", [17], *arithmetic))
        assert 1e-3 < relative_error(rounded, exact) < most
    # With exact, every back end rounds the weights in the same way.
    assert relative_error(*(logits(kind, [], "exact", "int8") for kind in ("cpu", "reference"))) < 0.005


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_screening_the_head_changes_no_draw(precision):
    backend, random = make_backend("cpu", checkpoints.SMOL, CAPACITY, precision=precision), np.random.default_rng(0)
    tokens = checkpoints.load_oracle_tokenizer(checkpoints.SMOL)(tokenizing.source("bisect")).input_ids[:200]
    masks = [None, None, np.arange(20_000), *(np.sort(random.choice(49_152, size)) for size in (1, 5, 300))]
    draws = [
        SampleRequest(
            SamplingParams(random.choice([0, 0.01, 0.2]), top_k=row % 3 * 20, seed=row), [], 0, masks[row % 6], None
        )
        for row in range(200)
    ]
    spans = [Span(tokens, 0, range(7), 200)]
    exact = backend.forward(spans).copy()
    screened = backend.forward(spans, draws)
    assert list(map(sample, screened, draws)) == list(map(sample, exact, draws))
    for row, draw in enumerate(draws):
        within_reach = exact[row] >= exact[row].max() - 24 * draw.sampling.temperature
        assert np.array_equal(screened[row][within_reach], exact[row][within_reach])
    assert (screened != exact).mean() > 0.8


def test_older_spelling_of_rope_scaling(tmp_path, byte_tokenizer):
    checkpoints.save(
        tmp_path, checkpoints.build_model("llama", byte_tokenizer, **rope("linear", factor=4.0)), byte_tokenizer
    )
    current = Checkpoint(str(tmp_path)).config.rope
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 5000.0, "rope_scaling": {"type": "linear", "factor": 4.0}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert current.items() <= Checkpoint(str(tmp_path)).config.rope.items()


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mistral", {"sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 20}),
        ("llama", YARN | {"original_max_position_embeddings": 32}),
    ],
)
def test_options_that_only_config_json_shows(tmp_path, byte_tokenizer, family, change):
    checkpoints.save(tmp_path, checkpoints.build_model(family, byte_tokenizer), byte_tokenizer)
    tokens = list(range(60))
    expected = checkpoints.oracle_logits(checkpoints.load_oracle(checkpoints.edit(tmp_path, **change)), tokens)
    logits = chunked_logits(make_backend("reference", tmp_path, CAPACITY), tokens, [], [0, 1])
    np.testing.assert_allclose(logits, expected, atol=2e-3)


def test_yarns_attn_factor_multiplies_its_usual_gain(byte_tokenizer):
    def table(**options):
        config = checkpoints.build_model("qwen3", byte_tokenizer).config.to_dict()
        return rotary_tables(parse_config(config | {"rope_parameters": YARN["rope_parameters"] | options}), 9)[0]

    np.testing.assert_allclose(table(attn_factor=1 / (1 + 0.1 * np.log(4))), table(attention_factor=1.0), atol=1e-6)


@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("window", [None, 37])
def test_a_row_has_the_same_bits_however_it_is_batched(tmp_path, byte_tokenizer, window, precision):
    checkpoints.save(
        tmp_path, checkpoints.build_model("mistral", byte_tokenizer, sliding_window=window), byte_tokenizer
    )
    random = np.random.default_rng(0)
    tokens = random.integers(0, 700, 300).tolist()
    alone = chunked_logits(
        make_backend("cpu", tmp_path, CAPACITY, threads=1, precision=precision), tokens, [], list(range(10))
    )
    backend = make_backend("cpu", tmp_path, CAPACITY, threads=3, precision=precision)
    for _ in range(10):
        blocks, start, rows = random.permutation(40).tolist(), 0, []
        while start < len(tokens):
            chunk = tokens[start : start + int(random.choice([1, 2, 5, 13, 40, 150]))]
            other = Span(random.integers(0, 700, random.integers(1, 60)).tolist(), 0, blocks[10:], 1)
            rows.append(backend.forward([other, Span(chunk, start, blocks[:10], len(chunk))])[1:].copy())
            start += len(chunk)
        assert np.array_equal(np.concatenate(rows), alone)


@pytest.mark.parametrize("window", [None, 700])
def test_a_context_of_several_parts_is_right_however_it_is_chunked(tmp_path, byte_tokenizer, window):
    model = checkpoints.build_model("mistral", byte_tokenizer, sliding_window=window, max_position_embeddings=2400)
    checkpoints.save(tmp_path, model, byte_tokenizer)
    tokens = np.random.default_rng(0).integers(0, 700, 2300).tolist()
    backend = make_backend("cpu", tmp_path, Capacity(2400, 320, 8, 75))
    logits = chunked_logits(backend, tokens, range(300, 2300, 300), range(75))
    cuts = [*range(255, 1020, 255), 1020, 1023, 1024, 1025, *range(1040, 2047, 250), 2047, 2049]
    assert np.array_equal(chunked_logits(backend, tokens, cuts, range(74, -1, -1)), logits)
    expected = checkpoints.oracle_logits(model, tokens)
    assert max(map(relative_error, np.split(logits, 23), np.split(expected, 23))) < 0.01


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"], "state_size": 16}, "MambaForCausalLM"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"num_hidden_layers": 1}, "tensor model.layers.1"),
        ({"is_causal": False}, "is_causal"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"embedding_multiplier": 12.0}, "embedding_multiplier"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}, "option full_attention"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0}}, "option alpha"),
        ({"vocab_size": 5000}, "embed has shape"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(tmp_path, byte_tokenizer, change, named):
    checkpoints.save(tmp_path, checkpoints.build_model("llama", byte_tokenizer), byte_tokenizer)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(StartupError, match=named):
        make_backend("cpu", tmp_path, CAPACITY)
