"""Products with 8-bit weights, which are widened in registers: half the memory and half the reading.

When the output has too few tiles to fill the card, the inner dimension is split too. A second kernel adds the partial
sums in a fixed order, as atomic additions would round differently from one run to the next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SUM_CHUNK = 512


def linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, programs: int) -> Tensor:
    """`programs` is how many fill the device."""
    outputs, inputs = weight.shape
    out = x.new_empty(len(x), outputs)
    if not len(x):
        return out
    # Few rows are bound by memory, and need many narrow programs to keep it busy.
    rows, columns, depth = (16, 32, 128) if len(x) <= 32 else (64, 128, 64)
    row_tiles = triton.cdiv(len(x), rows)
    column_tiles = triton.cdiv(outputs, columns)
    depth_tiles = triton.cdiv(inputs, depth)
    wanted_splits = max(programs // (row_tiles * column_tiles), 1)
    split_tiles = triton.cdiv(depth_tiles, wanted_splits)
    splits = triton.cdiv(depth_tiles, split_tiles)

    # The same compiled kernel serves with and without splits, so that no size of step has to wait for the compiler.
    partial_sums = x.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
    sizes = {"INPUTS": inputs, "OUTPUTS": outputs, "ROWS": rows, "COLUMNS": columns, "DEPTH": depth}
    _linear[row_tiles, column_tiles, splits](x, weight, scales, bias, out, partial_sums, len(x), split_tiles, **sizes)
    if splits > 1:
        _sum_splits[len(x), triton.cdiv(outputs, _SUM_CHUNK)](
            partial_sums, out, splits, OUTPUTS=outputs, CHUNK=_SUM_CHUNK
        )
    return out


@triton.jit(do_not_specialize=["count", "split_tiles"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.tensor,
    split_tiles: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    split = tl.program_id(2)
    first_tile = split * split_tiles
    end_tile = tl.minimum(first_tile + split_tiles, (INPUTS + DEPTH - 1) // DEPTH)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile in range(first_tile, end_tile):
        k = tile * DEPTH + tl.arange(0, DEPTH)
        values = tl.load(x + rows * INPUTS + k[None, :], mask=(rows < count) & (k < INPUTS)[None, :], other=0.0)
        narrow = tl.load(
            weight + columns * INPUTS + k[:, None], mask=(columns < OUTPUTS) & (k < INPUTS)[:, None], other=0
        )
        sums = tl.dot(values, narrow.to(values.dtype), sums, input_precision="ieee")
    sums *= tl.load(scales + columns, mask=columns < OUTPUTS, other=0.0)
    if bias is not None:  # only the first split adds it
        sums += tl.load(bias + columns, mask=(columns < OUTPUTS) & (split == 0), other=0.0).to(tl.float32)

    inside = (rows < count) & (columns < OUTPUTS)
    if tl.num_programs(2) > 1:
        tl.store(partial_sums + (split * count + rows) * OUTPUTS + columns, sums, mask=inside)
    else:
        tl.store(out + rows * OUTPUTS + columns, sums.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    partial_sums: tl.tensor, out: tl.tensor, splits: tl.tensor, OUTPUTS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    sums = tl.zeros([CHUNK], tl.float32)
    for split in range(0, splits):
        source = partial_sums + (split * tl.num_programs(0) + row) * OUTPUTS + columns
        sums += tl.load(source, mask=columns < OUTPUTS, other=0.0)
    tl.store(out + row * OUTPUTS + columns, sums.to(out.dtype.element_ty), mask=columns < OUTPUTS)
