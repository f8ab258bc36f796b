"""Attention, which splits its work to fill a card, against plain torch."""

import pytest
import torch

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.card import Card
from foretype.kernels.cuda.attention_tiles import choose_tiles
from foretype.kernels.torch_model import TorchModel
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.model.families import parse_config
from foretype.runner.cuda.staging import Staging
from foretype.runner.plan import BlockUpdate, SlotSpan, StepPlan
from support.devices import DEVICE, DTYPES, TRITON

pytestmark = TRITON

SHAPE = {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
CONFIG = parse_config(
    SHAPE | {"model_type": "qwen2", "vocab_size": 8, "intermediate_size": 8, "max_position_embeddings": 8192}
)
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
H100 = Card(90, 132)
NARROW, WIDE = 0, 1


def make_spans(sequences):
    """From (cached tokens, new tokens). Each gets blocks of its own, in descending order."""
    spans, used = [], 0
    for start, count in sequences:
        blocks = blocks_for(start + count)
        spans.append(Span([0] * count, start, range(used + blocks - 1, used - 1, -1), 0))
        used += blocks
    return spans


def make_step(spans, bucket, card):
    """Padded as a graph's inputs are."""
    from foretype.runner.cuda.slots import DeviceSlots

    capacity, device = Capacity(CONFIG.context, bucket, min(bucket, 320), 1), torch.device(DEVICE)
    staging = Staging(capacity, choose_tiles(TorchModel(CONFIG, {}, {}, device, torch.float16, card=card)), device)
    slots = DeviceSlots(capacity, device)
    slots.update(StepPlan(block_updates=[BlockUpdate(slot, 0, list(span.blocks)) for slot, span in enumerate(spans)]))
    staging.fill([SlotSpan(slot, span.start, span.tokens, 0) for slot, span in enumerate(spans)])
    return slots.begin_step(staging.rows(staging.room_for(bucket)))


def make_plan(sequences, bucket, window=0, tile=NARROW):
    from foretype.kernels.cuda.attention_splits import plan_splits

    step = make_step(make_spans(sequences), bucket, H100)
    return plan_splits(step.runs[tile], step.positions, CONFIG, window)


def plain_attention(qkv, cache, spans, window):
    queries = iter(qkv.float().view(len(qkv), -1, CONFIG.head_dim)[:, : CONFIG.heads])
    rows = []
    for span in spans:
        pages = cache[list(span.blocks)].float().repeat_interleave(CONFIG.heads // CONFIG.kv_heads, dim=3)
        keys, values = pages[:, 0].flatten(0, 1), pages[:, 1].flatten(0, 1)
        for position in range(span.start, span.start + len(span.tokens)):
            seen = slice(max(position + 1 - window, 0) if window else 0, position + 1)
            scores = torch.einsum("hd,khd->hk", next(queries), keys[seen]) * CONFIG.attention_scale
            rows.append(torch.einsum("hk,khd->hd", scores.softmax(1), values[seen]).flatten())
    return torch.stack(rows)


def test_splits_follow_the_real_lengths_and_not_the_bucket():
    for bucket in (8, 1024):
        assert make_plan([(1023, 1)], bucket).splits[:2].tolist() == [16, 0]
    assert make_plan([(1023, 1)], 8, window=128).splits[0] == 2
    assert make_plan([(8000, 1)] + [(60, 1)] * 100, 128).splits[:101].tolist() == [32] + [1] * 100
    assert make_plan([(1020, 4)] * 256, 1024).splits.tolist() == [1] * 256 + [0] * 64
    assert make_plan([(3500, 250)], 256, tile=WIDE).splits[:5].tolist() == [14, 15, 15, 15, 0]  # 66 at most
    assert not make_plan([], 8).splits.any()


@pytest.mark.parametrize("tile", [NARROW, WIDE])
def test_scratch_memory_does_not_grow_with_the_bucket(tile):
    assert make_plan([], 1024, tile=tile).partial_results.shape == make_plan([], 64, tile=tile).partial_results.shape


def test_every_part_of_every_split_run_is_listed_once():
    sequences = [(4000, 1)] + [(3, 1)] * 300 + [(8000, 1), (10, 1), (2000, 1)]  # more than are planned at a time
    plan = make_plan(sequences, 512)
    split_runs = {run: splits for run, splits in enumerate(plan.splits.tolist()) if splits > 1}
    assert list(split_runs) == [0, 301, 303]
    expected = [[run, split] for run, splits in split_runs.items() for split in range(splits)]
    assert [part for part in plan.parts.tolist() if part[0] >= 0] == expected
    assert [part for part in plan.first_parts.tolist() if part >= 0] == [expected.index([run, 0]) for run in split_runs]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [0, 130])
def test_split_and_whole_runs_of_both_tiles_attend_together(window, dtype):
    from foretype.kernels.cuda.attention import attend
    from foretype.kernels.cuda.attention_splits import plan_splits

    # For each tile a whole run, and one whose last part is hidden from its first tokens. The last span has two runs.
    spans = make_spans([(20, 1), (254, 4), (0, 3), (400, 1), (0, 20), (250, 70)])
    rows, bucket = 99, 128
    step = make_step(spans, bucket, Card(80, 16))
    torch.manual_seed(0)
    qkv = torch.randn(bucket, (CONFIG.heads + 2 * CONFIG.kv_heads) * CONFIG.head_dim).to(dtype)
    cache = torch.randn(36, 2, BLOCK_TOKENS, CONFIG.kv_heads, CONFIG.head_dim).to(dtype)
    out = torch.zeros(bucket, CONFIG.heads * CONFIG.head_dim, dtype=dtype, device=DEVICE)

    plans = [plan_splits(runs, step.positions, CONFIG, window) for runs in step.runs]
    is_split = [[splits > 1 for splits in plan.splits.tolist() if splits] for plan in plans]
    assert is_split == [[False, True, False, True], [False, True, True]]
    for plan in plans:
        plan.partial_results.fill_(torch.nan)
        plan.log_sums.fill_(torch.nan)
        attend(qkv.to(DEVICE), cache.to(DEVICE), out, step, CONFIG, plan)

    expected = plain_attention(qkv, cache, spans, window)
    torch.testing.assert_close(out[:rows].float().cpu(), expected, atol=TOLERANCES[dtype], rtol=0)
    assert not out[rows:].any()
