"""Scans over parts of one row of logits, for the sampling kernel. They read the row through two tuples.

scale: (its plain logits, its adjusted logits, whether to read those, its length, what to subtract, what to divide by)
among: (an ascending list, how many tokens it stands for, how many each entry does: 1 for ids, or GROUP for groups)

`maxima` has the highest score of each group. `scratch` is the row's room for one list of groups.
"""

import triton
import triton.language as tl

from foretype.kernels.cuda.row_summaries import GROUP, LOWEST

_NO_TOKEN = tl.constexpr(2**31 - 1)
_PROBES = tl.constexpr(512)


@triton.jit
def scores_of(scale: tl.tuple, tokens: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """-inf for those that are not `inside`, are beyond the row's end, or are NaN."""
    plain, adjusted, is_adjusted, vocabulary, peak, temperature = scale
    inside &= tokens < vocabulary
    values = tl.load(plain + tokens, mask=inside & (is_adjusted == 0), other=0.0).to(tl.float32)
    values += tl.load(adjusted + tokens, mask=inside & (is_adjusted != 0), other=0.0)
    scores = (values - peak) / temperature
    return tl.where(inside & (scores == scores), scores, float("-inf"))


@triton.jit
def _read(scale: tl.tuple, among: tl.tuple, places: tl.tensor) -> tl.tuple:
    """The tokens at those places of `among`, and their scores."""
    listed, count, width = among
    tokens = tl.load(listed + places // width, mask=places < count, other=0) * width + places % width
    return tokens, scores_of(scale, tokens, places < count)


@triton.jit
def groups_from(floor: tl.tensor, maxima: tl.tensor, scratch: tl.tensor) -> tl.tuple:
    """An `among` with every score from `floor` up. It replaces the one before."""
    reaches = ((maxima >= floor) & (maxima > float("-inf"))).to(tl.int32)
    places = tl.cumsum(reaches, 0) - 1
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(scratch + places, tl.arange(0, maxima.shape[0]), mask=reaches != 0)
    tl.debug_barrier()
    return scratch, tl.sum(reaches, 0) * GROUP, GROUP


@triton.jit
def find_peak(scale: tl.tuple, maxima: tl.tensor) -> tl.tuple:
    """The whole row's highest score, and the lowest id that has it."""
    peak, group = _best_of(maxima, tl.arange(0, maxima.shape[0]))
    tokens = group * GROUP + tl.arange(0, GROUP)
    return peak, tl.min(tl.where(scores_of(scale, tokens, tokens >= 0) == peak, tokens, _NO_TOKEN), 0)


@triton.jit
def contains(listed: tl.tensor, count: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Whether an ascending list of ids has the token. Each round narrows it to what lies between two probes."""
    first = tl.full([], 0, tl.int32)
    while count > 1:
        step = (count + _PROBES - 1) // _PROBES
        places = tl.arange(0, _PROBES) * step
        probes = tl.load(listed + first + places, mask=places < count, other=_NO_TOKEN)
        skipped = tl.max(tl.where(probes <= token, places, 0), 0)
        first += skipped
        count = tl.minimum(step, count - skipped)
    return tl.load(listed + first) == token


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _best_of(scores: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    score = tl.max(scores, 0)
    return score, tl.min(tl.where(scores == score, tokens, _NO_TOKEN), 0)


@triton.jit
def _lane_bests(scale: tl.tuple, among: tl.tuple, floor: tl.tensor, stream: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The best score and its token in each lane, which has the places that are equal modulo TILE."""
    best_scores = tl.full([TILE], float("-inf"), tl.float32)
    best_tokens = tl.full([TILE], _NO_TOKEN, tl.int32)
    for first in range(0, among[1], TILE):
        tokens, scores = _read(scale, among, first + tl.arange(0, TILE))
        eligible = scores >= floor
        if stream is not None:
            bits = mix(stream + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15)
            uniform = ((bits >> 41).to(tl.float32) + 0.5) / 8388608.0
            scores -= tl.log(-tl.log(uniform))
        is_better = eligible & (scores > best_scores)
        best_scores = tl.where(is_better, scores, best_scores)
        best_tokens = tl.where(is_better, tokens, best_tokens)
    return best_scores, best_tokens


@triton.jit
def find_best(
    scale: tl.tuple, among: tl.tuple, floor: tl.tensor, stream: tl.tensor, otherwise: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The token with the highest score from `floor` up, or `otherwise` if there is none. The lowest id wins a tie.

    With `stream`, scores get the host's Gumbel noise.
    """
    scores, tokens = _lane_bests(scale, among, floor, stream, TILE)
    _, token = _best_of(scores, tokens)
    return tl.where(token == _NO_TOKEN, otherwise, token)


@triton.jit
def find_highest(
    scale: tl.tuple,
    among: tl.tuple,
    floor: tl.tensor,
    count: tl.tensor,
    ranks: tl.tensor,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tuple:
    """The `count` best scores from `floor` up and their tokens, laid out by `ranks`, where 0 is the best; else -inf.

    It takes one scan. After that, only the lane that a token came from is read again.
    """
    lanes = tl.arange(0, TILE)
    scores, tokens = _lane_bests(scale, among, floor, None, TILE)
    ranked_scores = tl.full(ranks.shape, float("-inf"), tl.float32)
    ranked_tokens = tl.full(ranks.shape, 0, tl.int32)
    for place in range(count):
        score, token = _best_of(scores, tokens)
        ranked_scores = tl.where(ranks == place, score, ranked_scores)
        ranked_tokens = tl.where(ranks == place, token, ranked_tokens)
        is_taken = tokens == token
        scores = tl.where(is_taken, float("-inf"), scores)
        if among[1] > TILE:
            lane = tl.max(tl.where(is_taken, lanes, 0), 0)
            rest, rest_scores = _read(scale, among, lane + TILE * tl.arange(0, TILES))
            is_left = (rest_scores >= floor) & ((rest_scores < score) | ((rest_scores == score) & (rest > token)))
            next_score, next_token = _best_of(tl.where(is_left, rest_scores, float("-inf")), rest)
            scores = tl.where(lanes == lane, next_score, scores)
            tokens = tl.where(lanes == lane, next_token, tokens)
    return ranked_scores, ranked_tokens


@triton.jit
def find_threshold(
    scale: tl.tuple,
    maxima: tl.tensor,
    scratch: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest score from which upwards the row's count, or its mass, reaches `target`; at least `low`.

    It bisects between `low` and the best score, which is 0. Each bound moves on to a real score, so the search ends.
    A round reads the groups that reach its middle, and none if their maxima alone are enough.
    """
    high = tl.full([], 0.0, tl.float32)
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        reaches = maxima >= middle
        if tl.sum(tl.where(reaches, tl.exp(maxima) if BY_MASS else 1.0, 0.0), 0) >= target:
            low = tl.min(tl.where(reaches, maxima, float("inf")), 0)
        else:
            among = groups_from(middle, maxima, scratch)
            weights = tl.full([TILE], 0.0, tl.float32)
            least_above = tl.full([TILE], float("inf"), tl.float32)
            greatest_below = tl.full([TILE], float("-inf"), tl.float32)
            for first in range(0, among[1], TILE):
                _, scores = _read(scale, among, first + tl.arange(0, TILE))
                weights += tl.where(scores >= middle, tl.exp(scores) if BY_MASS else 1.0, 0.0)
                least_above = tl.minimum(least_above, tl.where(scores >= middle, scores, float("inf")))
                greatest_below = tl.maximum(greatest_below, tl.where(scores < middle, scores, float("-inf")))
            if tl.sum(weights, 0) >= target:
                low = tl.min(least_above, 0)
            else:
                high = tl.maximum(tl.max(greatest_below, 0), tl.max(tl.where(maxima < middle, maxima, LOWEST), 0))
    return low


@triton.jit
def sum_mass(scale: tl.tuple, among: tl.tuple, floor: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The sum of exp(score) from `floor` up, and the number of its terms."""
    masses = tl.full([TILE], 0.0, tl.float32)
    counts = tl.full([TILE], 0, tl.int32)
    for first in range(0, among[1], TILE):
        _, scores = _read(scale, among, first + tl.arange(0, TILE))
        masses += tl.where(scores >= floor, tl.exp(scores), 0.0)
        counts += (scores >= floor).to(tl.int32)
    return tl.sum(masses, 0), tl.sum(counts, 0)


@triton.jit
def log_of_total(maxima: tl.tensor, masses: tl.tensor) -> tl.tensor:
    """The log of the sum of masses that are each relative to their own maximum."""
    peak = tl.maximum(tl.max(maxima, 0), LOWEST)
    return peak + tl.log(tl.sum(masses * tl.exp(maxima - peak), 0))


@triton.jit
def log_sum_exp(scale: tl.tuple, among: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    maxima = tl.full([TILE], LOWEST, tl.float32)
    masses = tl.full([TILE], 0.0, tl.float32)
    for first in range(0, among[1], TILE):
        _, scores = _read(scale, among, first + tl.arange(0, TILE))
        raised = tl.maximum(maxima, scores)
        masses = masses * tl.exp(maxima - raised) + tl.exp(scores - raised)
        maxima = raised
    return log_of_total(maxima, masses)
