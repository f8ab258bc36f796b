"""The device's sampler against the host's, on rows that are split over programs, and how much of a row it reads."""

import numpy as np
import pytest
import torch

from foretype.kernels import sampler
from foretype.kernels.prefixes import PrefixIndex
from foretype.protocol.request import MAX_LOGPROBS, SamplingParams
from support.device_sampling import counted_loads, sample_on_device
from support.devices import DEVICE, GPUS, TRITON

pytestmark = TRITON

VOCABULARY = 2 * 8192 + 777  # three chunks, the last of which ends inside a group
HISTORY = [5, 8191, 8192, 5, VOCABULARY - 1]
TOP_P = SamplingParams(0.2, top_p=0.9, seed=1)
TOP_K_AND_P = SamplingParams(0.8, top_p=0.9, top_k=40, seed=2)
PREFIXES = PrefixIndex([b" " * (token % 3 == 0) + b"%d" % (token % 1000) for token in range(VOCABULARY)])
SPACED = np.arange(0, VOCABULARY, 3)


def request(sampling, allowed=None, alternatives=None, **more):
    return sampler.SampleRequest(sampling, HISTORY, 1, allowed, alternatives, **more)


def random_row(spread, vocabulary=VOCABULARY):
    """Rounded to bfloat16, so it has ties."""
    values = torch.from_numpy(np.random.default_rng(0).normal(size=vocabulary) * spread)
    return values.bfloat16().float().numpy()


def row_with(values, background):
    row = np.full(VOCABULARY, background, np.float32) if np.isscalar(background) else background
    row[list(values)] = list(values.values())
    return row


def assert_same_report(got, wanted):
    assert (got is None) == (wanted is None)
    if wanted:
        assert got.value == pytest.approx(wanted.value, abs=1e-5)
        possible = [pair for pair in wanted.alternatives if pair[1] > -np.inf]
        np.testing.assert_allclose(got.alternatives, possible, rtol=0, atol=1e-5)
        np.testing.assert_allclose(got.by_prefix, wanted.by_prefix, rtol=0, atol=1e-5)
        assert_same_report(got.filtered, wanted.filtered)


def assert_samples_as_the_host(rows, requests, dtype=torch.float32):
    logits = torch.from_numpy(np.array(rows)).to(DEVICE, dtype)
    samples, _ = sample_on_device(logits, requests)
    pairs = zip(logits.float().cpu().numpy(), requests, strict=True)
    expected = [sampler.sample(row, each) for row, rules in pairs for each in rules]
    assert [each.token for each in samples] == [each.token for each in expected]
    for got, wanted in zip(samples, expected, strict=True):
        assert_same_report(got.logprob, wanted.logprob)


