"""kernels/sampler.py on the device.

Every logit is read once, for its row's summary. Then one program for each row works from that, and reads again only
the groups of tokens that can matter. Penalties read the slot's tokens, which are on the device already. Top-k and top-p
search for their threshold, and sort nothing.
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
from foretype.kernels.cuda.row_scans import (
    contains,
    find_best,
    find_highest,
    find_peak,
    find_threshold,
    groups_from,
    log_of_total,
    log_sum_exp,
    mix,
    scores_of,
    sum_mass,
)
from foretype.kernels.cuda.row_summaries import (
    ADJUSTED_MAXIMA,
    CHUNK,
    GROUP,
    MASSES,
    MAXIMA,
    RANKED_TOKENS,
    SUMMARY_LINES,
    best_of_each_class,
    summarize,
)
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
from foretype.protocol.request import MAX_LOGPROBS, Logprob

# A report is floats: the sample's log-probability, then its alternatives' values, and from the middle on their tokens.
# A sample has three: plain, after the filters, and one with its log-probability for each prefix.
_REPORT_HALF = triton.next_power_of_2(max(1 + MAX_LOGPROBS, MOST_PREFIX_BYTES))
_HALF = tl.constexpr(_REPORT_HALF)
_HOPELESS = tl.constexpr(HOPELESS)
_LEAST_BY_PREFIX = tl.constexpr(-88.0)  # keeps it finite, as -inf ends the report
_TILE = 4096  # that a row's program reads at once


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
        self._rules = torch.zeros(samples, 5, dtype=torch.int64, device=device)
        self._prefixes: list[Tensor] = []
        self._prefix_addresses = torch.zeros(3, dtype=torch.int64, device=device)  # filled after graphs are recorded
        self.tokens = torch.zeros(samples, dtype=torch.int32, device=device)
        self.logprobs = torch.zeros(samples, 3, 2 * _REPORT_HALF, dtype=torch.float32, device=device)
        self.rankings = torch.zeros(rows, min(vocabulary, RANKED_TOKENS.value), dtype=torch.int32, device=device)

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
        self._rules[: len(table)] = upload(np.array(table, np.int64), torch.int64, self._rules.device)

    def sample(self, logits: Tensor, rows: Rows, slots: Tensor) -> None:
        """Each line of `slots` has a slot's packed options and, from OPTION_WORDS on, its tokens."""
        count, vocabulary = logits.shape
        # Kernels are compiled for this length, which all vocabularies from 131,073 to 262,144 share.
        padded = max(triton.next_power_of_2(vocabulary), RANKED_TOKENS.value)
        groups, tile, chunks = padded // GROUP.value, min(_TILE, padded), triton.cdiv(vocabulary, CHUNK.value)
        adjusted = logits.new_empty(count, vocabulary, dtype=torch.float32)
        summaries = logits.new_empty(count, SUMMARY_LINES.value, groups, dtype=torch.float32)
        class_bests = logits.new_empty(count, chunks, RANKED_TOKENS.value, dtype=torch.float32)
        group_lists = logits.new_empty(count, groups, dtype=torch.int32)
        unranked = logits.new_empty(count, RANKED_TOKENS.value, dtype=torch.int32)
        unranked_logits = torch.empty_like(unranked, dtype=torch.float32)

        shared = logits, adjusted, slots, slots.stride(0), rows.slots, rows.first_samples, vocabulary
        adjust[count,](*shared, rows.positions, tile, num_warps=16)
        summarize[chunks, count](*shared, summaries, class_bests, groups, min(CHUNK.value, padded), num_warps=8)
        inputs = rows.positions, summaries, class_bests, rows.first_rules, self._rules, self._prefix_addresses
        outputs = group_lists, unranked, unranked_logits, self.tokens, self.logprobs
        _sample[count,](*shared, *inputs, *outputs, groups, tile, num_warps=16)
        order = unranked_logits[:, :vocabulary].argsort(1, descending=True)
        torch.gather(unranked, 1, order, out=self.rankings[:count])


