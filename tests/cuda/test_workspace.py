"""The workspace that a worker sets aside, against the tensors that its largest step allocates at real shapes."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

from foretype.kernels import reference
from foretype.kernels.backend import Capacity
from foretype.kernels.card import Card
from foretype.kv.device_memory import DeviceMemory
from foretype.model.decoder import decode
from foretype.protocol.request import SamplingParams
from foretype.runner import footprint
from foretype.runner.cuda import self_check
from foretype.runner.cuda.runner import CudaRunner
from foretype.runner.gpu_capacity import BATCHES
from foretype.runner.plan import BlockUpdate, SlotSetup, SlotSpan, StepPlan
from support.real_shapes import CONFIGS, model_without_weights

CONTEXT = 4096
ATTENTIONS_SCRATCH = 64 << 20  # which is part of the fixed allowance


class Allocations(TorchDispatchMode):
    """Counts the most bytes that new tensors hold at once. Large results are left uncomputed."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        inputs = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        is_slow = any(each.numel() > 1 << 22 and not each.is_meta for each in inputs)
        if is_slow and function._schema.is_mutable:
            return options.get("out", arguments[0])
        if is_slow and not function.is_view:
            shapes = function(*tree_map_only(torch.Tensor, lambda each: each.to("meta"), arguments), **options)
            result = tree_map_only(torch.Tensor, lambda each: torch.zeros(each.shape, dtype=each.dtype), shapes)
        else:
            result = function(*arguments, **options)
        old = {id(each.untyped_storage()) for each in inputs}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if id(storage) not in old:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def two_layers(name, kind):
    return model_without_weights(CONFIGS[name] | {"num_hidden_layers": 2}, Card(89, 58), kind=kind, context=CONTEXT)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Qwen2.5-Coder-7B", None),
        ("Qwen2.5-Coder-7B", "4 bits with offsets"),
        ("Qwen3-Coder-30B-A3B", None),
        ("CodeGemma-2B", "fp8 by row"),
    ],
)
@pytest.mark.parametrize("samples", [False, True], ids=["prompts", "drafts"])
def test_a_full_step_has_room_and_not_three_times_too_much(monkeypatch, name, kind, samples):
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    model, batch = two_layers(name, kind), BATCHES[2]
    batch = batch if samples else batch._replace(sequences=1, step_tokens=2048, sampled_rows=1)
    capacity = Capacity(CONTEXT, batch.step_tokens, batch.sequences, 128, sampled_limit=batch.sampled_rows)
    memory, slots = DeviceMemory(capacity.blocks, model.block_bytes, model.device), range(batch.sequences)
    tokens, wanted = [0] * (batch.step_tokens // len(slots)), batch.sampled_rows // len(slots)
    plan = StepPlan(
        setups=[SlotSetup(slot, SamplingParams(), 0, None) for slot in slots],
        block_updates=[BlockUpdate(slot, 0, list(range(capacity.blocks))) for slot in slots],
        spans=[SlotSpan(slot, 2000, tokens, wanted) for slot in slots],
    )
    with Allocations() as allocations:
        CudaRunner(model, memory, capacity, False).submit(plan)
    workspace = footprint.gpu_workspace(model.config, "cuda", 2, CONTEXT, bool(kind))._replace(at_start=0)
    estimate = workspace.bytes_for(batch) - footprint._LIBRARIES - footprint._SERVING
    assert estimate / 3 < allocations.peak <= estimate + ATTENTIONS_SCRATCH


@pytest.mark.parametrize("kind", [None, "4 bits with offsets"])
@pytest.mark.parametrize("name", ["Qwen2.5-Coder-1.5B", "Qwen2.5-Coder-7B", "CodeGemma-7B"])
def test_the_self_checks_run_in_float32_has_room(name, kind):
    model, meta = two_layers(name, kind), torch.device("meta")

    def moved(tensors):
        return {key: each.to(meta) for key, each in tensors.items() if torch.is_tensor(each)}

    matrices = {key: replace(each, **moved(vars(each))) for key, each in model.packed.items()}
    tensors = {"weights": moved(model.weights), "rotary": moved(model.rotary), "packed": matrices}
    exact = replace(model, device=meta, dtype=torch.float32, **tensors)
    span = self_check._trial_spans(Capacity(CONTEXT, 2048, 256, 128), exact.config.vocab_size, 0)[0]
    with Allocations() as allocations, meta:
        cache = exact.cache_in(DeviceMemory(len(span.blocks), exact.block_bytes, meta))
        decode(exact.config, reference._Step(exact, cache, [span], None))
    estimate = footprint.gpu_workspace(model.config, "cuda", 2, CONTEXT, bool(kind)).at_start - footprint._LIBRARIES
    assert estimate / 3 < allocations.peak <= estimate
