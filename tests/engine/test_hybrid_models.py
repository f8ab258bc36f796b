"""The hybrid families' arithmetic and files, against transformers."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from foretype.kernels.backend import Capacity, Span
from foretype.kv.state_layout import StateStep
from support import checkpoints, hybrids, tokenizing
from support.engines import generate, make_backend, make_engine
from support.messages import make_request

CAPACITY = Capacity(context=512, step_tokens=320, sequences=8, blocks=200)
KV = [7, 3, 30, 11, 0, 22, 5, 9, 38, 14]


def state_blocks(backend, number=0):
    count = backend.states.working_blocks
    return list(reversed(range(40 + number * count, 40 + (number + 1) * count)))


def chunked_logits(backend, tokens, cuts=()):
    bounds = pairwise([0, *cuts, len(tokens)])
    spans = [Span(tokens[start:end], start, KV, end - start, state_blocks(backend)) for start, end in bounds]
    return np.concatenate([backend.forward([span]).copy() for span in spans])


def typical_error(logits, expected):
    """Where a router's choice is all but tied, rounding decides it."""
    return np.median(np.std(logits - expected, axis=1) / np.std(expected, axis=1))


@pytest.fixture(scope="module")
def tokens(byte_tokenizer):
    return byte_tokenizer.encode(tokenizing.source("heapq")).ids[:200]


CASES = {
    "qwen3_next": ("qwen3_next", {}),
    "qwen3_next-dense-layer-biased": ("qwen3_next", {"mlp_only_layers": [1], "attention_bias": True}),
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5-tied-attention-last": ("qwen3_5", {"tie_word_embeddings": True, "layer_types": None}),
    "qwen3_5-wide-heads": ("qwen3_5", {"linear_key_head_dim": 40, "linear_value_head_dim": 80}),
    "qwen3_5-three-taps": ("qwen3_5", {"linear_conv_kernel_dim": 3, "linear_num_value_heads": 2}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(case, tmp_path, byte_tokenizer, tokens):
    family, overrides = CASES[case]
    hybrids.save(tmp_path, family, byte_tokenizer, **overrides)
    oracle = hybrids.build(family, byte_tokenizer, **overrides)
    expected = checkpoints.oracle_logits(oracle, tokens)
    for kind in ("reference", "cpu"):
        logits = chunked_logits(make_backend(kind, tmp_path, CAPACITY, precision="exact"), tokens, [1, 2, 50, 51, 163])
        np.testing.assert_allclose(logits, expected, atol=3e-3, err_msg=kind)
    with torch.inference_mode():
        in_bfloat16 = oracle.bfloat16()(torch.tensor([tokens])).logits[0].float().numpy()
    fast = chunked_logits(make_backend("cpu", tmp_path, CAPACITY), tokens)
    assert typical_error(fast, expected) < typical_error(in_bfloat16, expected) / 2


@pytest.mark.parametrize("family", hybrids.FAMILIES)
def test_the_engine_gives_transformers_greedy_text(family, tmp_path, byte_tokenizer, tokens):
    """From a checkpoint of the text model alone."""
    model = hybrids.build(family, byte_tokenizer)
    checkpoints.save(tmp_path, model, byte_tokenizer)
    prompts = [tokens[:1], tokens[:70], tokens[:150]]
    for kind in ("reference", "cpu"):
        engine = make_engine(tmp_path, blocks=200, kind=kind, precision="exact")
        for prompt, answer in zip(prompts, generate(engine, *map(make_request, prompts)), strict=True):
            checkpoints.assert_greedy(model, prompt, answer)


@pytest.mark.parametrize("kind", ["cpu", "reference"])
def test_rejected_drafts_and_saved_states_change_nothing(kind, tmp_path, byte_tokenizer, tokens):
    backend = make_backend(kind, hybrids.save(tmp_path, "qwen3_5", byte_tokenizer), CAPACITY)
    expected = chunked_logits(backend, tokens[:90])
    own, saved = state_blocks(backend, 1), state_blocks(backend, 2)
    wrong = tokens[100:112]

    def check(span, right):
        logits = backend.forward([span])[:right]
        if kind == "cpu":
            assert np.array_equal(logits, expected[span.start : span.start + right])
        np.testing.assert_allclose(logits, expected[span.start : span.start + right], atol=1e-3)

    check(Span(tokens[:44] + wrong, 0, KV, 56, own, StateStep(0, 40, {23: saved})), 44)
    check(Span(tokens[44:47] + wrong[:9], 44, KV, 12, own, StateStep(40, 42)), 3)
    check(Span(tokens[45:50], 45, KV, 5, own, StateStep(42, 42)), 5)
    check(Span(tokens[50:90], 50, KV, 40, own, StateStep(42, 90)), 40)
    check(Span(tokens[23:90], 23, KV, 67, saved), 67)
