"""Penalties and biases, from a slot's tokens on the device. A row without any costs nothing."""

import triton
import triton.language as tl

from foretype.kernels.cuda.slot_options import (
    BIAS_COUNT,
    BIASES,
    FREQUENCY,
    HISTORY,
    IS_ADJUSTED,
    PRESENCE,
    PROMPT_LENGTH,
    REPETITION,
    WINDOW,
    float_option,
)


@triton.jit
def adjust(
    logits: tl.tensor,
    adjusted: tl.tensor,
    slots: tl.tensor,
    slot_words: tl.tensor,
    row_slots: tl.tensor,
    first_samples: tl.tensor,
    vocabulary: tl.tensor,
    positions: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Writes a row's logits with penalties and biases, if it has any."""
    row = tl.program_id(0).to(tl.int64)
    options = slots + tl.load(row_slots + row) * slot_words
    is_padding = tl.load(first_samples + row) == tl.load(first_samples + row + 1)
    if is_padding | (tl.load(options + IS_ADJUSTED) == 0):
        return
    source, target, lanes = logits + row * vocabulary, adjusted + row * vocabulary, tl.arange(0, TILE)
    for first in range(0, vocabulary, TILE):
        inside = first + lanes < vocabulary
        tl.store(target + first + lanes, tl.load(source + first + lanes, mask=inside).to(tl.float32), mask=inside)

    end = tl.load(positions + row) + 1
    window = tl.load(options + WINDOW)
    counted_from = tl.where(window > 0, tl.maximum(end - window, 0), tl.load(options + PROMPT_LENGTH))
    repetition = float_option(options, REPETITION)
    # Each phase waits for the one before, as other threads write the same tokens.
    if repetition != 1:
        tl.debug_barrier()
        _penalize_once(source, target, options, tl.where(window > 0, counted_from, 0), end, repetition, 0.0, TILE)
    presence = float_option(options, PRESENCE)
    if presence != 0:
        tl.debug_barrier()
        _penalize_once(source, target, options, counted_from, end, repetition, presence, TILE)
    tl.debug_barrier()
    frequency = float_option(options, FREQUENCY)
    if frequency != 0:
        for first in range(counted_from, end, TILE):
            inside = first + lanes < end
            tokens = tl.load(options + HISTORY + first + lanes, mask=inside, other=0)
            tl.atomic_add(target + tokens, tl.zeros([TILE], tl.float32) - frequency, mask=inside, sem="relaxed")
        tl.debug_barrier()
    biases = tl.load(options + BIAS_COUNT)
    for first in range(0, biases, TILE):
        inside = first + lanes < biases
        pairs = options + BIASES + 2 * (first + lanes)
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
        tokens = tl.load(options + HISTORY + places, mask=places < end, other=0)
        values = tl.load(source + tokens).to(tl.float32)
        values = tl.where(values > 0, values / repetition, values * repetition)
        tl.store(target + tokens, values - presence, mask=places < end)
