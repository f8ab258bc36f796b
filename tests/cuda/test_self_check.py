"""A back end that computes something else than the reference never serves."""

import logging

import pytest
import torch

from foretype.kernels.backend import Capacity
from foretype.kernels.torch_model import load_torch_model
from foretype.kv.device_memory import DeviceMemory
from foretype.model.checkpoint import Checkpoint
from foretype.model.shards import Shard
from foretype.runner.cuda.self_check import checked_runner
from support.devices import DEVICE, TRITON, needs_gpus

pytestmark = TRITON


def chosen(tiny, dtype=torch.float32, stage=0, stages=1):
    shard = Shard(stage=stage, stages=stages)
    model = load_torch_model(Checkpoint(str(tiny)), 512, torch.device(DEVICE), dtype, False, shard)
    memory = DeviceMemory(16, model.block_bytes, model.device)
    return checked_runner(model, memory, Capacity(512, 6, 4, 16), True, bool).name


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=needs_gpus())], ids=str)
def test_sound_kernels_pass(tiny, dtype, caplog):
    assert chosen(tiny, dtype) == "cuda" and not caplog.records


def stale_graph(recorder, run):
    run()
    return lambda: None


def failing_compiler(*_):
    raise RuntimeError("ptxas failed")


@pytest.mark.parametrize(
    ("broken", "replacement", "fallback"),
    [
        ("runner.cuda.graphs.Recorder.record", stale_graph, "cuda-without-graphs"),
        ("kernels.cuda.fused.rotate_and_store", lambda *_: None, "reference"),
        ("kernels.cuda.fused.norm", failing_compiler, "reference"),
        ("kernels.cuda.sampling.Sampler.set_rules", lambda *_: None, "reference"),
        ("runner.cuda.slots.DeviceSlots.end_step", lambda *_: None, "reference"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_mismatch_is_loud_and_falls_back(tiny, monkeypatch, caplog, broken, replacement, fallback):
    monkeypatch.setattr(f"foretype.{broken}", replacement)
    assert chosen(tiny) == fallback
    assert caplog.records[-1].levelno == logging.CRITICAL and "SELF-CHECK FAILED" in caplog.text


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_stage_of_a_pipeline_notices_its_own_mismatch(tiny, monkeypatch, caplog, stage):
    monkeypatch.setattr("foretype.runner.cuda.graphs.Recorder.record", stale_graph)
    assert chosen(tiny, torch.float16, stage, 2) == "cuda-without-graphs" and "are off by" in caplog.text


def test_a_fault_that_only_full_steps_have_is_noticed(tiny, monkeypatch, caplog):
    from foretype.kernels.cuda import products

    monkeypatch.setattr(products, "widened_from", lambda _card: 40)
    model = load_torch_model(Checkpoint(str(tiny)), 24, torch.device(DEVICE), torch.float32, True, Shard())
    memory = DeviceMemory(1, model.block_bytes, model.device)
    capacity = Capacity(24, 40, 2, 1)  # the compared chunk has 19 tokens
    assert checked_runner(model, memory, capacity, False, bool).name == "cuda-without-graphs"
    monkeypatch.setattr("foretype.kernels.cuda.widening.widen", lambda _matrix, _first, out: out.zero_())
    assert checked_runner(model, memory, capacity, False, bool).name == "reference" and "are off by" in caplog.text
