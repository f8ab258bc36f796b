"""Passes over one row of logits, for the sampling kernel. They read the row through two tuples.

scale: (its plain logits, its adjusted logits, whether to read those, what to subtract, what to divide by)
among: (a list of tokens, how many to read, whether to use that list in place of the whole vocabulary)
"""

import triton
import triton.language as tl


@triton.jit
def tile_scores(scale: tl.tuple, among: tl.tuple, first: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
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
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def find_best(
    scale: tl.tuple, among: tl.tuple, floor: tl.tensor, after: tl.tuple, stream: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The highest score from `floor` up, and its token; the lowest id wins a tie. The score is -inf if there is none.

    With `after`, a score and its token, only what ranks below that. With `stream`, scores get the host's Gumbel noise.
    """
    best_scores = tl.full([TILE], float("-inf"), tl.float32)
    best_tokens = tl.zeros([TILE], tl.int32)
    for first in range(0, among[1], TILE):
        tokens, scores = tile_scores(scale, among, first, TILE)
        eligible = scores >= floor
        if after is not None:
            eligible &= (scores < after[0]) | ((scores == after[0]) & (tokens > after[1]))
        if stream is not None:
            bits = mix(stream + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15)
            uniform = ((bits >> 41).to(tl.float32) + 0.5) / 8388608.0
            scores -= tl.log(-tl.log(uniform))
        is_better = eligible & (scores > best_scores)
        best_scores = tl.where(is_better, scores, best_scores)
        best_tokens = tl.where(is_better, tokens, best_tokens)
    score = tl.max(best_scores, 0)
    return score, tl.min(tl.where(best_scores == score, best_tokens, 2147483647), 0)


@triton.jit
def find_threshold(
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
            _, scores = tile_scores(scale, among, first, TILE)
            weights += tl.where(scores >= middle, tl.exp(scores) if BY_MASS else 1.0, 0.0)
            least_above = tl.minimum(least_above, tl.where(scores >= middle, scores, float("inf")))
            greatest_below = tl.maximum(greatest_below, tl.where(scores < middle, scores, float("-inf")))
        is_enough = tl.sum(weights, 0) >= target
        low = tl.where(is_enough, tl.min(least_above, 0), low)
        high = tl.where(is_enough, high, tl.max(greatest_below, 0))
    return low


@triton.jit
def sum_mass(scale: tl.tuple, among: tl.tuple, floor: tl.tensor, peak: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The sum of exp(score - peak) from `floor` up, and the number of its terms."""
    masses = tl.zeros([TILE], tl.float32)
    counts = tl.zeros([TILE], tl.int32)
    for first in range(0, among[1], TILE):
        _, scores = tile_scores(scale, among, first, TILE)
        masses += tl.where(scores >= floor, tl.exp(scores - peak), 0.0)
        counts += (scores >= floor).to(tl.int32)
    return tl.sum(masses, 0), tl.sum(counts, 0)
