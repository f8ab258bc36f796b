"""kernels/fp8.py in Triton. Kernels hold e4m3 as bytes, since cards before compute capability 8.9 lack the type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretype.kernels import fp8
from foretype.kernels.card import Card
from foretype.kernels.packed import PackedMatrix

LARGEST = tl.constexpr(fp8.LARGEST)
_LEAST_PEAK = tl.constexpr(fp8.LEAST_PEAK)
_ENCODED_CHUNK = 2048


def torch_multiplies(matrix: PackedMatrix, dtype: torch.dtype, card: Card) -> bool:
    """Whether `linear` can take this FP8 matrix. torch's scales for blocks need Hopper, and a layout of their own."""
    # Before 2.12, torch's kernel for sm_89 queues part of its work on the default stream, and can hang.
    is_sound = card.architecture == 90 or (card.architecture == 89 and torch.__version__ >= "2.12")
    is_aligned = all(size % 16 == 0 for size in matrix.shape)
    return is_sound and is_aligned and matrix.scales is None and dtype == torch.bfloat16


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    """torch's product in e4m3, with a scale for each row of `x` and for each output."""
    codes, scales = encode_rows(x)
    rows, weights = codes.view(torch.float8_e4m3fn), matrix.codes.view(torch.float8_e4m3fn)
    return torch._scaled_mm(rows, weights.T, scales[:, None], matrix.row_scales[None], bias, out_dtype=x.dtype)


def encode_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Their bytes and their scales."""
    codes, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(len(x), dtype=torch.float32)
    _encode_rows[len(x),](x, codes, scales, x.shape[1], CHUNK=_ENCODED_CHUNK, num_warps=8)
    return codes, scales


@triton.jit
def _encode_rows(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: tl.tensor, CHUNK: tl.constexpr) -> None:
    """Reads its row twice, as a wide one does not fit in registers."""
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.zeros([CHUNK], tl.float32)
    for first in range(0, width, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        values = tl.load(x + row * width + columns, mask=columns < width, other=0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(values))
    scale = scale_for(tl.max(peaks, 0))
    tl.store(scales + row, scale)
    for first in range(0, width, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        values = tl.load(x + row * width + columns, mask=columns < width, other=0.0).to(tl.float32)
        tl.store(codes + row * width + columns, narrow(values / scale), mask=columns < width)


@triton.jit
def scale_for(peak: tl.tensor) -> tl.tensor:
    return tl.math.div_rn(tl.maximum(peak, _LEAST_PEAK), LARGEST)


@triton.jit
def narrow(values: tl.tensor) -> tl.tensor:
    """From float32 to the nearest e4m3, ties to even. Little is written, so every card does it with integers."""
    size = tl.minimum(tl.abs(values), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)  # the exponents' biases are 127 and 7
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # this sum is rounded to their step of 2 ** -9
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def widen(codes: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """To float16, which holds every e4m3 number."""
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.uint16)
        shifted = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)
        values = shifted * 256.0  # the exponents' biases are 15 and 7
    return values


@triton.jit
def page_scales(page: tl.tensor, VECTORS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Where the scales of a page with so many keys and values begin."""
    return (page + VECTORS * DIM).to(tl.pointer_type(tl.float32))
