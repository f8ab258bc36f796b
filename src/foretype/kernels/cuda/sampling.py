"""kernels/sampler.py on the device, with one program for each row.

A program makes only the passes that its row's options need. A greedy row takes one. Penalties read the slot's tokens,
which are on the device already. Top-k and top-p search for their threshold, and sort nothing.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from foretype.kernels.sampler import HOPELESS
from foretype.kv.device_memory import upload
from foretype.protocol.messages import MAX_LOGIT_BIASES, MAX_LOGPROBS, Logprob, SamplingParams

# A slot's options, in 32-bit words: six floats, the seed, seven integers, and then the biases' tokens and values.
_OPTIONS = struct.Struct("<6fQ7i")
_TEMPERATURE = tl.constexpr(0)
_TOP_P = tl.constexpr(1)
_LOG_MIN_P = tl.constexpr(2)
_PRESENCE = tl.constexpr(3)
_FREQUENCY = tl.constexpr(4)
_REPETITION = tl.constexpr(5)
_SEED = tl.constexpr(6)
_TOP_K = tl.constexpr(8)
_WINDOW = tl.constexpr(9)
_PROMPT_LENGTH = tl.constexpr(10)
_ALTERNATIVES = tl.constexpr(11)
_REPORTS_FILTERED = tl.constexpr(12)
_IS_ADJUSTED = tl.constexpr(13)
_BIAS_COUNT = tl.constexpr(14)
_BIASES = tl.constexpr(15)
OPTION_WORDS = _OPTIONS.size // 4 + 2 * MAX_LOGIT_BIASES
_HISTORY = tl.constexpr(OPTION_WORDS)  # the slot's tokens follow

# A report is floats: the sample's log-probability, then its alternatives' values, and from the middle on their tokens.
_REPORT_HALF = triton.next_power_of_2(1 + MAX_LOGPROBS)
_HALF = tl.constexpr(_REPORT_HALF)
_HOPELESS = tl.constexpr(HOPELESS)
_LARGEST_WORD = 2**31 - 1
_TILE = 4096
_RANKED_TOKENS = 512


class Rows(NamedTuple):
    """For each row of logits."""

    slots: Tensor
    positions: Tensor
    first_samples: Tensor  # one more entry gives the end. A row without samples is skipped.
    first_rules: Tensor  # -1 for one sample under the slot's own options


def pack_options(sampling: SamplingParams, prompt_length: int, alternatives: int | None) -> NDArray[np.int32]:
    packed = _OPTIONS.pack(
        sampling.temperature,
        sampling.top_p,
        math.log(sampling.min_p) if sampling.min_p else HOPELESS,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        sampling.repetition_penalty,
        sampling.seed,
        min(sampling.top_k, _LARGEST_WORD),
        min(sampling.penalty_window, _LARGEST_WORD),
        prompt_length,
        -1 if alternatives is None else alternatives,
        sampling.reports_filtered,
        sampling.penalizes or bool(sampling.logit_bias),
        len(sampling.logit_bias),
    )
    biases = b"".join(struct.pack("<if", token, bias) for token, bias in sampling.logit_bias)
    return np.frombuffer(packed + biases, np.int32)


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
        _adjust[count,](*shared, **sizes)
        _sample[count,](*shared, rows.first_rules, self._rules, self.tokens, self.logprobs, **sizes)
        self._rank(logits)

    def _rank(self, logits: Tensor) -> None:
        """Keeps the best of each class of ids, which takes one pass. It may miss a token, but only drafts use it."""
        classes = self.rankings.shape[1]
        best = logits[:, : self._ranking_depth * classes].unflatten(1, (self._ranking_depth, classes)).max(1)
        order = best.values.argsort(1, descending=True)
        self.rankings[: len(logits)] = best.indices.gather(1, order) * classes + order


@triton.jit
def _float_option(options: tl.tensor, word: tl.tensor) -> tl.tensor:
    return tl.load(options + word).to(tl.float32, bitcast=True)


@triton.jit
def _adjust(
    logits: tl.tensor,
    adjusted: tl.tensor,
    slots: tl.tensor,
    slot_words: tl.tensor,
    row_slots: tl.tensor,
    positions: tl.tensor,
    first_samples: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes a row's logits with penalties and biases, if it has any."""
    row = tl.program_id(0).to(tl.int64)
    options = slots + tl.load(row_slots + row) * slot_words
    is_padding = tl.load(first_samples + row) == tl.load(first_samples + row + 1)
    if is_padding | (tl.load(options + _IS_ADJUSTED) == 0):
        return
    source, target, lanes = logits + row * VOCABULARY, adjusted + row * VOCABULARY, tl.arange(0, TILE)
    for first in range(0, VOCABULARY, TILE):
        inside = first + lanes < VOCABULARY
        tl.store(target + first + lanes, tl.load(source + first + lanes, mask=inside).to(tl.float32), mask=inside)

    end = tl.load(positions + row) + 1
    window = tl.load(options + _WINDOW)
    counted_from = tl.where(window > 0, tl.maximum(end - window, 0), tl.load(options + _PROMPT_LENGTH))
    repetition = _float_option(options, _REPETITION)
    # Each phase waits for the one before, as other threads write the same tokens.
    if repetition != 1:
        tl.debug_barrier()
        _penalize_once(source, target, options, tl.where(window > 0, counted_from, 0), end, repetition, 0.0, TILE)
    presence = _float_option(options, _PRESENCE)
    if presence != 0:
        tl.debug_barrier()
        _penalize_once(source, target, options, counted_from, end, repetition, presence, TILE)
    tl.debug_barrier()
    frequency = _float_option(options, _FREQUENCY)
    if frequency != 0:
        for first in range(counted_from, end, TILE):
            inside = first + lanes < end
            tokens = tl.load(options + _HISTORY + first + lanes, mask=inside, other=0)
            tl.atomic_add(target + tokens, tl.zeros([TILE], tl.float32) - frequency, mask=inside, sem="relaxed")
        tl.debug_barrier()
    biases = tl.load(options + _BIAS_COUNT)
    for first in range(0, biases, TILE):
        inside = first + lanes < biases
        pairs = options + _BIASES + 2 * (first + lanes)
        bias = tl.load(pairs + 1, mask=inside, other=0).to(tl.float32, bitcast=True)
        tl.atomic_add(target + tl.load(pairs, mask=inside, other=0), bias, mask=inside, sem="relaxed")


