"""The small kernels between products. Each reads its rows once, and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretype.kernels.cuda import fp8
from foretype.kernels.cuda.inputs import StepView
from foretype.kv import BLOCK_TOKENS
from foretype.model.config import ModelConfig

_ACTIVATION_CHUNK = 1024
_ROTATED_HEADS = 16  # in one program
_COPY_CHUNK = 4096  # words


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, config: ModelConfig) -> Tensor:
    out = torch.empty_like(x)
    width = x.shape[1]
    padded = triton.next_power_of_2(width)
    _norm[len(x),](x, out, weight, bias, config.norm_eps, WIDTH=width, PADDED=padded, CENTERED=config.centered_norm)
    return out


@triton.jit
def _norm(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if CENTERED:
        row = tl.where(inside, row - tl.sum(row, 0) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * tl.load(weight + columns, mask=inside).to(tl.float32)
    if bias is not None:
        row += tl.load(bias + columns, mask=inside).to(tl.float32)
    tl.store(out + at, row.to(out.dtype.element_ty), mask=inside)


def activate(x: Tensor, config: ModelConfig, gains: Tensor | None = None) -> Tensor:
    width = x.shape[1] // (2 if config.gated else 1)
    out = x.new_empty(len(x), width)
    _activate[len(x), triton.cdiv(width, _ACTIVATION_CHUNK)](
        x, gains, out, WIDTH=width, CHUNK=_ACTIVATION_CHUNK, GATED=config.gated, FUNCTION=config.activation
    )
    return out


@triton.jit
def _activate(
    x: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < WIDTH
    source = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    gate = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    if FUNCTION == "gelu":
        value = 0.5 * gate * (1 + tl.erf(gate * 0.7071067812))
    else:
        # GELU's tanh form, as (1 + tanh u) / 2 = sigmoid 2u.
        argument = gate if FUNCTION == "silu" else 1.5957691216 * (gate + 0.044715 * gate * gate * gate)
        value = gate * tl.sigmoid(tl.maximum(argument, -80.0))  # below that, the exponential overflows
    if gains is not None:
        value *= tl.load(gains + columns, mask=inside, other=0.0)
    if GATED:
        value *= tl.load(source + WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, value.to(out.dtype.element_ty), mask=inside)


def gate(x: Tensor, logits: Tensor, function: str) -> Tensor:
    out, width = torch.empty_like(x), x.shape[1]
    _gate[len(x), triton.cdiv(width, _ACTIVATION_CHUNK)](
        x, logits, out, WIDTH=width, GATES=logits.shape[1], CHUNK=_ACTIVATION_CHUNK, FUNCTION=function
    )
    return out


@triton.jit
def _gate(
    x: tl.tensor,
    logits: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    CHUNK: tl.constexpr,
    FUNCTION: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < WIDTH
    logit = tl.load(logits + row * GATES + columns % GATES, mask=inside, other=0.0).to(tl.float32)
    value = tl.load(x + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    value *= tl.sigmoid(tl.maximum(logit, -80.0))
    if FUNCTION == "silu":
        value *= logit
    tl.store(out + row * WIDTH + columns, value.to(out.dtype.element_ty), mask=inside)


def rotate_and_store(
    qkv: Tensor,
    cache: Tensor,
    step: StepView,
    config: ModelConfig,
    rotary: Tensor | None,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
) -> None:
    """Norms and rotates queries in place, and writes finished keys and values to one layer's cache."""
    half = triton.cdiv(config.head_dim, 2)
    _rotate_and_store[len(qkv), triton.cdiv(config.heads + 2 * config.kv_heads, _ROTATED_HEADS)](
        qkv,
        cache,
        rotary,
        query_norm,
        key_norm,
        step.positions,
        step.tables,
        step.blocks,
        cache.stride(0),
        config.norm_eps,
        HEADS=config.heads,
        KV_HEADS=config.kv_heads,
        DIM=config.head_dim,
        HALF=half,
        ROTATED=config.rotated_dim,
        PADDED_HALF=triton.next_power_of_2(half),
        PAGE=BLOCK_TOKENS,
        CHUNK=_ROTATED_HEADS,
    )


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    cache: tl.tensor,
    rotary: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    block_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PAGE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    table = tl.load(tables + row)
    position = tl.load(positions + row)
    if table < 0:  # padding must not reach the cache
        return
    head = (tl.program_id(1) * CHUNK + tl.arange(0, CHUNK))[:, None]  # the queries', the keys', then the values'
    dims = tl.arange(0, PADDED_HALF)[None, :]
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    in_low = (head < HEADS + 2 * KV_HEADS) & (dims < HALF)
    in_high = in_low & (HALF + dims < DIM)
    low_dims, high_dims = dims, HALF + dims
    if ROTATED < DIM:  # the pairs that turn come first, and the other dimensions are dealt out after them
        low_dims = tl.where(dims < ROTATED // 2, dims, ROTATED // 2 + dims)
        high_dims = tl.where(dims < ROTATED // 2, ROTATED // 2 + dims, high_dims)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    plain_low = tl.load(source + low_dims, mask=in_low, other=0.0).to(tl.float32)
    plain_high = tl.load(source + high_dims, mask=in_high, other=0.0).to(tl.float32)

    low, high = plain_low, plain_high
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low *= scale * _either(is_query, query_norm + low_dims, key_norm + low_dims, dims < HALF)
        high *= scale * _either(is_query, query_norm + high_dims, key_norm + high_dims, dims < HALF)
    if rotary is not None:
        cos = tl.load(rotary + position * ROTATED + dims, mask=dims < ROTATED // 2, other=1.0)
        sin = tl.load(rotary + position * ROTATED + ROTATED // 2 + dims, mask=dims < ROTATED // 2, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    low = tl.where(is_value, plain_low, low).to(qkv.dtype.element_ty)
    high = tl.where(is_value, plain_high, high).to(qkv.dtype.element_ty)

    tl.store(source + low_dims, low, mask=in_low & is_query)
    tl.store(source + high_dims, high, mask=in_high & is_query)
    page = cache + tl.load(blocks + table + position // PAGE).to(tl.int64) * block_stride
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    page_row = position % PAGE + tl.where(is_value, PAGE, 0)  # a page's values follow all its keys
    vector = page_row * KV_HEADS + kv_head
    if cache.dtype.element_ty == tl.uint8:
        wide_low, wide_high = low.to(tl.float32), high.to(tl.float32)
        own_scale = fp8.scale_for(tl.max(tl.maximum(tl.abs(wide_low), tl.abs(wide_high)), 1))[:, None]
        is_stored = (head >= HEADS) & (head < HEADS + 2 * KV_HEADS)
        tl.store(fp8.page_scales(page, 2 * PAGE * KV_HEADS, DIM) + vector, own_scale, mask=is_stored)
        low, high = fp8.narrow(wide_low / own_scale), fp8.narrow(wide_high / own_scale)
    slot = page + vector * DIM
    tl.store(slot + low_dims, low, mask=in_low & (head >= HEADS))
    tl.store(slot + high_dims, high, mask=in_high & (head >= HEADS))


@triton.jit
def _either(condition: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor) -> tl.tensor:
    chosen = tl.where(condition, tl.load(first, mask=mask, other=0.0), tl.load(second, mask=mask, other=0.0))
    return chosen.to(tl.float32)


def copy_rows(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    """Between two pools of bytes."""
    words = source.shape[1] // 4
    _copy_rows[len(source_rows), triton.cdiv(words, _COPY_CHUNK)](
        source.view(torch.int32), source_rows, target.view(torch.int32), target_rows, WORDS=words, CHUNK=_COPY_CHUNK
    )


@triton.jit(do_not_specialize_on_alignment=["source_rows", "target_rows"])
def _copy_rows(
    source: tl.tensor,
    source_rows: tl.tensor,
    target: tl.tensor,
    target_rows: tl.tensor,
    WORDS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    words = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(source + tl.load(source_rows + index) * WORDS + words, mask=words < WORDS)
    tl.store(target + tl.load(target_rows + index) * WORDS + words, values, mask=words < WORDS)
