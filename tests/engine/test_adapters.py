"""Models with a LoRA adapter merged into them, against PEFT."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.cpu.packing import PackedWeights
from foretype.kernels.transformers_backend.loading import load_paged_model
from foretype.kv.device_memory import DeviceMemory
from foretype.model.arithmetic import Arithmetic
from foretype.model.checkpoint import Checkpoint
from foretype.model.shards import stage_config
from foretype.model.tensors import Quantized
from foretype.model.weights import read_weights
from foretype.protocol.errors import StartupError
from foretype.runner.footprint import Loading, weight_bytes
from support import adapters, checkpoints, gguf_files, hybrids
from support.adapters import TOKENS
from support.engines import make_backend
from support.families import EXPERTS, OTHER_CASES

CAPACITY = Capacity(context=128, step_tokens=96, sequences=2, blocks=64)
TIED = {"tie_word_embeddings": True}
QUERIES = {"target_modules": ["q_proj"]}
RESIZED = {"vocab_size": 720}
# The base's family and options, and the adapter's options.
CASES = {
    "plain": ("llama", {}, {"task_type": "CAUSAL_LM", "lora_dropout": 0.1}),
    "patterns": (
        "qwen2",
        {},
        {"use_rslora": True, "rank_pattern": {"k_proj": 2, r"^model\.layers\.1.*": 7}, "alpha_pattern": {"up_proj": 3}},
    ),
    "some-layers": (
        "qwen2",
        {},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    ),
    "expression": ("qwen2", {}, {"target_modules": r".*\.[qv]_proj", "exclude_modules": ["0.self_attn.v_proj"]}),
    "dora": ("qwen2", {}, {"use_dora": True}),
    "biases": ("qwen2", {}, QUERIES | {"bias": "all", "lora_bias": True}),
    "saved-modules": ("gemma", {"head_dim": 24}, QUERIES | {"modules_to_save": ["norm", "input_layernorm", "mlp"]}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "c_fc", "wpe"], "use_dora": True}),
    "bigcode": ("gpt_bigcode", {"multi_query": False}, {}),
    "mica": ("llama", {}, {"init_lora_weights": "mica"}),
    "nora": ("llama", {}, {"init_lora_weights": "nora"}),
    "embeddings": ("gemma", {"head_dim": 24}, {"target_modules": ["embed_tokens"]}),
    "head": ("qwen2", TIED, {"target_modules": ["lm_head"]}),
    "tables-dora": ("qwen2", TIED, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "kept-tied": ("qwen2", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved-embeddings": ("qwen2", TIED, QUERIES | {"modules_to_save": ["embed_tokens"]}),
    "saved-tied": ("qwen2", TIED, QUERIES | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("qwen2", TIED, QUERIES | {"trainable_token_indices": [5, 3]}),
    "tokens-apart": ("qwen2", TIED, QUERIES | {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 5]}}),
    "resized": ("qwen2", TIED, RESIZED),
    "resized-saved": ("qwen2", {}, RESIZED | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "resized-tokens": ("qwen2", TIED, RESIZED | {"trainable_token_indices": [5, 715]}),
    "resized-head": ("qwen2", TIED, RESIZED | {"target_modules": ["lm_head"]}),
    "experts": ("qwen3_moe", EXPERTS, {}),
    "experts-up": ("qwen3_moe", EXPERTS, QUERIES | {"target_parameters": ["mlp.experts.gate_up_proj"]}),
    "qwen3_next": ("qwen3_next", {}, {}),
    "qwen3_next-dora": ("qwen3_next", {}, {"target_modules": ["in_proj_qkvz", "in_proj_ba"], "use_dora": True}),
    "qwen3_5": ("qwen3_5", {}, {}),
}


def trained(folder, tokenizer, family, overrides, options):
    """The base's folder, the adapter's, and PEFT's logits."""
    if family in hybrids.FAMILIES:
        base = hybrids.save(folder / "base", family, tokenizer)
    else:
        model = checkpoints.build_model(family, tokenizer, **overrides)
        base = checkpoints.save(folder / "base", model, tokenizer, torch.bfloat16)
    adapter = adapters.train(base, folder / "adapter", **options)
    expected = checkpoints.oracle_logits(adapters.load_oracle(base, adapter, options.get("vocab_size")), TOKENS)
    without = checkpoints.oracle_logits(checkpoints.load_oracle(base), TOKENS)
    assert np.abs(expected[:, : without.shape[1]] - without).max() > 0.2
    return base, adapter, expected


