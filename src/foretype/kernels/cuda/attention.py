"""Paged attention, for prefill chunks, drafts and decode alike.

A program takes one run of a sequence's tokens, or one part of that run's context, and the query heads that share one
KV head. A second kernel combines the parts' results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from foretype.kernels.cuda import fp8
from foretype.kernels.cuda.attention_splits import MOST_SPLITS, SplitPlan
from foretype.kernels.cuda.attention_tiles import padded_dim
from foretype.kernels.cuda.inputs import StepView
from foretype.kv import BLOCK_TOKENS
from foretype.model.config import ModelConfig


def attend(
    qkv: Tensor, cache: Tensor, out: Tensor, step: StepView, config: ModelConfig, plan: SplitPlan, has_fp8: bool = False
) -> None:
    """`cache` is one layer's: [blocks, 2, tokens, KV heads, dim], or in FP8 [blocks, page bytes]."""
    tile = plan.runs.tile
    shared = {
        "out": out,
        "firsts": plan.runs.firsts,
        "counts": plan.runs.counts,
        "splits": plan.splits,
        "parts": plan.parts,
        "partial_results": plan.partial_results,
        "log_sums": plan.log_sums,
        "DIM": config.head_dim,
        "PADDED_DIM": padded_dim(config),
    }
    _attend[(len(plan.parts) + len(plan.splits)) * config.kv_heads,](
        qkv=qkv,
        cache=cache,
        positions=step.positions,
        tables=step.tables,
        blocks=step.blocks,
        block_stride=cache.stride(0),
        scale=config.attention_scale * math.log2(math.e),
        window=plan.window,
        most_parts=len(plan.parts),
        HEADS=config.heads,
        KV_HEADS=config.kv_heads,
        RUN_TOKENS=tile.tokens,
        ROWS=tile.rows,
        KEYS=tile.keys,
        PAGE=BLOCK_TOKENS,
        HAS_FP8=has_fp8 and cache.dtype == torch.uint8,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
        **shared,
    )
    _combine[config.heads, tile.tokens, len(plan.first_parts)](
        first_parts=plan.first_parts, MOST_SPLITS=MOST_SPLITS, **shared
    )


@triton.jit(do_not_specialize=["most_parts"])
def _attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    blocks: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    partial_results: tl.tensor,
    log_sums: tl.tensor,
    block_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    most_parts: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    RUN_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> None:
    # The first tasks are the parts, and the others the whole runs. So padding runs start last, and leave at once.
    task = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    is_part = task < most_parts
    run = tl.where(is_part, tl.load(parts + 2 * task, mask=is_part, other=0), task - most_parts)
    split = tl.load(parts + 2 * task + 1, mask=is_part, other=0)
    run_splits = tl.load(splits + run, mask=run >= 0, other=0)
    has_work = tl.where(is_part, run_splits > 1, run_splits == 1)
    if not has_work:
        return

    first = tl.load(firsts + run)
    count = tl.load(counts + run)
    token = tl.arange(0, ROWS) // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, ROWS) % (HEADS // KV_HEADS)
    dims = tl.arange(0, PADDED_DIM)
    live = (token < count)[:, None] & (dims < DIM)[None, :]
    source = qkv + ((first + token) * (HEADS + 2 * KV_HEADS) + head) * DIM
    queries = tl.load(source[:, None] + dims[None, :], mask=live, other=0.0)

    start = tl.load(positions + first)
    table = blocks + tl.load(tables + first)
    oldest = tl.maximum(start + 1 - window, 0) // KEYS * KEYS
    share = tl.cdiv(start + count - oldest, KEYS * run_splits) * KEYS
    begin = oldest + split * share
    end = tl.minimum(begin + share, start + count)

    IS_FP8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for at in range(begin, end, KEYS):
        place = at + tl.arange(0, KEYS)
        block = tl.load(table + place // PAGE, mask=place < end, other=0).to(tl.int64)
        page, vector = cache + block * block_stride, place % PAGE * KV_HEADS + kv_head
        slots = (page + vector * DIM)[:, None] + dims[None, :]
        stored = (place < end)[:, None] & (dims < DIM)[None, :]  # the rest of a page may hold anything, NaN too
        keys = tl.load(slots, mask=stored, other=0)
        if IS_FP8:  # the scales go into the scores and the weights, which are fewer than the keys' and values' numbers
            scales = fp8.page_scales(page, 2 * PAGE * KV_HEADS, DIM) + vector
            keys = fp8.widen(keys, HAS_FP8).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if IS_FP8:
            scores *= tl.load(scales, mask=place < end, other=0.0)[None, :]
        # Unsigned, so that one comparison hides both the later keys and those before the window.
        distance = ((start + token)[:, None] - place[None, :]).to(tl.uint32)
        scores = tl.where(distance < window, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        fade = tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        values = tl.load(slots + PAGE * KV_HEADS * DIM, mask=stored, other=0)
        if IS_FP8:  # times LARGEST for now, or small weights would underflow in float16
            values = fp8.widen(values, HAS_FP8).to(queries.dtype)
            weights *= (tl.load(scales + PAGE * KV_HEADS, mask=place < end, other=0.0) * fp8.LARGEST)[None, :]
        sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
        peak = higher

    total = tl.maximum(total, 1e-30)  # all of a part's keys may be hidden from some of the run's tokens
    result = sums / (total * fp8.LARGEST if IS_FP8 else total)[:, None]
    if is_part:
        scratch_row = (task * RUN_TOKENS + token) * HEADS + head
        tl.store(log_sums + scratch_row, peak + tl.log2(total), mask=token < count)
        tl.store(partial_results + scratch_row[:, None] * PADDED_DIM + dims[None, :], result, mask=live)
    else:
        out_row = (first + token) * HEADS + head
        tl.store(out + out_row[:, None] * DIM + dims[None, :], result.to(out.dtype.element_ty), mask=live)


@triton.jit
def _combine(
    out: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    splits: tl.tensor,
    parts: tl.tensor,
    first_parts: tl.tensor,
    partial_results: tl.tensor,
    log_sums: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    head, heads = tl.program_id(0), tl.num_programs(0)
    token, run_tokens = tl.program_id(1), tl.num_programs(1)
    first_part = tl.load(first_parts + tl.program_id(2))
    if first_part < 0:
        return
    run = tl.load(parts + 2 * first_part)
    if token >= tl.load(counts + run):
        return
    split = tl.arange(0, MOST_SPLITS)
    is_used = split < tl.load(splits + run)
    dims = tl.arange(0, PADDED_DIM)
    scratch_row = ((first_part + split) * run_tokens + token) * heads + head
    logs = tl.load(log_sums + scratch_row, mask=is_used, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    source = partial_results + scratch_row[:, None] * PADDED_DIM + dims[None, :]
    values = tl.load(source, mask=is_used[:, None] & (dims < DIM)[None, :], other=0.0)
    result = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    target = out + ((tl.load(firsts + run) + token) * heads + head) * DIM + dims
    tl.store(target, result.to(out.dtype.element_ty), mask=dims < DIM)
