"""Products with packed weights, and with each row's own expert. Large steps go to torch where it is quicker.

The kernel widens packed weights in registers, so they take less memory and less reading. When the output has too few
tiles to fill the card, the inner dimension is split too. A second kernel adds the partial sums in a fixed order, as
atomic additions would round differently from one run to the next.

Experts, and small steps with packed weights, cannot use torch's kernels. Its `grouped_mm` takes only floats, and on
some cards copies offsets to the host, which a graph cannot hold. Its 8-bit product does not use the matrix units, and
its 4-bit one needs a layout of its own.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretype.kernels.card import Card
from foretype.kernels.cuda import fp8, widening
from foretype.kernels.packed import PackedMatrix

FEW_ROWS, MANY_ROWS = 16, 64  # in a tile
_SUM_CHUNK = 512

# From how many rows a matrix is widened once, by architecture. This is reasoned, not measured; gpu-check's `products`
# times both ways. The kernel spends about 8 instructions on a weight for every 64 rows. Widening once moves 2.6 bytes
# for a weight of 4 bits. Those take equally long at 21 rows for each instruction that the card issues while it moves a
# byte: 10 on an A100, 29 on an A10G, 50 on an L4 and 9 on an H100. Slices that stayed in L2 would move less, but are
# too narrow to fill a card.
_WIDENED_FROM = {80: 200, 86: 600, 89: 1000, 90: 200}
_WIDENED_FROM_ON_OTHERS = 600
# Up to one tile of rows, reading the weights takes the time, and the kernel's splits keep the whole card reading.
TORCH_FP8_FROM = MANY_ROWS + 1


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    weights_on_left: bool


class Groups(NamedTuple):
    """Which expert multiplies what. A pair is a token and one of its experts, and has a row of the output."""

    pairs: Tensor  # their numbers, sorted by expert
    tiles: Tensor  # [most tiles, 3]: an expert, and the first and the end of its entries in `pairs`. Then zeros.
    tile_rows: int
    experts: int


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, card: Card, in_fp8: bool = False) -> Tensor:
    """`in_fp8` rounds the rows to e4m3, and multiplies in that type."""
    if in_fp8 and len(x) >= TORCH_FP8_FROM and fp8.torch_multiplies(matrix, x.dtype, card):
        return fp8.linear(x, matrix, bias)
    if not in_fp8 and len(x) >= widened_from(card):
        return widening.linear(x, matrix, bias)
    return tiled_linear(x, matrix, bias, card, in_fp8)


def widened_from(card: Card) -> int:
    return _WIDENED_FROM.get(card.architecture, _WIDENED_FROM_ON_OTHERS)


def tiled_linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, card: Card, in_fp8: bool = False) -> Tensor:
    """By the kernel, whatever the number of rows."""
    # Two small tiles widen each weight twice, which only cards with slow memory have the time for.
    most_in_small_tiles = 2 * FEW_ROWS if card.architecture in (86, 89) else FEW_ROWS
    tile = _tile(FEW_ROWS if len(x) <= most_in_small_tiles else MANY_ROWS, matrix, x.dtype, card, in_fp8)
    return _multiply(x, matrix, bias, None, tile, card.programs, in_fp8)


def grouped_linear(
    x: Tensor, stacked: Tensor | PackedMatrix, groups: Groups, card: Card, in_fp8: bool = False
) -> Tensor:
    """`x` has a row for each token, or for each pair. The rows of pairs that are in no tile are left unwritten."""
    return _multiply(x, stacked, None, groups, _tile(groups.tile_rows, stacked, x.dtype, card, in_fp8), 1, in_fp8)


def _tile(rows: int, matrix: Tensor | PackedMatrix, dtype: torch.dtype, card: Card, in_fp8: bool) -> _Tile:
    # Few rows are bound by memory, and need many narrow programs to keep it busy. Depths fit shared memory.
    columns, depth_bytes, warps = (64, 256, 4) if rows == FEW_ROWS else (128, 128, 8)
    depth = depth_bytes // dtype.itemsize
    # Hopper's matrix units take the left operand from registers, so that is where widened weights belong.
    weights_on_left = True
    if isinstance(matrix, PackedMatrix):
        if in_fp8:  # a group's scale multiplies a tile's sums
            depth = 128 if matrix.scales is None else math.gcd(128, matrix.group)
        elif rows == MANY_ROWS and card.architecture < 90 and dtype.itemsize == 2:
            # On older cards this gives each warp its own weights. With them on the left, two warps widen the same.
            warps, weights_on_left = 4, False
    return _Tile(rows, columns, depth, warps, weights_on_left)


def _multiply(
    x: Tensor,
    matrix: Tensor | PackedMatrix,
    bias: Tensor | None,
    groups: Groups | None,
    tile: _Tile,
    programs: int,
    in_fp8: bool,
) -> Tensor:
    count = len(groups.pairs) if groups else len(x)
    outputs = matrix.shape[0] // (groups.experts if groups else 1)
    out = x.new_empty(count, outputs)
    if not count:
        return out
    row_tiles = len(groups.tiles) if groups else triton.cdiv(count, tile.rows)
    column_tiles = triton.cdiv(outputs, tile.columns)
    depth_tiles = triton.cdiv(matrix.shape[1], tile.depth)
    wanted_splits = max(programs // (row_tiles * column_tiles), 1)
    split_tiles = triton.cdiv(depth_tiles, wanted_splits)
    splits = triton.cdiv(depth_tiles, split_tiles)

    # The same compiled kernel serves with and without splits, so that no size of step has to wait for the compiler.
    partial_sums = x.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
    values, x_scales = fp8.encode_rows(x) if in_fp8 else (x, None)
    _product[row_tiles, column_tiles, splits](
        x=values,
        x_scales=x_scales,
        bias=out if bias is None else bias,  # never None, which would be another compilation
        pairs=groups.pairs if groups else None,
        tiles=groups.tiles if groups else None,
        out=out,
        partial_sums=partial_sums,
        count=count,
        outputs=outputs,
        has_bias=int(bias is not None),
        uses=count // len(x),
        split_tiles=split_tiles,
        ROWS=tile.rows,
        WEIGHTS_ON_LEFT=tile.weights_on_left,
        **widening.tile_arguments(matrix, outputs, tile.columns, tile.depth, tile.warps),
    )
    if splits > 1:
        _sum_splits[count, triton.cdiv(outputs, _SUM_CHUNK)](partial_sums, out, splits, outputs, CHUNK=_SUM_CHUNK)
    return out


@triton.jit(do_not_specialize=["count", "has_bias", "uses", "split_tiles"])
def _product(
    x: tl.tensor,
    x_scales: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    has_bias: tl.tensor,
    uses: tl.tensor,  # rows of the output for each of x
    split_tiles: tl.tensor,
    ROWS: tl.constexpr,
    WEIGHTS_ON_LEFT: tl.constexpr,
    weights: tl.tensor,  # from here on, as in widening.py
    row_scales: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    PER_BYTE: tl.constexpr,
    ZERO: tl.constexpr,
    IS_FP8: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    is_column = columns < outputs
    if tiles is None:
        rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[None, :]
        is_row = rows < count
        x_rows = rows.to(tl.int64)
        matrix_rows = columns.to(tl.int64)
    else:
        entry = tiles + 3 * tl.program_id(0)
        first, end = tl.load(entry + 1), tl.load(entry + 2)
        if first == end:
            return
        places = first + tl.arange(0, ROWS)
        is_row = (places < end)[None, :]
        rows = tl.load(pairs + places, mask=places < end, other=0)[None, :]
        x_rows = (rows // uses).to(tl.int64)
        matrix_rows = tl.load(entry).to(tl.int64) * outputs + columns

    split = tl.program_id(2)
    first_tile = split * split_tiles
    end_tile = tl.minimum(first_tile + split_tiles, tl.cdiv(inputs, DEPTH))
    sums = tl.zeros([COLUMNS, ROWS] if WEIGHTS_ON_LEFT else [ROWS, COLUMNS], tl.float32)
    if x_scales is not None and scales is not None:
        next_scales = _tile_scales(scales, matrix_rows, is_column, first_tile * DEPTH // GROUP, height)
    for tile in range(first_tile, end_tile):
        k = (tile * DEPTH + tl.arange(0, DEPTH))[:, None]
        values = tl.load(x + x_rows * inputs + k, mask=is_row & ((k < inputs) | WHOLE), other=0)
        stored = widening.load_tile(weights, matrix_rows, is_column, tile, width, DEPTH // PER_BYTE, WHOLE)
        if x_scales is not None:
            if scales is not None:  # too few for Triton to load ahead by itself
                own_scales, is_next = next_scales, is_column & (tile + 1 < end_tile)
                next_scales = _tile_scales(scales, matrix_rows, is_next, (tile + 1) * DEPTH // GROUP, height)
            # Hopper adds FP8 products up with few bits, so each tile's sums begin at 0.
            part = tl.dot(stored.to(tl.float8e4nv, bitcast=True), values.to(tl.float8e4nv, bitcast=True))
            if scales is not None:
                part *= own_scales.to(tl.float32)
            sums += part
        else:
            if row_scales is not None:
                wide = widening.unpack(stored, PER_BYTE, ZERO, IS_FP8)
                wide = widening.scale(
                    wide,
                    scales,
                    offsets,
                    matrix_rows,
                    is_column,
                    tile,
                    height,
                    inputs,
                    GROUP,
                    RUN,
                    COLUMNS,
                    DEPTH,
                    WHOLE,
                )
                stored = wide.to(values.dtype)
            if WEIGHTS_ON_LEFT:
                sums = tl.dot(stored, values, sums, input_precision="ieee")
            else:
                sums = tl.dot(values.T, stored.T, sums, input_precision="ieee")
    if not WEIGHTS_ON_LEFT:
        sums = sums.T
    if tiles is not None:  # again, rather than keep them in registers through the loop
        rows = tl.load(pairs + places, mask=places < end, other=0, volatile=True)[None, :]
        x_rows = rows // uses

    if row_scales is not None:
        sums *= tl.load(row_scales + matrix_rows, mask=is_column, other=0.0)
    if x_scales is not None:
        sums *= tl.load(x_scales + x_rows, mask=is_row, other=0.0)
    if has_bias != 0 and split == 0:
        sums += tl.load(bias + columns, mask=is_column, other=0.0).to(tl.float32)
    at = (split * count + rows).to(tl.int64) * outputs + columns
    if tl.num_programs(2) > 1:
        tl.store(partial_sums + at, sums, mask=is_row & is_column)
    else:
        tl.store(out + at, sums.to(out.dtype.element_ty), mask=is_row & is_column)


@triton.jit
def _tile_scales(scales: tl.tensor, rows: tl.tensor, mask: tl.tensor, group: tl.tensor, height: tl.tensor) -> tl.tensor:
    return tl.load(scales + tl.cast(group, tl.int64) * height + rows, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    partial_sums: tl.tensor, out: tl.tensor, splits: tl.tensor, outputs: tl.tensor, CHUNK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    sums = tl.zeros([CHUNK], tl.float32)
    for split in range(0, splits):
        source = partial_sums + (split * tl.num_programs(0) + row) * outputs + columns
        sums += tl.load(source, mask=columns < outputs, other=0.0)
    tl.store(out + row * outputs + columns, sums.to(out.dtype.element_ty), mask=columns < outputs)
