"""Hybrid models on the CUDA back end, against the reference."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.reference import ReferenceBackend
from foretype.kernels.torch_model import load_torch_model
from foretype.kv.device_memory import DeviceMemory
from foretype.kv.state_layout import StateStep
from foretype.model.checkpoint import Checkpoint
from foretype.model.shards import Shard
from foretype.runner.cuda.self_check import checked_runner
from support import checkpoints, hybrids
from support.devices import DEVICE, TRITON
from support.engines import make_engine, run_to_end
from support.messages import make_request
from support.runners import CudaLogits

pytestmark = [*TRITON, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # padding rows hold anything

TOKENS = np.random.default_rng(0).integers(0, 700, 40).tolist()
CAPACITY = Capacity(context=32, step_tokens=16, sequences=3, blocks=60)
# The interpreter takes its time over each program and token.
SMALL = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
CASES = {
    "qwen3_next": ("qwen3_next", {"linear_num_key_heads": 2, "linear_num_value_heads": 4}, torch.float32),
    "qwen3_5-wide-three-taps": ("qwen3_5", {"linear_value_head_dim": 40, "linear_conv_kernel_dim": 3}, torch.float32),
    "qwen3_5_moe-16-bits": ("qwen3_5_moe", {}, torch.float16 if DEVICE == "cpu" else torch.bfloat16),
    "qwen3_5-two-states": (
        "qwen3_5",
        {"num_hidden_layers": 3, "layer_types": hybrids.SIZES["layer_types"][1:]},
        torch.float32,
    ),
}


def load(folder, dtype=torch.float32, fp8_kv=False):
    return load_torch_model(Checkpoint(str(folder)), 128, torch.device(DEVICE), dtype, False, Shard(), fp8_kv)


def new_memory(model):
    memory = DeviceMemory(CAPACITY.blocks, model.block_bytes, model.device)
    memory.tensor.fill_(0xFF)  # NaN
    return memory


def steps_of(model):
    """Two sequences, with drafts that are taken back, a journal that wraps round, and a saved state."""
    count = model.states.working_blocks
    first, second, saved = (list(reversed(range(2 + each * count, 2 + (each + 1) * count))) for each in range(3))
    wrong, save = TOKENS[30:33], {2: saved[: model.states.saved_blocks]}
    return [
        [Span(TOKENS[:11] + wrong, 0, [1], 4, first, StateStep(0, 9, save)), Span([5], 0, [0], 1, second)],
        [Span([6, 7], 1, [0], 1, second), Span(TOKENS[11:19], 11, [1], 3, first, StateStep(9, 10))],
        [Span(TOKENS[18:20], 18, [1], 2, first, StateStep(10, 19))],
        [Span(TOKENS[20:21], 20, [1], 1, first, StateStep(19, 21)), Span([9, 8], 3, [0], 2, second)],
        [Span(TOKENS[2:4], 2, [1], 2, saved)],
    ]


def logits_of(backend, model):
    return np.concatenate([torch.as_tensor(backend.forward(spans)).float().cpu().numpy() for spans in steps_of(model)])


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_equal_the_reference(case, tmp_path, byte_tokenizer):
    from foretype.runner.cuda.runner import CudaRunner

    family, overrides, dtype = CASES[case]
    model = load(hybrids.save(tmp_path, family, byte_tokenizer, **SMALL | overrides), dtype)
    exact = replace(model, dtype=torch.float32)
    expected = logits_of(ReferenceBackend(exact, new_memory(exact)), exact)
    runner = CudaRunner(model, new_memory(model), CAPACITY, graphs=DEVICE != "cpu", kept_logits=16)
    errors = np.std(logits_of(CudaLogits(runner), model) - expected, axis=1) / np.std(expected, axis=1)
    assert errors.max() < 1e-3 if dtype == torch.float32 else np.median(errors) < 16 * torch.finfo(dtype).eps


def test_steps_that_continue_on_the_device_give_transformers_text(tmp_path, byte_tokenizer):
    oracle = hybrids.build("qwen3_5", byte_tokenizer, **SMALL)
    engine = make_engine(checkpoints.save(tmp_path, oracle, byte_tokenizer), 60, 8, 2, kind="cuda", device=DEVICE)
    [first] = run_to_end(engine, make_request(TOKENS[:10], max_tokens=6))
    answer = first.tokens[10:]
    checkpoints.assert_greedy(oracle, TOKENS[:10], answer)
    [second] = run_to_end(engine, make_request(TOKENS[:10], max_tokens=6, draft=[*answer[:2], 1, 2]))
    assert (second.tokens, second.cached_tokens) == (first.tokens, 9) and engine.counters["accepted_tokens"]


@pytest.mark.parametrize("has_fault", [False, True])
def test_the_self_check_reads_states_and_their_journal(has_fault, tmp_path, byte_tokenizer, monkeypatch, caplog):
    from foretype.runner.cuda.state_staging import StateStaging

    model = load(hybrids.save(tmp_path, "qwen3_5", byte_tokenizer, **SMALL))
    if has_fault:
        fill = StateStaging.fill
        monkeypatch.setattr(StateStaging, "fill", lambda self, spans: (fill(self, spans), self._buffer[2].zero_()))
    with caplog.at_level(logging.CRITICAL):
        runner = checked_runner(model, new_memory(model), replace(CAPACITY, step_tokens=8), False, bool)
    assert runner.name == ("reference" if has_fault else "cuda-without-graphs"), caplog.text