@triton.jit
def _penalize_once(
    source: tl.tensor,
    target: tl.tensor,
    options: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    repetition: tl.tensor,
    presence: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Every occurrence of a token writes the same value, computed from the plain logit. So it counts once."""
    for first in range(begin, end, TILE):
        places = first + tl.arange(0, TILE)
        tokens = tl.load(options + _HISTORY + places, mask=places < end, other=0)
        values = tl.load(source + tokens).to(tl.float32)
        values = tl.where(values > 0, values / repetition, values * repetition)
        tl.store(target + tokens, values - presence, mask=places < end)


# The functions below read a row through two tuples.
#   scale: (its plain logits, its adjusted logits, whether to read those, what to subtract, what to divide by)
#   among: (a list of tokens, how many to read, whether to use that list in place of the whole vocabulary)


@triton.jit
def _scores(scale: tl.tuple, among: tl.tuple, first: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """One tile's tokens and their scores, which are -inf beyond the end."""
    plain, adjusted, is_adjusted, peak, temperature = scale
    listed, count, is_listed = among
    places = first + tl.arange(0, TILE)
    inside = places < count
    tokens = tl.where(is_listed, tl.load(listed + places, mask=inside & is_listed, other=0), places)
    values = tl.load(plain + tokens, mask=inside & (is_adjusted == 0), other=0.0).to(tl.float32)
    values += tl.load(adjusted + tokens, mask=inside & (is_adjusted != 0), other=0.0)
    return tokens, tl.where(inside, (values - peak) / temperature, float("-inf"))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _best(
    scale: tl.tuple, among: tl.tuple, floor: tl.tensor, after: tl.tuple, stream: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The highest score from `floor` up, and its token; the lowest id wins a tie. The score is -inf if there is none.

    With `after`, a score and its token, only what ranks below that. With `stream`, scores get the host's Gumbel noise.
    """
    best_scores = tl.full([TILE], float("-inf"), tl.float32)
    best_tokens = tl.zeros([TILE], tl.int32)
    for first in range(0, among[1], TILE):
        tokens, scores = _scores(scale, among, first, TILE)
        eligible = scores >= floor
        if after is not None:
            eligible &= (scores < after[0]) | ((scores == after[0]) & (tokens > after[1]))
        if stream is not None:
            bits = _mix(stream + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15)
            uniform = ((bits >> 41).to(tl.float32) + 0.5) / 8388608.0
            scores -= tl.log(-tl.log(uniform))
        is_better = eligible & (scores > best_scores)
        best_scores = tl.where(is_better, scores, best_scores)
        best_tokens = tl.where(is_better, tokens, best_tokens)
    score = tl.max(best_scores, 0)
    return score, tl.min(tl.where(best_scores == score, best_tokens, 2147483647), 0)


@triton.jit
def _threshold(
    scale: tl.tuple, among: tl.tuple, low: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The highest score from which upwards the count, or the mass, reaches `target`; at least `low`.

    It bisects between `low` and the best score, which is 0. Each bound moves on to a real score, so the search ends.
    """
    high = tl.zeros([], tl.float32)
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        weights = tl.zeros([TILE], tl.float32)
        least_above = tl.full([TILE], float("inf"), tl.float32)
        greatest_below = tl.full([TILE], float("-inf"), tl.float32)
        for first in range(0, among[1], TILE):
            _, scores = _scores(scale, among, first, TILE)
            weights += tl.where(scores >= middle, tl.exp(scores) if BY_MASS else 1.0, 0.0)
            least_above = tl.minimum(least_above, tl.where(scores >= middle, scores, float("inf")))
            greatest_below = tl.maximum(greatest_below, tl.where(scores < middle, scores, float("-inf")))
        is_enough = tl.sum(weights, 0) >= target
        low = tl.where(is_enough, tl.min(least_above, 0), low)
        high = tl.where(is_enough, high, tl.max(greatest_below, 0))
    return low


@triton.jit
def _mass(scale: tl.tuple, among: tl.tuple, floor: tl.tensor, peak: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The sum of exp(score - peak) from `floor` up, and the number of its terms."""
    masses = tl.zeros([TILE], tl.float32)
    counts = tl.zeros([TILE], tl.int32)
    for first in range(0, among[1], TILE):
        _, scores = _scores(scale, among, first, TILE)
        masses += tl.where(scores >= floor, tl.exp(scores - peak), 0.0)
        counts += (scores >= floor).to(tl.int32)
    return tl.sum(masses, 0), tl.sum(counts, 0)


@triton.jit
def _floor(scale: tl.tuple, everything: tl.tuple, options: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The lowest score that top-k, then top-p, and min-p let through."""
    floor = tl.full([], _HOPELESS, tl.float32)
    top_k = tl.load(options + _TOP_K)
    top_p = _float_option(options, _TOP_P)
    if top_k > 0:
        floor = _threshold(scale, everything, floor, top_k.to(tl.float32), False, TILE)
    if top_p < 1:
        mass, count = _mass(scale, everything, floor, 0.0, TILE)
        ties_beyond_k = tl.where(top_k > 0, tl.maximum(count - top_k, 0), 0)
        floor = _threshold(scale, everything, floor, top_p * (mass - ties_beyond_k * tl.exp(floor)), True, TILE)
    return tl.maximum(floor, _float_option(options, _LOG_MIN_P))


@triton.jit
def _report(
    scale: tl.tuple, among: tl.tuple, floor: tl.tensor, token: tl.tensor, alternatives: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The token's log-probability among the scores from `floor` up, and the likeliest of them."""
    score, best = _best(scale, among, floor, None, None, TILE)
    mass, _ = _mass(scale, among, floor, score, TILE)
    log_total = score + tl.log(mass)
    _, own = _scores(scale, (among[0], token + 1, token < 0), token, 1)
    lanes = tl.arange(0, 2 * _HALF)
    report = tl.where(lanes == 0, tl.max(own, 0) - log_total, float("-inf"))
    for rank in range(1, alternatives + 1):
        report = tl.where(lanes == rank, score - log_total, report)
        report = tl.where(lanes == _HALF + rank, best.to(tl.float32), report)  # token ids are exact in float32
        if rank < alternatives:
            score, best = _best(scale, among, floor, (score, best), None, TILE)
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
    is_adjusted = tl.load(options + _IS_ADJUSTED)
    untempered = (plain_row, adjusted_row, is_adjusted, 0.0, 1.0)
    everything = (tokens, VOCABULARY, row < 0)
    no_floor = tl.full([], float("-inf"), tl.float32)

    temperature = _float_option(options, _TEMPERATURE)
    peak = tl.zeros([], tl.float32)
    floor = no_floor
    if temperature > 0:
        peak, _ = _best(untempered, everything, no_floor, None, None, TILE)
        floor = _floor((plain_row, adjusted_row, is_adjusted, peak, temperature), everything, options, TILE)
    tempered = (plain_row, adjusted_row, is_adjusted, peak, temperature)
    seed_low = tl.load(options + _SEED).to(tl.uint32, bitcast=True).to(tl.uint64)
    seed_high = tl.load(options + _SEED + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    stream = _mix(_mix(seed_low | (seed_high << 32)) + (tl.load(positions + row) + 1).to(tl.uint64))

    first_rule = tl.load(first_rules + row)
    has_rule = first_rule >= 0
    for sample in range(first_sample, end_sample):
        rule = rules + 4 * (first_rule + sample - first_sample)
        allowed = tl.load(rule, mask=has_rule, other=0).to(tl.pointer_type(tl.int32))
        allowed_count = tl.load(rule + 1, mask=has_rule, other=0).to(tl.int32)
        among = (allowed, tl.where(allowed_count > 0, allowed_count, VOCABULARY), allowed_count > 0)
        alternatives = tl.load(rule + 2, mask=has_rule, other=0).to(tl.int32)
        alternatives = tl.where(has_rule, alternatives, tl.load(options + _ALTERNATIVES))
        is_random = (temperature > 0) & (tl.load(rule + 3, mask=has_rule, other=0) == 0)

        score = no_floor
        token = tl.zeros([], tl.int32)
        if is_random:
            score, token = _best(tempered, among, floor, None, stream, TILE)
        is_greedy = score == no_floor  # also if the filters left none of the allowed tokens
        if is_greedy:
            score, token = _best(untempered, among, no_floor, None, None, TILE)
        tl.store(tokens + sample, token)

        if alternatives >= 0:
            lanes = tl.arange(0, 2 * _HALF)
            target = logprobs + sample * 4 * _HALF + lanes
            plain = (plain_row, adjusted_row, 0, 0.0, 1.0)
            tl.store(target, _report(plain, everything, no_floor, token, alternatives, TILE))
            if tl.load(options + _REPORTS_FILTERED) != 0:
                # A greedy choice is certain, and is its own only alternative.
                report = tl.where(lanes < 2, 0.0, tl.where(lanes == _HALF + 1, token.to(tl.float32), float("-inf")))
                if is_greedy == 0:
                    report = _report(tempered, among, floor, token, alternatives, TILE)
                tl.store(target + 2 * _HALF, report)
