"""Paged attention, for prefill chunks, drafts and decode alike.

A program takes one run of a sequence's tokens and the query heads that share one KV head. When that makes too few
programs to fill the card, the context is split between several, and a second kernel combines their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretype.kernels.cuda.inputs import StepView
from foretype.kv import BLOCK_TOKENS
from foretype.model.config import ModelConfig

MOST_SPLITS = 32
_KEYS = 64  # that a program scores at a time
_NO_WINDOW = 1 << 30


def run_tokens(config: ModelConfig, is_large: bool) -> int:
    """Small steps have few tokens of each sequence, and take the smallest tile that the matrix units have."""
    return max((64 if is_large else 16) // (config.heads // config.kv_heads), 1)


def attend(
    qkv: Tensor, cache: Tensor, out: Tensor, step: StepView, config: ModelConfig, window: int, programs: int
) -> None:
    """`cache` is one layer's: [blocks, 2, tokens, KV heads, dim]. `programs` is how many fill the device."""
    runs, padded_dim = len(step.runs) - 1, max(triton.next_power_of_2(config.head_dim), 16)
    splits = min(max(programs // (runs * config.kv_heads), 1), MOST_SPLITS)
    sizes = {"HEADS": config.heads, "DIM": config.head_dim, "PADDED_DIM": padded_dim}
    parts = log_sums = out
    if splits > 1:
        parts = torch.empty(len(qkv), config.heads, splits, padded_dim, dtype=torch.float32, device=qkv.device)
        log_sums = torch.empty(len(qkv), config.heads, MOST_SPLITS, dtype=torch.float32, device=qkv.device)
    _attend[runs, config.kv_heads, splits](
        *(qkv, cache, parts, log_sums, step.positions, step.tables, step.runs, step.blocks),
        *(cache.stride(0), config.attention_scale * math.log2(math.e), window or _NO_WINDOW),
        KV_HEADS=config.kv_heads,
        ROWS=max(triton.next_power_of_2(step.run_tokens * config.heads // config.kv_heads), 16),
        KEYS=_KEYS if padded_dim * qkv.element_size() <= 256 else _KEYS // 2,  # to fit shared memory
        PAGE=BLOCK_TOKENS,
        SPLIT_STRIDE=MOST_SPLITS if splits > 1 else 0,
        num_stages=2,
        **sizes,
    )
    if splits > 1:
        _combine[len(qkv), config.heads](parts, log_sums, out, step.tables, splits, SPLIT_STRIDE=MOST_SPLITS, **sizes)


@triton.jit
def _attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    runs: tl.tensor,
    blocks: tl.tensor,
    block_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    SPLIT_STRIDE: tl.constexpr,
) -> None:
    run, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first = tl.load(runs + run)
    count = tl.load(runs + run + 1) - first
    if count == 0:  # padding
        return
    token = tl.arange(0, ROWS) // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, ROWS) % (HEADS // KV_HEADS)
    dims = tl.arange(0, PADDED_DIM)
    live = (token < count)[:, None] & (dims < DIM)[None, :]
    source = qkv + ((first + token) * (HEADS + 2 * KV_HEADS) + head) * DIM
    queries = tl.load(source[:, None] + dims[None, :], mask=live, other=0.0)

    start, table = tl.load(positions + first), blocks + tl.load(tables + first)
    oldest = tl.maximum(start + 1 - window, 0) // KEYS * KEYS
    share = tl.cdiv(start + count - oldest, KEYS * tl.num_programs(2)) * KEYS
    begin = oldest + split * share
    end = tl.minimum(begin + share, start + count)

    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for at in range(begin, end, KEYS):
        place = at + tl.arange(0, KEYS)
        block = tl.load(table + place // PAGE, mask=place < end, other=0).to(tl.int64)
        slots = (cache + block * block_stride + (place % PAGE * KV_HEADS + kv_head) * DIM)[:, None] + dims[None, :]
        stored = (place < end)[:, None] & (dims < DIM)[None, :]  # the rest of a page may hold anything, NaN too
        keys = tl.load(slots, mask=stored, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        distance = (start + token)[:, None] - place[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        values = tl.load(slots + PAGE * KV_HEADS * DIM, mask=stored, other=0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
        total, peak = total * fade + tl.sum(weights, 1), higher

    total = tl.maximum(total, 1e-30)  # a split may have seen nothing
    row_head = (first + token) * HEADS + head
    if SPLIT_STRIDE:
        target = out + (row_head * tl.num_programs(2) + split) * PADDED_DIM
        tl.store(log_sums + row_head * SPLIT_STRIDE + split, peak + tl.log2(total), mask=token < count)
    else:
        target = out + row_head * DIM
    tl.store(target[:, None] + dims[None, :], (sums / total[:, None]).to(out.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["splits"])
def _combine(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    tables: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPLIT_STRIDE: tl.constexpr,
) -> None:
    if tl.load(tables + tl.program_id(0)) < 0:  # padding
        return
    row_head = tl.program_id(0) * HEADS + tl.program_id(1)
    split, dims = tl.arange(0, SPLIT_STRIDE), tl.arange(0, PADDED_DIM)
    logs = tl.load(log_sums + row_head * SPLIT_STRIDE + split, mask=split < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    source = parts + (row_head * splits + split) * PADDED_DIM
    values = tl.load(source[:, None] + dims[None, :], mask=(split < splits)[:, None] & (dims < DIM)[None, :], other=0.0)
    result = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row_head * DIM + dims, result.to(out.dtype.element_ty), mask=dims < DIM)
