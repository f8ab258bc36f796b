"""kernels/sampler.py on the device, with one program for each row.

A program makes only the passes that its row's options need. A greedy row takes one. Penalties read the slot's tokens,
which are on the device already. Top-k and top-p search for their threshold, and sort nothing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from foretype.kernels.cuda.penalties import adjust
from foretype.kernels.cuda.row_scans import find_best, find_threshold, mix, sum_mass, tile_scores
from foretype.kernels.cuda.slot_options import (
    ALTERNATIVES,
    IS_ADJUSTED,
    LOG_MIN_P,
    REPORTS_FILTERED,
    REPORTS_PREFIXES,
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    float_option,
)
from foretype.kernels.prefixes import MOST_PREFIX_BYTES, PrefixIndex
from foretype.kernels.sampler import HOPELESS
from foretype.kv.device_memory import upload
from foretype.protocol.messages import MAX_LOGPROBS, Logprob

# A report is floats: the sample's log-probability, then its alternatives' values, and from the middle on their tokens.
# A sample has three: plain, after the filters, and one with its log-probability for each prefix.
_REPORT_HALF = triton.next_power_of_2(max(1 + MAX_LOGPROBS, MOST_PREFIX_BYTES))
_HALF = tl.constexpr(_REPORT_HALF)
_HOPELESS = tl.constexpr(HOPELESS)
_TILE = 4096
_RANKED_TOKENS = 512


class Rows(NamedTuple):
    """For each row of logits."""

    slots: Tensor
    positions: Tensor
    first_samples: Tensor  # one more entry gives the end. A row without samples is skipped.
    first_rules: Tensor  # -1 for one sample under the slot's own options


def read_logprob(reports: NDArray[np.float32], alternatives: int, with_filtered: bool, by_prefix: bool) -> Logprob:
    """From one sample's entry in `Sampler.logprobs`."""

    def read(report: list[float]) -> Logprob:
        pairs = zip(report[_REPORT_HALF + 1 :], report[1 : 1 + alternatives], strict=False)
        return Logprob(report[0], [(int(token), value) for token, value in pairs if value > -math.inf])

    logprob = read(reports[0].tolist())
    if with_filtered:
        logprob.filtered = read(reports[1].tolist())
    if by_prefix:
        logprob.by_prefix = reports[2][reports[2] > -math.inf].tolist()
    return logprob


