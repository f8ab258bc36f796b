"""The parts of the GPU path that are plain arithmetic."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.cuda.inputs import StepInputs, buckets
from foretype.protocol.errors import StartupError
from foretype.startup.gpus import pool_bytes, spread

INPUTS = StepInputs(Capacity(context=128, step_tokens=40, sequences=4, blocks=16), torch.device("cpu"))
spans = st.builds(
    lambda count, start, wanted, blocks: Span(list(range(1, count + 1)), start, blocks[:4], min(wanted, count)),
    *(st.integers(1, 10), st.integers(0, 100), st.integers(0, 3), st.permutations(range(16))),
)


@given(st.lists(spans, min_size=1, max_size=4), st.integers(1, 5))
def test_a_graphs_views_see_each_new_step_and_nothing_of_the_last(step, run_tokens):
    rows = sum(len(span.tokens) for span in step)
    bucket = min(size for size in buckets(40) if size >= rows)
    recorded = INPUTS.fill([], run_tokens, bucket)
    INPUTS.fill([Span([99] * 10, 100, [15] * 4, 10)] * 4, 1)
    INPUTS.fill(step, run_tokens, bucket)

    tokens, positions, tables, wanted, runs, blocks = (view.tolist() for view in recorded[:6])
    assert [len(each) for each in (tokens, positions, tables, wanted, runs)] == [bucket] * 4 + [bucket + 1]
    expected = [(token, span.start + i, span.blocks) for span in step for i, token in enumerate(span.tokens)]
    assert [(tokens[row], positions[row], blocks[tables[row] :][:4]) for row in range(rows)] == expected
    assert set(tables[rows:]) <= {-1} and not any(tokens[rows:] + positions[rows:])
    assert [tokens[row] for row in wanted[: sum(span.wanted for span in step)]] == [
        token for span in step for token in span.tokens[len(span.tokens) - span.wanted :]
    ]
    assert max(wanted) < rows and (runs[0], runs[-1]) == (0, rows)
    assert all(0 <= end - first <= run_tokens and len(set(tables[first:end])) <= 1 for first, end in pairwise(runs))
    assert all(view.data_ptr() % 16 == 0 for view in recorded[:6])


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
