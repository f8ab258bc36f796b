"""A quantized matrix as the reference and CUDA back ends keep it in memory."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foretype.model.tensors import Floats, Quantized

WIDENED_BYTES = 128 << 20  # the most of a matrix that the CUDA back end holds in floats, for a large step's product


@dataclass(frozen=True)
class PackedMatrix:
    """A weight is ((code - zero) * scale + offset) * its row's scale.

    The row's scale takes the magnitude out of the others, so that float16 has the range for them.
    Scales and offsets are column-major, so that those of a tile of outputs are read in one piece.
    """

    codes: Tensor  # uint8 [outputs, bytes]. Of two 4-bit codes in a byte, the first is in the low half.
    row_scales: Tensor  # float32 [outputs]
    scales: Tensor | None  # [outputs, groups]. None if the row's scale is all that a row has.
    offsets: Tensor | None  # likewise. None if the codes are symmetric around `zero`.
    inputs: int
    group: int
    bits: int  # that a code takes: 4 or 8
    zero: int
    is_fp8: bool

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.codes, self.row_scales, self.scales, self.offsets) if part is not None)

    def rows(self, index: Tensor | slice) -> Tensor:
        """In float32."""
        codes = self.codes[index]
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)[:, : self.inputs]
        values = codes.view(torch.float8_e4m3fn).float() if self.is_fp8 else codes.float().sub_(self.zero)
        if self.scales is not None:
            values *= self._for_each_input(self.scales[index])
        if self.offsets is not None:
            values += self._for_each_input(self.offsets[index])
        return values.mul_(self.row_scales[index][:, None])

    def _for_each_input(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group, dim=1)[:, : self.inputs]


def pack(matrix: Quantized, device: torch.device, dtype: torch.dtype) -> PackedMatrix:
    """For a `dtype` of 16 bits, scales and offsets are rounded to float16. For float32 they are not."""
    zero = 0 if matrix.is_fp8 else 1 << (matrix.bits - 1)
    offsets = matrix.offsets + np.float32(zero) * matrix.scales
    has_offsets = bool(offsets.any())
    has_groups = has_offsets or matrix.scales.shape[1] > 1
    if has_groups:
        largest = np.maximum(np.abs(matrix.scales).max(axis=1), np.abs(offsets).max(axis=1))
        row_scales = np.ldexp(np.float32(1), np.frexp(largest)[1])  # powers of two, which divide without rounding
    else:
        row_scales = matrix.scales[:, 0]

    def upload(array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=("C", "W"))).to(device)

    def compact(by_group: Floats) -> Tensor:
        exact = by_group / row_scales[:, None]
        rounded = exact.astype(np.float16)
        return upload((rounded if dtype.itemsize == 2 or np.array_equal(rounded, exact) else exact).T).T

    codes, inputs, bits = matrix.codes, matrix.shape[1], 4 if matrix.bits <= 4 else 8
    if bits == 4:
        codes = matrix.codes[:, 0::2].copy()
        codes[:, : inputs // 2] |= matrix.codes[:, 1::2] << 4
    return PackedMatrix(
        codes=upload(codes),
        row_scales=upload(row_scales),
        scales=compact(matrix.scales) if has_groups else None,
        offsets=compact(offsets) if has_offsets else None,
        inputs=inputs,
        group=matrix.group,
        bits=bits,
        zero=zero,
        is_fp8=matrix.is_fp8,
    )
