"""Cutting and joining quantized matrices changes no weight."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from foretype.model.tensors import Quantized, as_float32, concatenate, rounded_to_8_bits

GROUPS = st.sampled_from([16, 32, 48, 128, 200])


def matrix(group, bits=4, inputs=200):
    random = np.random.default_rng(group)
    scales, offsets = random.standard_normal((2, 5, -(-inputs // group)), np.float32)
    return Quantized(random.integers(0, 2**bits, (5, inputs), np.uint8), scales, offsets, group, bits)


@given(GROUPS, st.integers(0, 199), st.integers(1, 200))
def test_columns_keep_their_weights(group, first, count):
    whole, end = matrix(group), min(first + count, 200)
    assert np.array_equal(as_float32(whole.columns(first, end)), as_float32(whole)[:, first:end])


@given(GROUPS, GROUPS, st.sampled_from([4, 6]))
def test_matrices_of_different_types_are_joined_without_loss(first, second, bits):
    parts = [matrix(first), matrix(second, bits)]
    joined = concatenate(parts)
    assert joined.bits == bits
    assert np.array_equal(as_float32(joined), np.vstack([as_float32(part) for part in parts]))
    assert np.array_equal(concatenate([parts[0], as_float32(parts[1])]), as_float32(joined))


def test_rounding_to_8_bits_is_off_by_half_a_step_at_most():
    exact = as_float32(matrix(48))
    rounded = rounded_to_8_bits(exact)
    steps = np.repeat(rounded.scales, rounded.group, axis=1)[:, :200]
    assert (np.abs(as_float32(rounded) - exact) <= 0.501 * steps).all()
