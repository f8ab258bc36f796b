"""The host tier of a pool in a tensor. On a GPU its memory is pinned, and nothing here waits for a copy."""

import random

import pytest
import torch
from torch.overrides import TorchFunctionMode

from foretype.kv.device_memory import DeviceMemory
from foretype.kv.pinned_tier import PinnedTier
from support.devices import DEVICE, TRITON
from support.engines import generate, make_engine, make_request

pytestmark = TRITON


@pytest.mark.parametrize("batch_blocks", [1, 3, 100])
def test_batched_copies_have_the_result_of_copies_one_by_one(batch_blocks):
    chance, blocks, host_blocks, block_bytes = random.Random(batch_blocks), 8, 12, 4096
    memory = DeviceMemory(blocks, block_bytes, torch.device(DEVICE))
    tier = PinnedTier(memory, host_blocks, staging_bytes=2 * batch_blocks * block_bytes)
    assert tier._host_rows.nbytes == host_blocks * block_bytes
    assert DEVICE == "cpu" or tier._host_rows.is_pinned()
    values, seen, expected = [0] * (blocks + host_blocks), [], []
    memory.tensor.zero_()
    for turn in range(1, 250):
        for block in chance.sample(range(blocks), 3):  # as a step does
            memory.tensor[block] = values[block] = (turn + 31 * block) % 256
        pairs = [chance.sample(range(len(values)), 2) for _ in range(chance.randrange(16))]
        copies = [(source, target) for source, target in pairs if min(source, target) < blocks]
        tier.copy_blocks(copies)
        for source, target in copies:
            values[target] = values[source]
        seen.append(memory.tensor[:blocks].clone())
        expected.append(values[:blocks])
    assert (torch.stack(seen).cpu() == torch.tensor(expected)[..., None]).all()


def test_a_prompt_trades_places_with_another_in_one_transfer_each_way():
    memory = DeviceMemory(8, 4096, torch.device(DEVICE))
    tier = PinnedTier(memory, 9)
    # Each restored block frees the place of the next that is saved.
    copies = [copy for block in range(8) for copy in ((block, 16 - block), (15 - block, block))]
    calls = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            calls.append(function.__name__)
            return function(*arguments, **options or {})

    with Noting():
        tier.copy_blocks(copies)
    assert [calls.count(name) for name in ("index_select", "copy_", "index_copy_")] == [1, 2, 1]


def test_the_cuda_runner_answers_from_restored_blocks_as_from_computed_ones(tiny):
    engine = make_engine(tiny, blocks=2, host_blocks=3, context=64, kind="cuda", device=DEVICE, speculate=False)
    first, other = list(range(100, 134)), list(range(200, 234))
    answers = [generate(engine, make_request(prompt, 3))[0] for prompt in (first, other, first)]
    assert answers[0] == answers[2] != answers[1]
    assert (engine.counters["blocks_restored"], engine.counters["cached_tokens"]) == (2, 33)
