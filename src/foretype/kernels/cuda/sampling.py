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
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    float_option,
)
from foretype.kernels.sampler import HOPELESS
from foretype.kv.device_memory import upload
from foretype.protocol.messages import MAX_LOGPROBS, Logprob

# A report is floats: the sample's log-probability, then its alternatives' values, and from the middle on their tokens.
_REPORT_HALF = triton.next_power_of_2(1 + MAX_LOGPROBS)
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


def read_logprob(reports: NDArray[np.float32], alternatives: int, with_filtered: bool) -> Logprob:
    """From one sample's entry in `Sampler.logprobs`."""

    def read(report: list[float]) -> Logprob:
        pairs = zip(report[_REPORT_HALF + 1 :], report[1 : 1 + alternatives], strict=False)
        return Logprob(report[0], [(int(token), value) for token, value in pairs if value > -math.inf])

    logprob = read(reports[0].tolist())
    if with_filtered:
        logprob.filtered = read(reports[1].tolist())
    return logprob


class Sampler:
    """Its results stay at fixed addresses, until the next call overwrites them."""

    def __init__(self, rows: int, rules_per_row: int, vocabulary: int, device: torch.device) -> None:
        samples = rows * rules_per_row + 1  # padding rows point one beyond the last
        self._ranking_depth = max(vocabulary // _RANKED_TOKENS, 1)
        self._rules = torch.zeros(samples, 4, dtype=torch.int64, device=device)
        self.tokens = torch.zeros(samples, dtype=torch.int32, device=device)
        self.logprobs = torch.zeros(samples, 2, 2 * _REPORT_HALF, dtype=torch.float32, device=device)
        self.rankings = torch.zeros(rows, vocabulary // self._ranking_depth, dtype=torch.int32, device=device)

    def set_rules(self, rules: Sequence[tuple[Tensor | None, int | None, bool]]) -> None:
        """Each has its allowed tokens in int32, its number of alternatives, and whether it is greedy."""
        table = [
            (
                0 if allowed is None else allowed.data_ptr(),
                0 if allowed is None else len(allowed),
                -1 if alternatives is None else alternatives,
                int(greedy),
            )
            for allowed, alternatives, greedy in rules
        ]
        self._rules[: len(table)] = upload(table, torch.int64, self._rules.device)

    def sample(self, logits: Tensor, rows: Rows, slots: Tensor) -> None:
        """Each line of `slots` has a slot's packed options and, from OPTION_WORDS on, its tokens."""
        count, vocabulary = logits.shape
        adjusted = torch.empty(count, vocabulary, dtype=torch.float32, device=logits.device)
        shared = (logits, adjusted, slots, slots.stride(0), rows.slots, rows.positions, rows.first_samples)
        sizes = {"VOCABULARY": vocabulary, "TILE": min(_TILE, triton.next_power_of_2(vocabulary)), "num_warps": 16}
        adjust[count,](*shared, **sizes)
        _sample[count,](*shared, rows.first_rules, self._rules, self.tokens, self.logprobs, **sizes)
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
    scale: tl.tuple, among: tl.tuple, floor: tl.tensor, token: tl.tensor, alternatives: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The token's log-probability among the scores from `floor` up, and the likeliest of them."""
    score, best = find_best(scale, among, floor, None, None, TILE)
    mass, _ = sum_mass(scale, among, floor, score, TILE)
    log_total = score + tl.log(mass)
    _, own = tile_scores(scale, (among[0], token + 1, token < 0), token, 1)
    lanes = tl.arange(0, 2 * _HALF)
    report = tl.where(lanes == 0, tl.max(own, 0) - log_total, float("-inf"))
    for rank in range(1, alternatives + 1):
        report = tl.where(lanes == rank, score - log_total, report)
        report = tl.where(lanes == _HALF + rank, best.to(tl.float32), report)  # token ids are exact in float32
        if rank < alternatives:
            score, best = find_best(scale, among, floor, (score, best), None, TILE)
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
        rule = rules + 4 * (first_rule + sample - first_sample)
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
            target = logprobs + sample * 4 * _HALF + lanes
            plain = (plain_row, adjusted_row, 0, 0.0, 1.0)
            tl.store(target, _report(plain, everything, no_floor, token, alternatives, TILE))
            if tl.load(options + REPORTS_FILTERED) != 0:
                # A greedy choice is certain, and is its own only alternative.
                report = tl.where(lanes < 2, 0.0, tl.where(lanes == _HALF + 1, token.to(tl.float32), float("-inf")))
                if is_greedy == 0:
                    report = _report(tempered, among, floor, token, alternatives, TILE)
                tl.store(target + 2 * _HALF, report)