ROWS = {
    "flat": random_row(0.05),
    "peaked": random_row(4),
    "level": row_with({}, -3),
    "ties across chunks": row_with(dict.fromkeys([8191, 8192, 16_384, VOCABULARY - 1], 9), random_row(1)),
    "the best in one group": row_with({300 + each: 9 - each / 8 for each in range(60)}, random_row(1)),
    "mostly -inf": row_with({9000: -1, 9001: -1.5, VOCABULARY - 1: -1}, -np.inf),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_filters_let_through_what_the_hosts_do(name):
    """A filtered log-probability shows the whole set that was drawn from, which a token alone would not."""
    options = [{"top_p": 0.9}, {"top_k": 40, "top_p": 0.83}, {"top_k": 3, "repetition_penalty": 1.25}]
    requests = [[request(SamplingParams(0.7, seed=3, reports_filtered=True, **each), None, 0)] for each in options]
    requests.append([request(SamplingParams(), None, 5)])
    assert_samples_as_the_host([ROWS[name]] * len(requests), requests, torch.bfloat16)


def test_penalties_and_biases_move_the_choice_to_another_chunk_and_leave_the_reports_alone():
    options = [{"presence_penalty": 2}, {"logit_bias": ((100, 30.0),)}, {"frequency_penalty": -3, "temperature": 0.3}]
    requests = [[request(SamplingParams(**each), None, 2)] for each in options]
    assert_samples_as_the_host([ROWS["ties across chunks"]] * len(requests), requests)


@pytest.mark.parametrize("sampling", [SamplingParams(), TOP_K_AND_P])
def test_each_rule_of_a_row_gets_its_own_sample(sampling):
    row = random_row(3)
    free = sampler.sample(row, request(sampling)).token
    masks = [np.union1d(SPACED, [free]), np.setdiff1d(SPACED, [free]), None, np.array([6, 3006]), np.array([7])]
    rules = [request(sampling, mask, 0, prefixes=PREFIXES) for mask in masks]
    rules[1] = rules[1]._replace(sampling=SamplingParams())  # a greedy rule
    assert_samples_as_the_host([row, row], [rules, rules[::-1]], torch.float16)


def test_alternatives_come_in_order_from_a_long_mask_whose_best_share_a_lane():
    mask = np.arange(1, VOCABULARY)
    row = row_with({4 + 4096 * tile: 20 - tile // 2 for tile in range(5)} | {0: 30}, random_row(2))
    assert_samples_as_the_host([row], [[request(SamplingParams(), mask, MAX_LOGPROBS, ranks_allowed=True)]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan])
def test_a_row_with_no_finite_logit_gives_valid_tokens(value):
    rules = [request(TOP_K_AND_P, mask, 2, prefixes=PREFIXES) for mask in (None, np.array([11, 9000]))]
    samples, rankings = sample_on_device(torch.full((1, VOCABULARY), value, device=DEVICE), [rules])
    assert [each.token for each in samples] == [0, 11]
    assert len(set(rankings[0])) == 512 and 0 <= rankings.min() <= rankings.max() < VOCABULARY


def test_nan_is_passed_over():
    row = row_with({0: np.nan, 9000: np.nan, 9001: 40}, random_row(1))
    samples, rankings = sample_on_device(torch.from_numpy(row)[None].to(DEVICE), [[request(TOP_P, None, 0)]])
    assert samples[0].token == rankings[0, 0] == 9001 and samples[0].logprob.value == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("vocabulary", [300, VOCABULARY])
def test_the_ranking_has_the_best_of_each_class_in_order(vocabulary):
    row = random_row(3, vocabulary) - 5
    _, rankings = sample_on_device(torch.from_numpy(row)[None].to(DEVICE), [[request(SamplingParams())]])
    bests = [row[first::512].max() for first in range(min(512, vocabulary))]
    assert row[rankings[0]].tolist() == sorted(bests, reverse=True) and len(set(rankings[0] % 512)) == len(bests)


@pytest.mark.skipif(GPUS > 0, reason="counts the interpreter's loads")
def test_a_row_is_read_little_more_than_once_and_padding_not_at_all():
    vocabulary = 151_936
    row = row_with({9000 - 300 * each: 22 - each / 2 for each in range(8)}, random_row(2, vocabulary))
    spaced = np.arange(0, vocabulary, 3)
    prefixes = PrefixIndex([b" %d" % token if token % 3 == 0 else b"x" for token in range(vocabulary)])
    cases = [
        ([request(SamplingParams())], 1.01),
        ([request(TOP_P)], 1.05),
        ([request(TOP_K_AND_P)], 1.3),
        ([request(TOP_P, spaced, 0)] * 5, 1.05),
        ([request(SamplingParams(), spaced, 0, prefixes=prefixes)] * 5, 1.6),
    ]
    logits = torch.from_numpy(np.array([row, row]))
    for rules, most_passes in cases:
        with counted_loads(logits[0]) as real, counted_loads(logits[1]) as padding:
            sample_on_device(logits, [rules, []])
        assert 1 <= sum(real) / vocabulary <= most_passes and not sum(padding)