def logits_of(backend):
    state_blocks = list(range(3, CAPACITY.blocks))  # for a hybrid model
    return backend.forward([Span(TOKENS, 0, [2, 0, 1], len(TOKENS), state_blocks[: backend.states.working_blocks])])


def paged_logits(adapter):
    model = load_paged_model(Checkpoint(str(adapter)), torch.device("cpu"), torch.float32)
    backend = model.backend_over(DeviceMemory(4, model.block_bytes, model.device))
    return backend.forward([Span(TOKENS, 0, [2, 0, 1], len(TOKENS))])


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_peft(case, tmp_path, byte_tokenizer):
    _, adapter, expected = trained(tmp_path, byte_tokenizer, *CASES[case])
    for kind in ("reference", "cpu"):
        logits = logits_of(make_backend(kind, adapter, CAPACITY, precision="exact"))
        np.testing.assert_allclose(logits, expected, atol=2e-3, err_msg=kind)
    if case in ("tokens", "resized"):  # a second table would only cost memory
        assert Checkpoint(str(adapter)).config.tied_head


@pytest.mark.parametrize(
    "case",
    [
        ("phi3", OTHER_CASES["phi3"], {"use_dora": True}),
        ("gpt_neox", OTHER_CASES["gpt_neox"], RESIZED | {"bias": "all"}),
        ("gemma2", OTHER_CASES["gemma2"], {"target_modules": ["q_proj", "embed_tokens"]}),
        CASES["conv1d"],
        CASES["resized-tokens"],
    ],
    ids=lambda case: case[0],
)
def test_the_transformers_back_end_equals_peft(case, tmp_path, byte_tokenizer):
    _, adapter, expected = trained(tmp_path, byte_tokenizer, *case)
    np.testing.assert_allclose(paged_logits(adapter), expected, atol=2e-3)


def test_the_transformers_back_end_refuses_what_it_cannot_place(tmp_path, byte_tokenizer):
    _, adapter, _ = trained(tmp_path, byte_tokenizer, *CASES["experts-up"])
    with pytest.raises(StartupError, match=r"experts\.lora_A\.weight of .* is for experts"):
        paged_logits(adapter)
    _, adapter, _ = trained(tmp_path / "other", byte_tokenizer, "olmo2", {}, {})
    with pytest.raises(StartupError, match=r"score\.weight of .* has no place"):
        paged_logits(adapters.edit(adapter, {"score.weight": torch.ones(2, 120)}))


