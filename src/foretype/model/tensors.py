"""A weight as a checkpoint has it: an array of floats, or a quantized matrix. Every file format is read into these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]
Floats = NDArray[np.float32]

_ROUNDED_GROUP = 32


@dataclass(frozen=True)
class Quantized:
    """A matrix in which a weight is its code times a scale, plus an offset. Each output has a scale and an offset for
    every `group` inputs in a row, and the last group may be shorter.

    A code takes a byte here, whatever its bits. Back ends pack them, one matrix at a time.
    """

    codes: NDArray[np.uint8]  # [outputs, inputs], each below 2 ** bits
    scales: Floats  # [outputs, groups]
    offsets: Floats  # likewise
    group: int
    bits: int
    is_fp8: bool = False  # the codes are the bits of e4m3 floats, and the offsets are 0

    ndim = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: slice | Tensor) -> "Quantized":
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], offsets=self.offsets[outputs])

    def columns(self, first: int, end: int) -> "Quantized":
        if self.scales.shape[1] == 1:
            return replace(self, codes=self.codes[:, first:end], group=end - first)
        aligned = self.regrouped(math.gcd(self.group, first))
        groups = slice(first // aligned.group, -(-end // aligned.group))
        scales, offsets = aligned.scales[:, groups], aligned.offsets[:, groups]
        return replace(aligned, codes=self.codes[:, first:end], scales=scales, offsets=offsets)

    def reordered_inputs(self, order: Tensor, run: int) -> "Quantized":
        """`order` moves whole runs of this many inputs."""
        aligned = self.regrouped(math.gcd(self.group, run))
        groups = order[:: aligned.group] // aligned.group
        scales, offsets = aligned.scales[:, groups], aligned.offsets[:, groups]
        return replace(aligned, codes=self.codes[:, order], scales=scales, offsets=offsets)

    def regrouped(self, group: int) -> "Quantized":
        """The same weights in smaller groups, none of which may straddle two of the present ones."""
        if group == self.group:
            return self
        present = np.arange(0, self.shape[1], group) // self.group
        return replace(self, scales=self.scales[:, present], offsets=self.offsets[:, present], group=group)

    def narrowed(self) -> "Quantized":
        """The same weights in as few bits as its codes need, and in groups twice as large if those are alike in pairs.

        That undoes what `concatenate` did to a part.
        """
        matrix = self if self.is_fp8 else replace(self, bits=max(int(self.codes.max()).bit_length(), 1))
        if all(np.array_equal(each[:, 0::2], each[:, 1::2]) for each in (self.scales, self.offsets)):
            return replace(matrix, scales=self.scales[:, 0::2], offsets=self.offsets[:, 0::2], group=2 * self.group)
        return matrix


Weight = Tensor | Quantized


class StoredTensors(Protocol):
    """A checkpoint's tensors as transformers names and lays them out, without the prefix `model.` or `transformer.`.

    Each expert has matrices of its own, such as `layers.0.mlp.experts.7.gate_proj.weight`.
    """

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> Weight:
        """Raises StartupError if the tensor is missing, damaged or of an unsupported type."""


def as_float32(weight: Weight) -> Floats:
    if not isinstance(weight, Quantized):
        return weight.astype(np.float32)
    values = _fp8_values()[weight.codes] if weight.is_fp8 else weight.codes.astype(np.float32)
    values *= np.repeat(weight.scales, weight.group, axis=1)[:, : weight.shape[1]]
    values += np.repeat(weight.offsets, weight.group, axis=1)[:, : weight.shape[1]]
    return values


def rounded_to_8_bits(matrix: Floats) -> Quantized:
    """For a quantized matrix whose groups are not runs of inputs. Beside its own rounding, this error is small."""
    starts = np.arange(0, matrix.shape[1], _ROUNDED_GROUP)
    offsets = np.minimum.reduceat(matrix, starts, axis=1)
    scales = np.maximum(np.maximum.reduceat(matrix, starts, axis=1) - offsets, np.float32(1e-20)) / np.float32(255)
    groups = np.arange(matrix.shape[1]) // _ROUNDED_GROUP
    codes = np.rint((matrix - offsets[:, groups]) / scales[:, groups]).astype(np.uint8)
    return Quantized(codes, scales, offsets, _ROUNDED_GROUP, bits=8)


def concatenate(parts: Sequence[Weight]) -> Weight:
    """Along the outputs. No weight changes its value, even where the parts are of several types."""
    if len(parts) == 1:
        return parts[0]
    arrays = [part for part in parts if not isinstance(part, Quantized)]
    matrices = [part for part in parts if isinstance(part, Quantized)]
    if not matrices and len({array.dtype for array in arrays}) == 1:
        return np.concatenate(arrays)
    if arrays or len({matrix.is_fp8 for matrix in matrices}) > 1:
        return np.concatenate([as_float32(part) for part in parts])
    group = math.gcd(*(matrix.group for matrix in matrices))
    matrices = [matrix.regrouped(group) for matrix in matrices]
    return Quantized(
        codes=np.concatenate([matrix.codes for matrix in matrices]),
        scales=np.concatenate([matrix.scales for matrix in matrices]),
        offsets=np.concatenate([matrix.offsets for matrix in matrices]),
        group=group,
        bits=max(matrix.bits for matrix in matrices),
        is_fp8=matrices[0].is_fp8,
    )


def _fp8_values() -> Floats:
    import ml_dtypes  # slow to import

    values: Floats = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return values
