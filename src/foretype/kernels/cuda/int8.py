"""Products with 8-bit weights, which are widened in registers: half the memory and half the reading."""

import triton
import triton.language as tl
from torch import Tensor


def linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    out = x.new_empty(len(x), outputs)
    # Few rows are bound by memory, and need many narrow programs to keep it busy.
    rows, columns, depth = (16, 32, 128) if len(x) <= 32 else (64, 128, 64)
    _linear[triton.cdiv(len(x), rows), triton.cdiv(outputs, columns)](
        x, weight, scales, bias, out, len(x), INPUTS=inputs, OUTPUTS=outputs, ROWS=rows, COLUMNS=columns, DEPTH=depth
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        values = tl.load(x + rows * INPUTS + k[None, :], mask=(rows < count) & (k < INPUTS)[None, :], other=0.0)
        narrow = tl.load(
            weight + columns * INPUTS + k[:, None], mask=(columns < OUTPUTS) & (k < INPUTS)[:, None], other=0
        )
        sums = tl.dot(values, narrow.to(values.dtype), sums, input_precision="ieee")
    sums *= tl.load(scales + columns, mask=columns < OUTPUTS, other=0.0)
    if bias is not None:
        sums += tl.load(bias + columns, mask=columns < OUTPUTS, other=0.0).to(tl.float32)
    tl.store(out + rows * OUTPUTS + columns, sums.to(out.dtype.element_ty), mask=(rows < count) & (columns < OUTPUTS))
