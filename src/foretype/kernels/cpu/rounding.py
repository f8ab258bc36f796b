"""Turns a matrix into the strips that formats.py describes.

Every host must get the same bytes. So floats are only combined element by element, and all sums are of integers.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from foretype.kernels.cpu import formats
from foretype.kernels.cpu.formats import LANES, ROTATION, STRIP, UNSIGNED_ZERO, Format
from foretype.model.tensors import Floats, Quantized, Tensor

Rounded = tuple[Tensor, Floats]  # one group of a matrix: [outputs, inputs] of integers, and a scale for each output

_INT11_PEAK = 2**15 - 64  # leaves room for rounding upwards
_CODES_PEAK = 125  # leaves room for the rounding of slope, product and intercept
_INT4_CLIPPING = (0.65, 0.75, 0.85, 1.0)  # tried for each group: the share of its largest weight that stays in range


def float_strips(matrix: Tensor) -> tuple[Format, Tensor]:
    """In the type that the checkpoint has."""
    inputs = matrix.shape[1]
    if matrix.dtype.name == "bfloat16":
        return formats.BFLOAT16, matrix.view(np.uint16).reshape(-1, 2, LANES, inputs).transpose(0, 3, 2, 1)
    strips = matrix.reshape(-1, STRIP, inputs).transpose(0, 2, 1)
    return (formats.FLOAT16, strips) if matrix.dtype == np.float16 else (formats.FLOAT32, strips.astype(np.float32))


def integer_strips(matrix: Tensor, kind: Format) -> Tensor:
    exact = _padded(matrix.astype(np.float32), kind)
    if kind.is_rotated:
        exact = _rotated(exact) / np.float32(ROTATION)
    return _strips([_ROUNDERS[kind](group) for group in _groups(exact, kind)], kind)


def strips_of_int8(matrix: NDArray[np.int8], scales: Floats) -> Tensor:
    """For a matrix that is already rounded, with one scale for each output."""
    kind = formats.INT8_BY_16
    return _strips([(group, scales) for group in _groups(_padded(matrix, kind), kind)], kind)


def strips_of_codes(matrix: Quantized, kind: Format) -> Tensor:
    """Its codes stay as they are, or are mirrored where their scale is negative. Its groups must be whole blocks."""
    outputs, highest = len(matrix), (1 << matrix.bits) - 1
    matrix = matrix.regrouped(kind.block_inputs)
    codes = _padded(matrix.codes, kind).reshape(outputs, -1, kind.block_inputs)
    padding = (0, 0), (0, codes.shape[1] - matrix.scales.shape[1])
    steps, offsets = np.pad(matrix.scales, padding), np.pad(matrix.offsets, padding)
    codes = codes ^ ((steps < 0) * np.uint8(highest))[:, :, None]
    lowest, steps = offsets + np.minimum(steps, 0) * np.float32(highest), np.abs(steps)

    # Slopes must leave room for the format's highest code, which is above that of a matrix with fewer bits.
    peaks = np.maximum(np.abs(lowest), np.abs(lowest + steps * np.float32(highest)))
    peaks = np.maximum(peaks, steps * np.float32(_CODES_PEAK * 256 / (255 * kind.slope_unit)))
    group_blocks = kind.group_inputs // kind.block_inputs
    peaks = np.maximum.reduceat(peaks, np.arange(0, steps.shape[1], group_blocks), axis=1)
    scales = np.maximum(peaks, np.float32(1e-20)) / np.float32(_CODES_PEAK)
    by_block = np.repeat(scales, group_blocks, axis=1)[:, : steps.shape[1]]
    steps, lowest = np.stack([steps, lowest]) / by_block

    slopes = np.rint(steps * np.float32(256 / kind.slope_unit)).astype(np.uint8)
    # The intercept makes up for what the slope and the rounding down get wrong at the middle codes.
    middle = np.arange(highest // 4, highest + 1 - highest // 4)
    mean_products = (np.outer(np.arange(256) * kind.slope_unit, middle) >> 8).sum(axis=1) / len(middle)
    intercepts = np.rint(UNSIGNED_ZERO + lowest + steps * np.float32(highest / 2) - mean_products[slopes])
    factors = slopes | intercepts.astype(np.uint16) << 8

    def by_turn(values: Tensor) -> Tensor:
        """From [outputs, any] to [strips, turns, a turn's values, outputs]."""
        turns = kind.padded(matrix.shape[1]) // kind.turn_inputs
        return np.ascontiguousarray(values.reshape(outputs // STRIP, STRIP, turns, -1).transpose(0, 2, 3, 1))

    # In the order that undoes the kernels' own: they take the odd bytes of a lane before the even ones.
    order = [1, 0, 3, 2] if kind.row_bits == 8 else [2, 0, 3, 1]
    lanes = by_turn(codes.reshape(-1, 4).take(order, axis=1).view(np.uint32))
    pieces = [by_turn(factors).view(np.uint8), _lines_of_codes(lanes, kind.code_bits).view(np.uint8)]
    turns = np.concatenate([each.reshape(*each.shape[:2], -1) for each in pieces], axis=2)
    group_turns = kind.group_inputs // kind.turn_inputs
    parts = []
    for group, first in enumerate(range(0, turns.shape[1], group_turns)):
        parts += [np.ascontiguousarray(scales[:, group]).view(np.uint8), turns[:, first : first + group_turns]]
    return np.hstack([part.reshape(len(turns), -1) for part in parts])


def _lines_of_codes(lanes: NDArray[np.uint32], bits: int) -> Tensor:
    """`lanes` is [strips, turns, a turn's lanes, outputs], with a code in each byte."""
    if bits == 6:
        lines = [
            lanes[:, :, first + place] | (lanes[:, :, first + 3] >> 2 * place & 0x03030303) << 6
            for first in (0, 4)
            for place in range(3)
        ]
        return np.stack(lines, axis=2)
    nibbles = lanes & 0x0F0F0F0F
    lines = [nibbles[:, :, 0::2] | nibbles[:, :, 1::2] << 4]
    if bits == 5:
        fifths = (lanes >> 4 & 0x01010101) << np.arange(lanes.shape[2], dtype=np.uint32)[:, None]
        lines.append(np.bitwise_or.reduce(fifths, axis=2, keepdims=True))
    return np.concatenate(lines, axis=2)


def nearest_int8(matrix: Floats) -> Floats:
    """The values that the matrix has as INT8_BY_16."""
    groups = map(_to_int8, _groups(matrix, formats.INT8_BY_16))
    return np.hstack([rounded * scales[:, None] for rounded, scales in groups])


def _padded(matrix: Tensor, kind: Format) -> Tensor:
    return np.pad(matrix, ((0, 0), (0, kind.padded(matrix.shape[1]) - matrix.shape[1])))


def _groups(matrix: Tensor, kind: Format) -> list[Tensor]:
    return np.split(matrix, range(kind.group_inputs, matrix.shape[1], kind.group_inputs), axis=1)


def _strips(groups: list[Rounded], kind: Format) -> Tensor:
    """A 32-bit lane holds neighbouring inputs of one output. Only INT8_BY_16, which is widened on loading, has half."""
    lane_bytes = 2 if kind == formats.INT8_BY_16 else 4
    parts = []
    for rounded, scales in groups:
        strips = len(scales) // STRIP
        lanes = np.ascontiguousarray(rounded).view(f"u{lane_bytes}").reshape(strips, STRIP, -1).swapaxes(1, 2)
        parts += [np.ascontiguousarray(each).reshape(strips, -1).view(np.uint8) for each in (scales, lanes)]
    return np.hstack(parts)


def _rotated(matrix: Floats) -> Floats:
    """The Hadamard transform of each block of inputs. Rows get the same, which spreads an outlier over its block."""
    blocks = matrix
    for stage in range(ROTATION.bit_length() - 1):
        low, high = blocks.reshape(-1, 2, 1 << stage).swapaxes(0, 1)
        blocks = np.stack([low + high, low - high], axis=1)
    return blocks.reshape(matrix.shape)


def _scales_for(group: Floats, peak: int) -> Floats:
    scales: Floats = np.maximum(np.abs(group).max(axis=1), np.float32(1e-20)) / np.float32(peak)
    return scales


def _to_int8(group: Floats) -> Rounded:
    scales = _scales_for(group, 127)
    return np.rint(group / scales[:, None]).astype(np.int8), scales


def _to_unsigned_int8(group: Floats) -> Rounded:
    rounded, scales = _to_int8(group)
    return (rounded.astype(np.int16) + UNSIGNED_ZERO).astype(np.uint8), scales


def _to_int11(group: Floats) -> Rounded:
    """Stores three weights in two int16s, a and b, which kernels use as they are. The third is (32 a + b) * 64.

    So the five low bits of a and of b are chosen for the third weight, and their eleven high bits for their own.
    """
    scales = _scales_for(group, _INT11_PEAK)
    lengths = np.sqrt(np.square(np.rint(group / scales[:, None]).astype(np.int64)).sum(axis=1))
    scales *= np.maximum(lengths / formats.WEIGHTS_LENGTH, 1).astype(np.float32)
    first, second, third = (group / scales[:, None]).reshape(len(group), -1, 3, 2).transpose(2, 0, 1, 3)

    def nearest(wanted: Floats, low_bits: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.rint((wanted - low_bits.astype(np.float32)) / 32).astype(np.int32) * 32 + low_bits

    ten_bits = np.rint(third / 64).astype(np.int32)
    b = nearest(second, ten_bits % 32)
    a = nearest(first, (ten_bits - b) // 32 % 32)
    return np.stack([a, b], axis=2).astype(np.int16).reshape(len(group), -1), scales


def _to_int4(group: Floats) -> Rounded:
    """A nibble n stands for the unsigned byte 16 n + 8. The low nibbles of a lane are four inputs, then the high."""
    fine_scales = _scales_for(group, 1024)
    fine = np.rint(group / fine_scales[:, None]).astype(np.int32)
    widths = np.array([round(128 * share) for share in _INT4_CLIPPING], np.int32)[:, None, None]
    nibbles = np.clip(fine // widths + 8, 0, 15)
    levels = 16 * nibbles + 8 - UNSIGNED_ZERO
    # The least-squares scale is agreement / power, and it leaves the least error where agreement² / power is largest.
    agreement, power = (levels * fine).sum(axis=2), np.square(levels).sum(axis=2)
    best = (agreement.astype(np.float64) ** 2 / power).argmax(axis=0), np.arange(len(group))
    low, high = nibbles[best].astype(np.uint8).reshape(len(group), -1, 2, 4).transpose(2, 0, 1, 3)
    return (low | high << 4).reshape(len(group), -1), fine_scales * (agreement / power)[best].astype(np.float32)


_ROUNDERS: dict[Format, Callable[[Floats], Rounded]] = {
    formats.INT11: _to_int11,
    formats.INT8_BY_16: _to_int8,
    formats.INT8: _to_unsigned_int8,
    formats.INT4: _to_int4,
}
