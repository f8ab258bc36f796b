"""Applies an adapter's change to one of its base's tensors.

The result is in float32, as 16 bits would round much of a small update away. Workers of one revision must get the same
bits on every host, though each BLAS adds in an order of its own. So all sums here are exact: see `_on_grid`.
"""

import math
from functools import lru_cache
from typing import Any

import ml_dtypes  # noqa: F401  # gives numpy bfloat16
import numpy as np
from numpy.typing import NDArray

from foretype.model.adapters.adapter import Adapter
from foretype.model.adapters.changes import Change, tensor_error
from foretype.model.adapters.header import Array
from foretype.model.config import ModelConfig
from foretype.model.fused_rows import part_of_fused
from foretype.model.tensors import Floats, Tensor
from foretype.protocol.errors import StartupError

_WEIGHTS_AT_ONCE = 1 << 18  # keeps the float64 copies small
_FLOAT64_BITS = 53


class Merger:
    def __init__(self, adapter: Adapter, config: ModelConfig) -> None:
        self._adapter, self._config = adapter, config
        self._read = lru_cache(4)(self._read_checked)  # a layer's experts share four arrays

    def merged(self, name: str, change: Change, base: Tensor, is_conv1d: bool) -> Tensor:
        """`name` is as in StoredTensors. GPT-2's Conv1D stores its matrix as [inputs, outputs]."""
        tensor = base
        if replacement := change.replacement:
            tensor = self._part(name, change, self._read(replacement))
            own_rows = int(change.is_table)  # an adapter may have added tokens
            self._check(replacement, np.squeeze(tensor).shape[own_rows:] == np.squeeze(base).shape[own_rows:], base)
        if not (change.rows or change.addend or change.a):
            return tensor
        tensor = tensor.astype(np.float32)
        if change.rows:
            self._check(change.rows, change.rows.shape[1:] == tensor.shape[1:], tensor)
            if (token := max(change.tokens)) >= len(tensor):
                raise self._error(change.rows, f"is for the token {token}, and the model has only {len(tensor)}")
            tensor[list(change.tokens)] = self._read(change.rows)
        with np.errstate(all="ignore"):  # the result is checked
            if change.addend:
                self._check(change.addend, change.addend.shape == tensor.shape, tensor)
                tensor += np.float32(change.scale) * self._read(change.addend).astype(np.float32)
            if change.a:
                self._add_lora(name, change, tensor.T if is_conv1d or change.is_lookup else tensor)
        if not np.isfinite(tensor).all():
            raise tensor_error(self._adapter.source, change.key, "gives weights that are not finite numbers")
        return tensor

    def _add_lora(self, name: str, change: Change, matrix: Floats) -> None:
        """In place. `matrix` is [outputs, inputs]."""
        assert change.a and change.b
        a, b = self._read(change.a), self._read(change.b)
        if change.experts:  # an expert's rows of a lie together, and its columns of b are interleaved with the others'
            expert = int(name.split(".")[-3])
            a, b = a.reshape(change.experts, -1, a.shape[1])[expert], b[:, expert :: change.experts]
        b = self._part(name, change, b)
        self._check(change.a, a.shape[1:] == matrix.shape[1:], matrix)
        self._check(change.b, len(b) == len(matrix), matrix)
        if change.magnitude:
            magnitude = self._part(name, change, self._read(change.magnitude)).astype(np.float64)
            self._check(change.magnitude, magnitude.shape == matrix.shape[:1], matrix)
        columns, step = _on_grid(a.T).T, max(_WEIGHTS_AT_ONCE // matrix.shape[1], 1)
        for rows in (slice(first, first + step) for first in range(0, len(matrix), step)):
            summed = _on_grid(b[rows]) @ columns
            summed *= change.scale
            summed += matrix[rows]
            if change.magnitude:
                summed *= (magnitude[rows] / np.sqrt(np.square(_on_grid(summed)).sum(axis=1)))[:, None]
            matrix[rows] = summed

    def _part(self, name: str, change: Change, whole: Tensor) -> Tensor:
        part: Any = part_of_fused(self._config, name, whole, by_key_head=True) if change.is_fused else whole
        return np.asarray(part)

    def _read_checked(self, array: Array) -> Tensor:
        data = np.fromfile(self._adapter.weight_file, np.uint8, array.size, offset=array.start)
        if len(data) < array.size:
            raise self._error(array, "is cut short")
        values = data.view(array.dtype).reshape(array.shape)
        with np.errstate(invalid="ignore"):
            if not np.isfinite(values).all():
                raise self._error(array, "has a value that is not a finite number")
        return values

    def _check(self, array: Array, fits: bool, base: Tensor) -> None:
        if not fits:
            raise self._error(array, f"has the shape {array.shape}, which does not fit the base's {base.shape}")

    def _error(self, array: Array, fault: str) -> StartupError:
        return tensor_error(self._adapter.source, array.key, fault)


def _on_grid(rows: Tensor) -> NDArray[np.float64]:
    """Rounds each row to whole multiples of a power of two, so that float64 holds any sum of two rows' products.

    That leaves 24 bits at a rank of 32, and 22 at a rank of 512.
    """
    wide = rows.astype(np.float64)
    bits = (_FLOAT64_BITS - math.ceil(math.log2(wide.shape[1]))) // 2
    _, exponents = np.frexp(np.abs(wide).max(axis=1, keepdims=True))
    step = np.ldexp(1.0, exponents - bits)
    rounded: NDArray[np.float64] = np.rint(wide / step) * step
    return rounded
