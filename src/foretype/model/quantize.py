"""Weights in 8 bits. Every back end rounds them here, so all run the same model."""

import numpy as np
from numpy.typing import NDArray

from foretype.model.tensor_names import stays_in_floats
from foretype.model.tensors import Floats, Quantized, Tensor, Weight

LARGEST = 127
_ROWS_AT_ONCE = 4096  # keeps the float32 copy small


def as_8_bit_codes(name: str, tensor: Weight) -> Weight:
    """A matrix of floats becomes what `to_int8` gives, in the form of any other quantized matrix."""
    if isinstance(tensor, Quantized) or _stays_exact(name, tensor):
        return tensor
    rounded, scales = to_int8(tensor)
    codes = rounded.view(np.uint8)
    codes ^= 128  # adds 128
    return Quantized(codes, scales[:, None], scales[:, None] * np.float32(-128), group=tensor.shape[1], bits=8)


def _stays_exact(name: str, tensor: Tensor) -> bool:
    return tensor.ndim < 2 or stays_in_floats(name)


def to_int8(matrix: Tensor) -> tuple[NDArray[np.int8], Floats]:
    """With one scale for each output."""
    rounded, scales = np.empty(matrix.shape, np.int8), np.empty(len(matrix), np.float32)
    for first in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        exact = matrix[rows].astype(np.float32)
        scales[rows] = np.maximum(np.abs(exact).max(axis=1), 1e-30) / LARGEST
        rounded[rows] = np.rint(exact / scales[rows, None])
    return rounded, scales