def test_experts_may_have_factors_of_their_own(tmp_path, byte_tokenizer):
    """As adapters do that were trained with transformers 4."""
    options = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
    _, adapter, expected = trained(tmp_path, byte_tokenizer, "qwen3_moe", EXPERTS, options)
    tensors = {}
    for key, stacked in load_file(adapter / "adapter_model.safetensors").items():
        name = key.removeprefix("base_model.model.")
        factors = stacked.chunk(6) if "lora_A" in name else stacked.unflatten(1, (4, 6)).unbind(2)
        tensors[name] = None
        for expert, factor in enumerate(factors):
            tensors[name.replace("experts", f"experts.{expert}.down_proj")] = factor.contiguous().clone()
    adapters.edit(adapter, tensors, target_modules=["down_proj"], target_parameters=None)
    np.testing.assert_allclose(logits_of(make_backend("reference", adapter, CAPACITY)), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "sizes", "targets"),
    [
        ("llama", gguf_files.BLOCK_SIZES | TIED, ["q_proj", "down_proj", "lm_head"]),
        ("gpt2", {"n_embd": 128, "n_head": 4, "n_inner": 160}, ["c_attn"]),
    ],
)
def test_a_quantized_base_keeps_its_other_matrices(tmp_path, byte_tokenizer, family, sizes, targets):
    model = checkpoints.build_model(family, byte_tokenizer, **sizes)
    file = gguf_files.save(tmp_path / "m.gguf", model, byte_tokenizer, "Q4_0")
    twin = checkpoints.save(tmp_path / "twin", model, byte_tokenizer)
    adapter = adapters.train(twin, tmp_path / "adapter", target_modules=targets)
    expected = checkpoints.oracle_logits(adapters.load_oracle(twin, adapter), TOKENS)
    assert np.abs(expected - checkpoints.oracle_logits(model, TOKENS)).max() > 0.2
    adapters.edit(adapter, base_model_name_or_path=str(file))
    np.testing.assert_allclose(logits_of(make_backend("reference", adapter, CAPACITY)), expected, atol=2e-3)
    checkpoint = Checkpoint(str(adapter))
    weights = dict(read_weights(checkpoint))
    assert isinstance(weights["0.up"], Quantized) and weights["0.qkv"].dtype == np.float32
    packed = len(PackedWeights(checkpoint, tmp_path, Arithmetic("fast"))._buffer)
    estimate = weight_bytes(checkpoint, checkpoint.config, Loading("cpu", 4, Arithmetic("fast"), 1))
    assert estimate == pytest.approx(packed, rel=0.1)


def test_the_usual_arithmetic_keeps_its_formats_and_its_precision(tmp_path, byte_tokenizer):
    base, adapter, expected = trained(tmp_path, byte_tokenizer, *CASES["plain"])
    logits = logits_of(make_backend("cpu", adapter, CAPACITY))
    assert np.std(logits - expected) < 0.01 * np.std(expected)

    def formats(folder):
        packed = PackedWeights(Checkpoint(str(folder)), tmp_path, Arithmetic("fast"))
        return {name: each[1:] for name, each in packed.tensors.items()}

    assert formats(adapter) == formats(base)


def test_a_stage_merges_its_own_layers_and_its_own_head(tmp_path, byte_tokenizer):
    options = {"target_modules": ["q_proj", "embed_tokens"]}
    base, adapter, _ = trained(tmp_path, byte_tokenizer, "qwen2", TIED, options)
    checkpoint = Checkpoint(str(base), adapter=str(adapter))
    whole, last = dict(read_weights(checkpoint)), dict(read_weights(checkpoint, stage_config(checkpoint.config, 1, 2)))
    assert np.array_equal(last["0.qkv"], whole["1.qkv"]) and np.array_equal(last["head"], whole["head"])
    assert "embed" not in last


def test_the_order_of_a_sum_changes_no_bit(tmp_path, byte_tokenizer):
    """Hosts differ in that order. Here large terms cancel, so that any rounding of a partial sum would show."""
    _, adapter, _ = trained(tmp_path, byte_tokenizer, "llama", {}, QUERIES)
    a, b = torch.randn(4, 120), torch.randn(120, 4)
    a[0] = a[1] = 1e6 * a[0]
    b[:, 0] *= 1e6
    b[:, 1] = -b[:, 0]

    def merged(order):
        factors = {"lora_A": a[order], "lora_B": b[:, order].contiguous()}
        adapters.edit(adapter, {f"model.layers.0.self_attn.q_proj.{name}.weight": factors[name] for name in factors})
        return dict(read_weights(Checkpoint(str(adapter))))["0.qkv"]

    assert np.array_equal(merged([0, 1, 2, 3]), merged([2, 0, 3, 1]))
