"""Turns packed weights into floats: a tile inside a product, or a slice of a matrix for torch to multiply."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretype.kernels.packed import WIDENED_BYTES, PackedMatrix

_COLUMNS, _DEPTH, _WARPS = 32, 256, 8  # a program's outputs and inputs
_SLICE_UNIT = 128  # outputs. A multiple of it fills cuBLAS's tiles, and keeps each slice of the result aligned.


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, most_bytes: int = WIDENED_BYTES) -> Tensor:
    """Widens the matrix in even slices of at most `most_bytes`, and has torch multiply each."""
    outputs, inputs = matrix.shape
    units = triton.cdiv(outputs, _SLICE_UNIT)
    slices = triton.cdiv(units, max(most_bytes // (_SLICE_UNIT * inputs * x.dtype.itemsize), 1))
    scratch = x.new_empty(_SLICE_UNIT * triton.cdiv(units, slices), inputs)
    out = x.new_empty(len(x), outputs)
    for first in range(0, outputs, len(scratch)):
        wide = scratch[: outputs - first]
        widen(matrix, first, wide)
        own = slice(first, first + len(wide))
        if bias is None:
            torch.mm(x, wide.T, out=out[:, own])
        else:
            torch.addmm(bias[own], x, wide.T, out=out[:, own])
    return out


def widen(matrix: PackedMatrix, first: int, out: Tensor) -> None:
    """Fills `out` with the matrix's rows from `first` on."""
    _widen[triton.cdiv(matrix.inputs, _DEPTH), triton.cdiv(len(out), _COLUMNS)](
        out=out, first=first, count=len(out), **tile_arguments(matrix, len(out), _COLUMNS, _DEPTH, _WARPS)
    )


def tile_arguments(matrix: Tensor | PackedMatrix, outputs: int, columns: int, depth: int, warps: int) -> dict[str, Any]:
    """For a kernel that reads `outputs` rows of the matrix in such tiles. One compilation serves many shapes."""
    packed = matrix if isinstance(matrix, PackedMatrix) else None
    weights = matrix.codes if isinstance(matrix, PackedMatrix) else matrix
    group = packed.group if packed and packed.scales is not None else depth
    # Triton loads ahead only what gives each thread 4 bytes, so a large group's scale is loaded several times.
    longest_run = min(columns * depth // (2 * 32 * warps), depth)
    return {
        "weights": weights,
        "row_scales": packed.row_scales if packed else None,
        "scales": packed.scales if packed else None,
        "offsets": packed.offsets if packed else None,
        "height": len(weights),
        "width": weights.shape[1],
        "inputs": matrix.shape[1],
        "PER_BYTE": 8 // packed.bits if packed else 1,
        "ZERO": packed.zero if packed else 0,
        "IS_FP8": bool(packed and packed.is_fp8),
        "GROUP": group,
        "RUN": math.gcd(group, longest_run),
        "COLUMNS": columns,
        "DEPTH": depth,
        "WHOLE": outputs % columns == 0 and matrix.shape[1] % depth == 0,
        "num_warps": warps,
    }


@triton.jit
def _widen(
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    row_scales: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    height: tl.tensor,  # of `weights`, as it is stored
    width: tl.tensor,  # likewise
    inputs: tl.tensor,
    PER_BYTE: tl.constexpr,
    ZERO: tl.constexpr,
    IS_FP8: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # inputs that are sure to be in one group
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,  # no tile reaches beyond the matrix, so the loads need no masks
) -> None:
    tile = tl.program_id(0)
    rows = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    is_row = rows < count
    stored = load_tile(weights, first + rows, is_row, tile, width, DEPTH // PER_BYTE, WHOLE)
    wide = unpack(stored, PER_BYTE, ZERO, IS_FP8)
    wide = scale(wide, scales, offsets, first + rows, is_row, tile, height, inputs, GROUP, RUN, COLUMNS, DEPTH, WHOLE)
    # Before rounding, as in the reference. Sums without the row's scale could overflow float16.
    wide *= tl.load(row_scales + first + rows, mask=is_row)
    k = (tile * DEPTH + tl.arange(0, DEPTH))[None, :]
    tl.store(out + rows * inputs + k, wide.to(out.dtype.element_ty), mask=is_row & (k < inputs))


@triton.jit
def load_tile(
    weights: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    tile: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    at = (tile * WIDTH + tl.arange(0, WIDTH))[None, :]
    return tl.load(weights + rows * width + at, mask=(is_row & (at < width)) | WHOLE, other=0)


@triton.jit
def unpack(stored: tl.tensor, PER_BYTE: tl.constexpr, ZERO: tl.constexpr, IS_FP8: tl.constexpr) -> tl.tensor:
    """Each code less the zero, in float32."""
    if IS_FP8:
        # The sign, and the other bits at the end of float32's exponent. The biases are 127 and 7.
        # e4m3's subnormals become float32's, which cards multiply at full speed.
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x780FFFFF
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
    else:
        # As the low bits of 2 ** 23, which is several times faster than a conversion.
        bits = stored.to(tl.int32) | 0x4B000000
        if PER_BYTE == 2:
            # Floats take the byte apart, exactly: cards have fewer units for integers.
            both = bits.to(tl.float32, bitcast=True)
            high = (bits & ~15).to(tl.float32, bitcast=True)  # 2 ** 23 + 16 * the second code
            values = tl.interleave(both - high - ZERO, high * 0.0625 - (524288.0 + ZERO))
        else:
            values = bits.to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    return values


@triton.jit
def scale(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    tile: tl.tensor,
    height: tl.tensor,
    inputs: tl.tensor,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Gives a tile of values their groups' scales and offsets."""
    if scales is not None:
        runs = (tile * DEPTH + tl.arange(0, DEPTH // RUN) * RUN)[None, :]
        at = (runs.to(tl.uint32) // GROUP).to(tl.int64) * height + rows  # unsigned division is quicker
        is_run = (is_row & (runs < inputs)) | WHOLE
        by_run = tl.reshape(values, [COLUMNS, DEPTH // RUN, RUN])
        by_run *= tl.load(scales + at, mask=is_run, other=0.0).to(tl.float32)[:, :, None]
        if offsets is not None:
            by_run += tl.load(offsets + at, mask=is_run, other=0.0).to(tl.float32)[:, :, None]
        values = tl.reshape(by_run, [COLUMNS, DEPTH])
    return values
