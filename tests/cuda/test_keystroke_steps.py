"""What a keystroke's step costs a card, counted without one: a short tail after a long cached context."""

import numpy as np
import pytest
import torch

from foretype.kernels.backend import Capacity
from foretype.kv import BLOCK_TOKENS
from foretype.kv.device_memory import DeviceMemory
from foretype.protocol.request import SamplingParams
from foretype.runner.plan import BlockUpdate, SampleRule, SlotSetup, SlotSpan, StepPlan
from support.device_sampling import counted_loads
from support.devices import GPUS, TRITON
from support.real_shapes import CONFIGS, model_without_weights

pytestmark = TRITON

CACHED = 3500
CAPACITY = Capacity(context=4096, step_tokens=2048, sequences=256, blocks=1, sampled_limit=1024)


class Replays:
    """A runner that notes each graph that it replays, and computes nothing."""

    def __init__(self, monkeypatch, name, card_name):
        from foretype.runner.cuda.runner import CudaRunner
        from support.stand_in_gpu import CARDS

        def record(_recorder, run):
            return lambda: self._replayed.append(*run.args)

        monkeypatch.setattr("foretype.runner.cuda.graphs.Recorder.record", record)
        self._replayed = []
        self.model = model_without_weights(CONFIGS[name] | {"num_hidden_layers": 1}, CARDS[card_name])
        self._runner = CudaRunner(
            self.model, DeviceMemory(1, self.model.block_bytes, self.model.device), CAPACITY, True
        )

    def of(self, spans):
        """The inputs of the layers' graph, and of the head's."""
        self._replayed.clear()
        self._runner.submit(StepPlan(spans, [SlotSetup(span.slot, SamplingParams(), 0, 0) for span in spans]))
        return self._replayed


def tokens_read(runs_by_tile, positions):
    """Each run reads the KV of everything up to its last token, once."""
    return sum(
        int(positions[first]) + count
        for runs in runs_by_tile
        for first, count in zip(runs.firsts.tolist(), runs.counts.tolist(), strict=True)
        if count
    )


@pytest.mark.skipif(GPUS, reason="it counts the interpreter's loads")
def test_the_kernel_loads_what_these_tests_count():
    from foretype.kernels.card import Card
    from foretype.kernels.cuda.attention import attend
    from foretype.kernels.cuda.attention_splits import plan_splits
    from foretype.kernels.cuda.attention_tiles import choose_tiles
    from foretype.runner.cuda.slots import DeviceSlots
    from foretype.runner.cuda.staging import Staging

    model = model_without_weights(CONFIGS["Qwen2.5-Coder-1.5B"] | {"num_hidden_layers": 1}, Card(89, 16), torch.float16)
    config, capacity = model.config, Capacity(256, 48, 2, 8)
    staging, slots = Staging(capacity, choose_tiles(model), model.device), DeviceSlots(capacity, model.device)
    slots.update(StepPlan(block_updates=[BlockUpdate(slot, 0, list(range(8))) for slot in range(2)]))
    staging.fill([SlotSpan(0, 130, [0] * 30, 1), SlotSpan(1, 70, [0] * 3, 3)])
    step = slots.begin_step(staging.rows(staging.room_for(48)))
    cache = torch.zeros(8, *model.block_shape[1:], dtype=model.dtype)
    qkv = torch.zeros(48, (config.heads + 2 * config.kv_heads) * config.head_dim, dtype=model.dtype)
    with counted_loads(cache) as loaded:
        for runs in step.runs:
            attend(qkv, cache, torch.empty_like(qkv), step, config, plan_splits(runs, step.positions, config, 0))
    expected_bytes = tokens_read(step.runs, step.positions) * model.block_bytes // BLOCK_TOKENS
    assert sum(loaded) * cache.itemsize == expected_bytes > 0


@pytest.mark.parametrize(
    ("name", "longest_in_one_pass", "passes"),
    [
        ("Qwen2.5-Coder-1.5B", (21, 21), (12, 12)),
        ("Qwen2.5-Coder-7B", (18, 18), (14, 14)),
        ("Qwen3-Coder-30B-A3B", (16, 16), (16, 16)),
        ("CodeGemma-2B", (8, 16), (32, 16)),
        ("CodeGemma-7B", (64, 128), (4, 2)),
    ],
)
@pytest.mark.parametrize("card_name", ["A100", "A10G", "L4", "H100"])
def test_a_tail_reads_its_context_only_a_few_times(monkeypatch, card_name, name, longest_in_one_pass, passes):
    """Each pair is for Ampere and Ada, and for Hopper. `passes` is for a tail of 250."""
    replays, is_hopper = Replays(monkeypatch, name, card_name), card_name == "H100"

    def times_read(tail):
        layers, _ = replays.of([SlotSpan(0, CACHED, [0] * tail, 1)])
        return tokens_read(layers.runs, layers.offsets) / (CACHED + tail)

    assert [times_read(tail) for tail in (1, 2, 5, longest_in_one_pass[is_hopper])] == [1] * 4
    assert 1 < times_read(250) <= passes[is_hopper]


def test_every_tail_is_replayed_and_has_logits_for_few_rows(monkeypatch):
    replays = Replays(monkeypatch, "Qwen2.5-Coder-1.5B", "L4")
    for tail in range(1, 301):
        layers, head = replays.of([SlotSpan(0, CACHED, [0] * tail, 1)])
        assert tail <= len(layers.tokens) < tail + 64 and len(head.wanted) == 1


def test_tails_drafts_healing_and_decoding_share_graphs_and_each_has_its_tile(monkeypatch):
    replays = Replays(monkeypatch, "Qwen2.5-Coder-1.5B", "L4")
    healing = [[SampleRule(np.arange(9), 0), SampleRule(None, 0)]] * 4
    tails = [SlotSpan(slot, CACHED, [0] * tail, 4, healing) for slot, tail in enumerate([4, 6, 21, 40, 250, 300] * 2)]
    decoding = [SlotSpan(slot, CACHED, [0] * 3, 3) for slot in range(12, 112)]

    layers, head = replays.of(tails + decoding)
    narrow, wide = ([count for count in runs.counts.tolist() if count] for runs in layers.runs)
    assert narrow == [4, 4] + [3] * 100 and len(wide) == 2 * (1 + 1 + 2 + 12 + 15)
    assert (len(layers.tokens), len(head.wanted)) == (1664, 384)  # for 1,542 and 348

    layers, _ = replays.of(decoding[:20])
    assert len(layers.runs) == 1  # no launch for the wide tile
