"""The CUDA back end against the reference: on a GPU if there is one, and else in Triton's interpreter."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import foretype
from foretype.kernels import sampler
from foretype.kernels.backend import Capacity, Span
from foretype.kv.device_memory import DeviceMemory
from foretype.protocol.messages import SamplingParams
from support import checkpoints
from support.devices import DEVICE, DTYPES, TRITON
from support.engines import generate, make_backend, make_engine, make_request

pytestmark = TRITON

CAPACITY = Capacity(context=512, step_tokens=96, sequences=8, blocks=24)
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}
FAMILIES = {
    "qwen2": {},
    "qwen3": {"head_dim": 40},
    "starcoder2": {"sliding_window": 37},
    "gpt_bigcode": {},
    "gpt2": {"n_head": 2},
}


def assert_close(logits, expected, dtype):
    error = np.std(torch.as_tensor(logits).float().cpu().numpy() - expected, axis=1) / np.std(expected, axis=1)
    assert error.max() < TOLERANCES[dtype]


def pair(folder, dtype, capacity=CAPACITY, **options):
    reference = make_backend("reference", folder, capacity, int8=options.get("int8", False))
    return reference, make_backend("cuda", folder, capacity, dtype=dtype, device=DEVICE, **options)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 700, count).tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_batches_partial_pages_and_a_shared_prefix(family, dtype, tmp_path, byte_tokenizer):
    model = checkpoints.build_model(family, byte_tokenizer, **FAMILIES[family])
    checkpoints.save(tmp_path, model, byte_tokenizer, dtype)
    reference, cuda = pair(tmp_path, dtype, graphs=family in ("qwen2", "gpt2"))
    prompt = Span(tokens(70), 0, [9, 2, 17], 0)
    reference.forward([prompt])
    cuda.cache.copy_(reference.model.cache_in(reference.memory))  # NaN wherever nothing was written
    steps = [
        # A decode token, a draft over a shared prefix, a chunk that crosses a page, and a chunk with no logits.
        [
            Span([5], 70, [9, 2, 17], 1),
            Span(tokens(3, 1), 64, [9, 2, 4], 3),
            Span(tokens(7, 2), 28, [20, 21], 1),
            Span(tokens(2, 3), 0, [0], 0),
        ],
        [Span([6], 71, [9, 2, 17], 1)],  # so few programs that the context is split
        [Span([7], 2, [0], 0)],
    ]
    for backend in (reference, cuda):
        backend.copy_block(9, 20)
    for spans in steps[:2]:
        assert_close(cuda.forward(spans), reference.forward(spans), dtype)
    assert len(cuda.forward(steps[2])) == len(reference.forward(steps[2])) == 0
    written, expected = cuda.cache.float().cpu(), reference.model.cache_in(reference.memory)
    assert torch.equal(written.isnan(), expected.isnan())  # padding rows wrote nothing


def test_a_large_step_and_a_long_split_context(tmp_path, byte_tokenizer):
    model = checkpoints.build_model("llama", byte_tokenizer, num_hidden_layers=1, num_key_value_heads=1)
    checkpoints.save(tmp_path, model, byte_tokenizer)
    reference, cuda = pair(tmp_path, torch.float32, Capacity(512, 270, 2, 9), graphs=False)
    for spans in ([Span(tokens(261), 0, range(9), 9)], [Span([1, 2], 261, range(9), 2)]):
        assert_close(cuda.forward(spans), reference.forward(spans), torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_int8_weights(tiny, dtype):
    reference, cuda = pair(tiny, dtype, int8=True, graphs=False)
    for spans in ([Span(tokens(35), 0, [1, 0], 2)], [Span([3], 35, [1, 0], 1)]):
        assert_close(cuda.forward(spans), reference.forward(spans), dtype)


def test_a_whole_model_generates_what_the_cpu_back_end_does(tiny):
    def requests(expected=None):
        return [
            make_request(tokens(9), 5, draft=expected[0][:3] if expected else []),
            make_request([*tokens(9), 4], 4, sampling=SamplingParams(1.0, top_p=0.9, seed=3), tail=b" "),
        ]

    expected = generate(make_engine(tiny), *requests())
    engine = make_engine(tiny, step_tokens=16, kind="cuda", device=DEVICE)
    assert generate(engine, *requests(expected)) == expected
    checkpoints.assert_greedy(checkpoints.load_oracle(tiny), tokens(9), expected[0])


def test_the_device_draws_what_the_host_draws():
    from foretype.kernels.cuda import sampling

    random = np.random.default_rng(0)
    logits = random.normal(size=(150, 1500)).astype(np.float32) * 3

    def either(*values):
        return values[random.integers(len(values))]

    draws = [
        sampler.SampleRequest(
            SamplingParams(
                temperature=either(0, 0.1, 1, 2),
                top_p=either(1, 1, 0.8, 0),
                top_k=either(0, 0, 5, 10**6),
                min_p=either(0, 0, 0.1),
                seed=int(random.integers(2**64, dtype=np.uint64)),
                presence_penalty=either(0, 0, 1.5),
                frequency_penalty=either(0, 0, -0.5),
                repetition_penalty=either(1, 1, 1.4),
                penalty_window=either(0, 0, 1, 64),
                logit_bias=either((), ((7, 9.0),)),
                reports_filtered=either(False, True),
            ),
            [*tokens(row, row), *[int(logits[row].argmax())] * 2],
            row // 2,
            either(None, np.sort(random.choice(1500, either(1, 40), replace=False))),
            either(None, 0, 3),
        )
        for row in range(len(logits))
    ]
    drawn, expected = sampling.sample(torch.from_numpy(logits).to(DEVICE), draws), sampler.sample(logits, draws)
    assert [each.token for each in drawn] == [each.token for each in expected]
    for (_, got), (_, wanted) in zip(drawn, expected, strict=True):
        assert (got is None) == (wanted is None)
        if wanted:
            assert got.value == pytest.approx(wanted.value, abs=1e-4)
            np.testing.assert_allclose(got.alternatives, wanted.alternatives, atol=1e-4)
            assert got.filtered == wanted.filtered


@pytest.mark.parametrize("with_kernel", [True, False])
def test_scattered_blocks_are_copied(with_kernel):
    from foretype.kernels.cuda.fused import copy_rows

    memory, pool = DeviceMemory(4, 20_000, torch.device(DEVICE)), torch.randint(1, 256, (6, 20_000), dtype=torch.uint8)
    memory.tensor.zero_()
    memory.copy_rows = copy_rows if with_kernel else None
    memory.copy_from(pool.to(DEVICE), [5, 0, 2], [1, 3, 0])
    assert torch.equal(memory.tensor[[1, 3, 0]].cpu(), pool[[5, 0, 2]]) and not memory.tensor[[2, 4]].any()


def test_every_kernel_compiles_for_sm_80_and_sm_90(request):
    sources = "".join(path.read_text() for path in (Path(foretype.__file__).parent / "kernels/cuda").glob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef (\w+)", sources)) - {"_either"}
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["TRITON_CACHE_DIR"] = str(request.config.cache.mkdir("triton"))
    command = [sys.executable, Path(__file__).parents[1] / "support/compile_kernels.py"]
    with ThreadPoolExecutor() as pool:
        outputs = list(
            pool.map(lambda target: subprocess.check_output([*command, target], env=variables), ("80", "90"))
        )
    for output in outputs:
        compiled = [json.loads(line) for line in output.splitlines()]
        assert {each["kernel"] for each in compiled} == kernels
        assert all(each["bytes"] and each["shared"] <= 99 << 10 for each in compiled)  # the least on any Ampere card
        assert all(each["mma"] for each in compiled if each["kernel"] in ("_attend", "_linear"))
