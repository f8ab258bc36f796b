"""The parts of the GPU path that are plain arithmetic."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foretype.kernels.backend import Capacity
from foretype.kernels.cuda.attention_tiles import Tile, Tiles
from foretype.protocol.errors import StartupError
from foretype.runner.cuda.graphs import buckets
from foretype.runner.cuda.slots import DeviceSlots
from foretype.runner.cuda.staging import Staging
from foretype.runner.plan import BlockUpdate, SlotSpan, StepPlan
from foretype.startup.gpus import pool_bytes, spread

CAPACITY, CPU = Capacity(context=160, step_tokens=40, sequences=4, blocks=16), torch.device("cpu")
SLOTS = DeviceSlots(CAPACITY, CPU)
# A span's rows, start, wanted rows, blocks, and how many of its drafted tokens hold.
spans = st.tuples(
    st.integers(1, 10), st.integers(0, 100), st.integers(1, 3), st.permutations(range(16)), st.integers(0, 2)
)


def run(staging, recorded, step):
    staging.fill([SlotSpan(slot, 100, [99] * (10 - 3 * slot), 10 - 3 * slot) for slot in range(4)])  # none may remain
    return staging.fill(step), SLOTS.begin_step(recorded)


@given(st.lists(spans, min_size=1, max_size=4), st.permutations(range(4)), st.integers(1, 3), st.integers(0, 4))
def test_a_graph_sees_each_new_step_and_the_next_goes_on_after_the_accepted_draft(drawn, slots, narrow, wider):
    staging = Staging(CAPACITY, Tiles(Tile(narrow, *[0] * 5), Tile(narrow + wider, *[1] * 5)), CPU)
    step, plan, samples, left_off = [], StepPlan(), [], []
    for slot, (count, start, wanted, blocks, holds) in zip(slots, drawn, strict=False):
        span = SlotSpan(slot, start, list(range(1, count + 1)), min(wanted, count))
        holds, first = min(holds, span.wanted - 1), count - span.wanted
        # Samples after the miss agree with the draft again, and the last is the next span's first token.
        own = [*span.tokens[first + 1 :], 1]
        if holds < span.wanted - 1:
            own[holds] = 77
        step.append(span)
        samples += own
        left_off.append((own[holds], start + first + holds + 1))
        plan.block_updates.append(BlockUpdate(slot, 0, blocks[:4]))
    SLOTS.update(plan)
    rows = sum(len(span.tokens) for span in step)
    room = staging.room_for(min(size for size in buckets(40) if size >= rows))
    recorded, sampled = staging.rows(room), staging.samples(room.wanted)
    shape, view = run(staging, recorded, step)
    assert all(needed <= available for needed, available in zip(shape, room, strict=True))

    tokens, positions, tables, wanted, blocks = (each.tolist() for each in (*view[:4], view.blocks))
    assert [len(each) for each in (tokens, positions, tables, wanted)] == [room.rows] * 4
    assert [(tokens[row], positions[row], blocks[tables[row] :][:4]) for row in range(rows)] == [
        (token, span.start + i, update.blocks)
        for span, update in zip(step, plan.block_updates, strict=True)
        for i, token in enumerate(span.tokens)
    ]
    assert set(tables[rows:]) <= {-1} and not any(tokens[rows:] + positions[rows:])
    assert [tokens[row] for row in wanted[: len(samples)]] == [
        token for span in step for token in span.tokens[len(span.tokens) - span.wanted :]
    ]
    assert max(wanted) < rows
    covered = []
    for tile, firsts, counts in view.runs:
        for first, count in zip(firsts.tolist(), counts.tolist(), strict=True):
            if count:
                covered += range(first, first + count)
                assert count <= tile.tokens and len(set(tables[first : first + count])) == 1
                assert (tile is view.runs[0].tile) == (tables.count(tables[first]) <= narrow)
    assert sorted(covered) == list(range(rows))
    views = [*recorded[:-2], *sampled, *(line for runs in recorded.runs for line in runs[1:])]
    assert all(each.data_ptr() % 16 == 0 for each in views)

    SLOTS.end_step(sampled, SLOTS.positions_of(sampled), torch.tensor([*samples, 0], dtype=torch.int32))
    continuing = [SlotSpan(span.slot, None, [55], 2) for span in step]
    _, following = run(staging, staging.rows(staging.room_for(8)), continuing)
    assert list(zip(following.tokens.tolist(), following.positions.tolist(), strict=True))[: 2 * len(step)] == [
        row for token, position in left_off for row in ((token, position), (55, position + 1))
    ]


@given(st.integers(1, 20_000))
def test_buckets_reach_the_largest_step_and_pad_a_large_one_little(most_rows):
    sizes = buckets(most_rows)
    assert sizes == sorted(set(sizes)) and sizes[-1] == most_rows and len(sizes) <= 60
    assert all(larger - smaller <= max(64, smaller // 8) for smaller, larger in pairwise(sizes))


@given(st.integers(1, 12), st.integers(1, 8), st.integers(1, 4))
def test_workers_are_spread_evenly_and_no_card_is_overbooked(workers, gpus, ranks):
    if ranks > gpus:
        with pytest.raises(StartupError, match="GPUs"):
            spread(workers, range(gpus), ranks, 0.9)
        return
    places = spread(workers, range(gpus), ranks, 0.9)
    shares = [[each.gpu_memory_fraction for each in places if 0 <= card - each.device < ranks] for card in range(gpus)]
    assert all(sum(each) == pytest.approx(0.9) for each in shares if each)
    assert sum(map(len, shares)) == workers * ranks
    assert max(map(len, shares)) == -(-workers // (gpus // ranks))


def test_a_pool_keeps_to_its_share_and_to_what_is_free():
    assert pool_bytes(total=80, free=76, own=3, fraction=0.45, workspace=2) == 31
    assert pool_bytes(total=80, free=40, own=3, fraction=0.45, workspace=2) == 31  # after its neighbour has started
    assert pool_bytes(total=80, free=10, own=3, fraction=0.9, workspace=2) == 8
    assert pool_bytes(total=80, free=40, own=39, fraction=0.45, workspace=2) == 0
