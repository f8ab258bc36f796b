import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from foretype.kernels import sampler
from foretype.protocol.request import SamplingParams

LOGITS = np.random.default_rng(0).normal(size=24).astype(np.float32) * 1.5


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        ({"top_k": 8, "top_p": 0.8}, [transformers.TopKLogitsWarper(8), transformers.TopPLogitsWarper(0.8)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(options, warpers):
    scores = torch.from_numpy(LOGITS)[None] / 0.8
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    draws = [
        sampler.choose(LOGITS, SamplingParams(0.8, seed=n // 50, **options), [0] * (n % 50), 0, None)
        for n in range(5000)
    ]
    shares = np.bincount(draws, minlength=len(LOGITS)) / len(draws)
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=0.02)
    draw = sampler.SampleRequest(SamplingParams(0.8, **options, reports_filtered=True), [0], 1, None, 20)
    reported = dict(sampler.sample(LOGITS, draw).logprob.filtered.alternatives)
    assert len(reported) == min(np.count_nonzero(expected), 20)
    np.testing.assert_allclose(np.exp(list(reported.values())), expected[list(reported)], rtol=1e-4)


@given(
    st.integers(0, 2**64 - 1), st.sets(st.integers(0, 23), min_size=1), st.sets(st.integers(0, 23)), st.integers(0, 6)
)
def test_a_winner_still_wins_under_a_narrower_mask(seed, allowed, removed, top_k):
    sampling = SamplingParams(1.0, top_p=0.8, top_k=top_k, seed=seed)
    winner = sampler.choose(LOGITS, sampling, [1], 1, np.array(sorted(allowed)))
    assert winner in allowed
    assert sampler.choose(LOGITS, sampling, [1], 1, np.array(sorted(allowed - removed | {winner}))) == winner


def test_penalties_and_bias():
    logits = np.array([3.0, 2.5, 2.2, 0.0], np.float32)

    def choice(tokens, prompt_length, **options):
        return sampler.choose(logits, SamplingParams(**options), tokens, prompt_length, None)

    assert choice([0], 1, presence_penalty=1) == 0  # only the answer counts
    assert choice([3, 0], 1, presence_penalty=1) == 1
    assert choice([3, 0, 0], 1, frequency_penalty=0.2) == 0
    assert choice([3, 0, 0, 0], 1, frequency_penalty=0.2) == 1
    assert choice([0, 1], 2, repetition_penalty=1.5) == 2  # here the prompt counts too
    assert choice([0, 1], 2, repetition_penalty=1.5, penalty_window=1) == 0
    assert choice([0], 1, presence_penalty=1, penalty_window=1) == 1
    assert choice([0], 1, logit_bias=((3, 5.0),)) == 3


def test_a_bias_without_a_penalty_does_not_read_the_history():
    sampling = SamplingParams(0, logit_bias=[(3, 100.0)], penalty_window=4)
    assert sampler.choose(LOGITS, sampling, [10**6] * 8, 8, None) == 3  # as in a slot that was never filled