class Sampler:
    """Its results stay at fixed addresses, until the next call overwrites them."""

    def __init__(self, rows: int, rules_per_row: int, vocabulary: int, device: torch.device) -> None:
        samples = rows * rules_per_row + 1  # padding rows point one beyond the last
        self._ranking_depth = max(vocabulary // _RANKED_TOKENS, 1)
        self._rules = torch.zeros(samples, 5, dtype=torch.int64, device=device)
        self._prefixes: list[Tensor] = []
        self._prefix_addresses = torch.zeros(3, dtype=torch.int64, device=device)  # filled after graphs are recorded
        self.tokens = torch.zeros(samples, dtype=torch.int32, device=device)
        self.logprobs = torch.zeros(samples, 3, 2 * _REPORT_HALF, dtype=torch.float32, device=device)
        self.rankings = torch.zeros(rows, vocabulary // self._ranking_depth, dtype=torch.int32, device=device)

    def set_prefixes(self, index: PrefixIndex) -> None:
        """Before the first slot that reports by prefix. A model has one index, so later calls do nothing."""
        if not self._prefixes:
            device = self._rules.device
            self._prefixes = [upload(array, torch.int32, device) for array in (index.order, index.first, index.bounds)]
            self._prefix_addresses.copy_(upload([each.data_ptr() for each in self._prefixes], torch.int64, device))

    def set_rules(self, rules: Sequence[tuple[Tensor | None, int | None, bool, bool]]) -> None:
        """Each has the fields of a SampleRule, with its allowed tokens on the device in int32."""
        table = [
            (
                0 if allowed is None else allowed.data_ptr(),
                0 if allowed is None else len(allowed),
                -1 if alternatives is None else alternatives,
                int(greedy),
                int(ranks_allowed),
            )
            for allowed, alternatives, greedy, ranks_allowed in rules
        ]
        self._rules[: len(table)] = upload(table, torch.int64, self._rules.device)

    def sample(self, logits: Tensor, rows: Rows, slots: Tensor) -> None:
        """Each line of `slots` has a slot's packed options and, from OPTION_WORDS on, its tokens."""
        count, vocabulary = logits.shape
        adjusted = torch.empty(count, vocabulary, dtype=torch.float32, device=logits.device)
        shared = (logits, adjusted, slots, slots.stride(0), rows.slots, rows.positions, rows.first_samples)
        sizes = {"VOCABULARY": vocabulary, "TILE": min(_TILE, triton.next_power_of_2(vocabulary)), "num_warps": 16}
        adjust[count,](*shared, **sizes)
        rules = rows.first_rules, self._rules, self._prefix_addresses
        _sample[count,](*shared, *rules, self.tokens, self.logprobs, **sizes)
        self._rank(logits)

    def _rank(self, logits: Tensor) -> None:
        """Keeps the best of each class of ids, which takes one pass. It may miss a token, but only drafts use it."""
        classes = self.rankings.shape[1]
        best = logits[:, : self._ranking_depth * classes].unflatten(1, (self._ranking_depth, classes)).max(1)
        order = best.values.argsort(1, descending=True)
        self.rankings[: len(logits)] = best.indices.gather(1, order) * classes + order


@triton.jit
def _floor(scale: tl.tuple, everything: tl.tuple, options: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The lowest score that top-k, then top-p, and min-p let through."""
    floor = tl.full([], _HOPELESS, tl.float32)
    top_k = tl.load(options + TOP_K)
    top_p = float_option(options, TOP_P)
    if top_k > 0:
        floor = find_threshold(scale, everything, floor, top_k.to(tl.float32), False, TILE)
    if top_p < 1:
        mass, count = sum_mass(scale, everything, floor, 0.0, TILE)
        ties_beyond_k = tl.where(top_k > 0, tl.maximum(count - top_k, 0), 0)
        floor = find_threshold(scale, everything, floor, top_p * (mass - ties_beyond_k * tl.exp(floor)), True, TILE)
    return tl.maximum(floor, float_option(options, LOG_MIN_P))


@triton.jit
def _report(
    scale: tl.tuple,
    among: tl.tuple,
    ranked: tl.tuple,
    floor: tl.tensor,
    token: tl.tensor,
    alternatives: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The token's log-probability among the scores from `floor` up, and the likeliest of those that are `ranked`."""
    score, best = find_best(scale, among, floor, None, None, TILE)
    mass, _ = sum_mass(scale, among, floor, score, TILE)
    log_total = score + tl.log(mass)
    _, own = tile_scores(scale, (among[0], token + 1, token < 0), token, 1)
    lanes = tl.arange(0, 2 * _HALF)
    report = tl.where(lanes == 0, tl.max(own, 0) - log_total, float("-inf"))
    if ranked[1] < among[1]:
        score, best = find_best(scale, ranked, floor, None, None, TILE)
    for rank in range(1, alternatives + 1):
        report = tl.where(lanes == rank, score - log_total, report)
        report = tl.where(lanes == _HALF + rank, best.to(tl.float32), report)  # token ids are exact in float32
        if rank < alternatives:
            score, best = find_best(scale, ranked, floor, (score, best), None, TILE)
    return report


@triton.jit
def _report_by_prefix(scale: tl.tuple, addresses: tl.tensor, token: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """PrefixIndex.logprobs, and then -inf."""
    order = tl.load(addresses).to(tl.pointer_type(tl.int32))
    firsts = tl.load(addresses + 1).to(tl.pointer_type(tl.int32))
    bounds = tl.load(addresses + 2).to(tl.pointer_type(tl.int32))
    _, own = tile_scores(scale, (order, token + 1, token < 0), token, 1)
    lanes = tl.arange(0, 2 * _HALF)
    report = tl.full([2 * _HALF], float("-inf"), tl.float32)
    first = tl.load(firsts + token)
    for entry in range(first, tl.load(firsts + token + 1)):
        low, high = tl.load(bounds + 2 * entry), tl.load(bounds + 2 * entry + 1)
        mass, _count = sum_mass(scale, (order + low, high - low, token >= 0), -3e38, tl.max(own, 0), TILE)
        report = tl.where(lanes == entry - first, -tl.log(tl.minimum(mass, 3e38)), report)
    return report


@triton.jit
def _sample(
    logits: tl.tensor,
    adjusted: tl.tensor,
    slots: tl.tensor,
    slot_words: tl.tensor,
    row_slots: tl.tensor,
    positions: tl.tensor,
    first_samples: tl.tensor,
    first_rules: tl.tensor,
    rules: tl.tensor,
    prefix_addresses: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first_sample, end_sample = tl.load(first_samples + row), tl.load(first_samples + row + 1)
    if first_sample == end_sample:  # padding
        return
    options = slots + tl.load(row_slots + row) * slot_words
    plain_row, adjusted_row = logits + row * VOCABULARY, adjusted + row * VOCABULARY
    is_adjusted = tl.load(options + IS_ADJUSTED)
    untempered = (plain_row, adjusted_row, is_adjusted, 0.0, 1.0)
    everything = (tokens, VOCABULARY, row < 0)
    no_floor = tl.full([], float("-inf"), tl.float32)

    temperature = float_option(options, TEMPERATURE)
    peak = tl.zeros([], tl.float32)
    floor = no_floor
    if temperature > 0:
        peak, _ = find_best(untempered, everything, no_floor, None, None, TILE)
        floor = _floor((plain_row, adjusted_row, is_adjusted, peak, temperature), everything, options, TILE)
    tempered = (plain_row, adjusted_row, is_adjusted, peak, temperature)
    seed_low = tl.load(options + SEED).to(tl.uint32, bitcast=True).to(tl.uint64)
    seed_high = tl.load(options + SEED + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    stream = mix(mix(seed_low | (seed_high << 32)) + (tl.load(positions + row) + 1).to(tl.uint64))

    first_rule = tl.load(first_rules + row)
    has_rule = first_rule >= 0
    for sample in range(first_sample, end_sample):
        rule = rules + 5 * (first_rule + sample - first_sample)
        allowed = tl.load(rule, mask=has_rule, other=0).to(tl.pointer_type(tl.int32))
        allowed_count = tl.load(rule + 1, mask=has_rule, other=0).to(tl.int32)
        among = (allowed, tl.where(allowed_count > 0, allowed_count, VOCABULARY), allowed_count > 0)
        alternatives = tl.load(rule + 2, mask=has_rule, other=0).to(tl.int32)
        alternatives = tl.where(has_rule, alternatives, tl.load(options + ALTERNATIVES))
        is_random = (temperature > 0) & (tl.load(rule + 3, mask=has_rule, other=0) == 0)

        score = no_floor
        token = tl.zeros([], tl.int32)
        if is_random:
            score, token = find_best(tempered, among, floor, None, stream, TILE)
        is_greedy = score == no_floor  # also if the filters left none of the allowed tokens
        if is_greedy:
            score, token = find_best(untempered, among, no_floor, None, None, TILE)
        tl.store(tokens + sample, token)

        if alternatives >= 0:
            lanes = tl.arange(0, 2 * _HALF)
            target = logprobs + sample * 6 * _HALF + lanes
            plain = (plain_row, adjusted_row, 0, 0.0, 1.0)
            ranks_allowed = among[2] & (tl.load(rule + 4, mask=has_rule, other=0) != 0)
            ranked = (allowed, tl.where(ranks_allowed, allowed_count, VOCABULARY), ranks_allowed)
            tl.store(target, _report(plain, everything, ranked, no_floor, token, alternatives, TILE))
            if tl.load(options + REPORTS_PREFIXES) != 0:
                tl.store(target + 4 * _HALF, _report_by_prefix(plain, prefix_addresses, token, TILE))
            if tl.load(options + REPORTS_FILTERED) != 0:
                # A greedy choice is certain, and is its own only alternative.
                report = tl.where(lanes < 2, 0.0, tl.where(lanes == _HALF + 1, token.to(tl.float32), float("-inf")))
                if is_greedy == 0:
                    report = _report(tempered, among, among, floor, token, alternatives, TILE)
                tl.store(target + 2 * _HALF, report)