@triton.jit
def _floor(scale: tl.tuple, maxima: tl.tensor, scratch: tl.tensor, options: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The lowest score that top-k, then top-p, and min-p let through."""
    floor = tl.full([], _HOPELESS, tl.float32)
    top_k = tl.load(options + TOP_K)
    top_p = float_option(options, TOP_P)
    if top_k > 0:
        floor = find_threshold(scale, maxima, scratch, floor, top_k.to(tl.float32), False, TILE)
    if top_p < 1:
        mass, count = sum_mass(scale, groups_from(floor, maxima, scratch), floor, TILE)
        ties_beyond_k = tl.where(top_k > 0, tl.maximum(count - top_k, 0), 0)
        floor = find_threshold(
            scale, maxima, scratch, floor, top_p * (mass - ties_beyond_k * tl.exp(floor)), True, TILE
        )
    return tl.maximum(floor, float_option(options, LOG_MIN_P))


@triton.jit
def _report(
    scale: tl.tuple,
    ranked: tl.tuple,
    floor: tl.tensor,
    log_total: tl.tensor,
    token: tl.tensor,
    alternatives: tl.tensor,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The token's log-probability, and the likeliest of those that are `ranked`, from `floor` up."""
    lanes = tl.arange(0, 2 * _HALF)
    report = tl.full([2 * _HALF], float("-inf"), tl.float32)
    if alternatives > 0:
        scores, tokens = find_highest(
            scale, ranked, floor, alternatives, lanes % _HALF - 1, TILE, GROUPS * GROUP // TILE
        )
        report = tl.where(lanes < _HALF, scores - log_total, tokens.to(tl.float32))  # token ids are exact in float32
    return tl.where(lanes == 0, scores_of(scale, token, token >= 0) - log_total, report)


@triton.jit
def _report_by_prefix(
    scale: tl.tuple, addresses: tl.tensor, token: tl.tensor, widest: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    """PrefixIndex.logprobs, and then -inf.

    `widest` has the bounds and the log of the mass of a first byte's range, which is by far the longest to sum. It is
    given back for this token, as a row's samples mostly begin alike.
    """
    order = tl.load(addresses).to(tl.pointer_type(tl.int32))
    firsts = tl.load(addresses + 1).to(tl.pointer_type(tl.int32))
    bounds = tl.load(addresses + 2).to(tl.pointer_type(tl.int32))
    own = scores_of(scale, token, token >= 0)
    lanes = tl.arange(0, 2 * _HALF)
    report = tl.full([2 * _HALF], float("-inf"), tl.float32)
    summed_low, summed_high, log_mass = widest
    first = tl.load(firsts + token)
    for entry in range(first, tl.load(firsts + token + 1)):
        low, high = tl.load(bounds + 2 * entry), tl.load(bounds + 2 * entry + 1)
        if (low != summed_low) | (high != summed_high):
            log_mass = log_sum_exp(scale, (order + low, high - low, 1), TILE)
        summed_low, summed_high = low, high
        if entry == first:
            widest = low, high, log_mass
        logprob = tl.where(own - log_mass > _LEAST_BY_PREFIX, own - log_mass, _LEAST_BY_PREFIX)
        report = tl.where(lanes == entry - first, logprob, report)
    return report, widest


@triton.jit
def _sample(
    logits: tl.tensor,
    adjusted: tl.tensor,
    slots: tl.tensor,
    slot_words: tl.tensor,
    row_slots: tl.tensor,
    first_samples: tl.tensor,
    vocabulary: tl.tensor,
    positions: tl.tensor,
    summaries: tl.tensor,
    class_bests: tl.tensor,
    first_rules: tl.tensor,
    rules: tl.tensor,
    prefix_addresses: tl.tensor,
    group_lists: tl.tensor,
    unranked: tl.tensor,
    unranked_logits: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first_sample, end_sample = tl.load(first_samples + row), tl.load(first_samples + row + 1)
    if first_sample == end_sample:  # padding
        return
    options = slots + tl.load(row_slots + row) * slot_words
    plain_row, adjusted_row = logits + row * vocabulary, adjusted + row * vocabulary
    is_adjusted = tl.load(options + IS_ADJUSTED)
    plain = (plain_row, adjusted_row, 0, vocabulary, 0.0, 1.0)
    untempered = (plain_row, adjusted_row, is_adjusted, vocabulary, 0.0, 1.0)
    summary = summaries + row * SUMMARY_LINES * GROUPS + tl.arange(0, GROUPS)
    is_group = tl.arange(0, GROUPS) * GROUP < vocabulary
    scratch = group_lists + row * GROUPS
    no_floor = tl.full([], float("-inf"), tl.float32)

    candidates = best_of_each_class(class_bests, row, vocabulary, GROUPS)
    places = row * RANKED_TOKENS + tl.arange(0, RANKED_TOKENS)
    tl.store(unranked + places, candidates)
    tl.store(unranked_logits + places, scores_of(plain, candidates, candidates >= 0))

    # What all of the row's samples share: the choices without a mask, and the total of its probabilities.
    line = tl.where(is_adjusted != 0, ADJUSTED_MAXIMA, MAXIMA)
    maxima = tl.load(summary + line * GROUPS, mask=is_group, other=float("-inf"))
    peak, likeliest = find_peak(untempered, maxima)
    temperature = float_option(options, TEMPERATURE)
    tempered = (plain_row, adjusted_row, is_adjusted, vocabulary, peak, temperature)
    floor, drawn, stream = no_floor, likeliest, tl.full([], 0, tl.uint64)
    if temperature > 0:
        seed_low = tl.load(options + SEED).to(tl.uint32, bitcast=True).to(tl.uint64)
        seed_high = tl.load(options + SEED + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
        stream = mix(mix(seed_low | (seed_high << 32)) + (tl.load(positions + row) + 1).to(tl.uint64))
        maxima = (maxima - peak) / temperature
        floor = _floor(tempered, maxima, scratch, options, TILE)
        drawn = find_best(tempered, groups_from(floor, maxima, scratch), floor, stream, likeliest, TILE)

    first_rule = tl.load(first_rules + row)
    has_rule = first_rule >= 0
    plain_maxima = tl.load(summary + MAXIMA * GROUPS, mask=is_group, other=float("-inf"))
    log_total = no_floor
    if has_rule | (tl.load(options + ALTERNATIVES) >= 0):
        log_total = log_of_total(plain_maxima, tl.load(summary + MASSES * GROUPS, mask=is_group, other=0.0))
    widest = (tl.full([], 0, tl.int32), tl.full([], 0, tl.int32), no_floor)

    for sample in range(first_sample, end_sample):
        rule = rules + 5 * (first_rule + sample - first_sample)
        allowed = tl.load(rule, mask=has_rule, other=0).to(tl.pointer_type(tl.int32))
        allowed_count = tl.load(rule + 1, mask=has_rule, other=0).to(tl.int32)
        alternatives = tl.load(rule + 2, mask=has_rule, other=0).to(tl.int32)
        alternatives = tl.where(has_rule, alternatives, tl.load(options + ALTERNATIVES))
        is_random = (temperature > 0) & (tl.load(rule + 3, mask=has_rule, other=0) == 0)

        token = tl.where(is_random, drawn, likeliest)
        if allowed_count > 0:  # noqa: SIM102 (Triton evaluates both sides of `and`)
            if not contains(allowed, allowed_count, token):  # the winner among all wins under any mask that has it
                token = tl.full([], -1, tl.int32)
                if is_random:
                    token = find_best(tempered, (allowed, allowed_count, 1), floor, stream, token, TILE)
                is_random = token >= 0  # the filters may have left none of the allowed tokens
                if not is_random:
                    token = find_best(untempered, (allowed, allowed_count, 1), no_floor, None, tl.load(allowed), TILE)
        tl.store(tokens + sample, token)

        if alternatives >= 0:
            lanes = tl.arange(0, 2 * _HALF)
            target = logprobs + sample * 6 * _HALF + lanes
            ranked = (allowed, allowed_count, tl.full([], 1, tl.int32))
            if (alternatives > 0) & ((allowed_count == 0) | (tl.load(rule + 4, mask=has_rule, other=0) == 0)):
                least = tl.max(plain_maxima, 0)
                for _ in range(1, alternatives):  # so that the groups from `least` up have that many tokens
                    least = tl.max(tl.where(plain_maxima < least, plain_maxima, float("-inf")), 0)
                ranked = groups_from(least, plain_maxima, scratch)
            tl.store(target, _report(plain, ranked, no_floor, log_total, token, alternatives, GROUPS, TILE))
            if tl.load(options + REPORTS_PREFIXES) != 0:
                by_prefix, widest = _report_by_prefix(plain, prefix_addresses, token, widest, TILE)
                tl.store(target + 4 * _HALF, by_prefix)
            if tl.load(options + REPORTS_FILTERED) != 0:
                # A greedy choice is certain, and is its own only alternative.
                report = tl.where(lanes < 2, 0.0, tl.where(lanes == _HALF + 1, token.to(tl.float32), float("-inf")))
                if is_random:
                    among = (allowed, allowed_count, tl.full([], 1, tl.int32))
                    if allowed_count == 0:
                        among = groups_from(floor, maxima, scratch)
                    mass, _count = sum_mass(tempered, among, floor, TILE)
                    report = _report(tempered, among, floor, tl.log(mass), token, alternatives, GROUPS, TILE)
                tl.store(target + 2 * _HALF, report)
