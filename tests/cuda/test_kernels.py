"""The CUDA back end against the reference: on a GPU if there is one, and else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from foretype.kernels import sampler
from foretype.kernels.backend import Capacity, Span
from foretype.kernels.prefixes import PrefixIndex
from foretype.kv.device_memory import DeviceMemory
from foretype.protocol.request import SamplingParams
from support import checkpoints
from support.device_sampling import sample_on_device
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
    reference = make_backend("reference", folder, capacity, quantize=options.get("quantize", "none"))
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
    reference.memory.copy(9, 20)
    cuda.copy_block(9, 20)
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
    reference, cuda = pair(tiny, dtype, quantize="int8", graphs=False)
    for spans in ([Span(tokens(35), 0, [1, 0], 2)], [Span([3], 35, [1, 0], 1)]):
        assert_close(cuda.forward(spans), reference.forward(spans), dtype)


def test_a_whole_model_generates_what_the_cpu_back_end_does(tiny):
    """Each step is planned before the last is collected, so drafts, healing and penalties depend on the device."""
    penalized = SamplingParams(1.0, top_p=0.9, seed=3, repetition_penalty=1.5, frequency_penalty=1)

    def requests(expected=None):
        right_then_wrong = [*expected[0][:3], 699, *expected[0][4:]] if expected else []
        return [
            make_request(tokens(9), 7, draft=right_then_wrong),
            make_request([*tokens(9), 4], 4, sampling=penalized, tail=b" "),
            make_request([5], 2, tail=b" gammaz"),
        ]

    expected = generate(make_engine(tiny, precision="exact"), *requests())
    engine = make_engine(tiny, step_tokens=24, max_running=3, kind="cuda", device=DEVICE)
    assert generate(engine, *requests(expected)) == expected
    assert 0 < engine.counters["accepted_tokens"] < engine.counters["drafted_tokens"]
    checkpoints.assert_greedy(checkpoints.load_oracle(tiny), tokens(9), expected[0])


@pytest.mark.parametrize(("rows", "vocabulary", "has_ties"), [(100, 1500, False), (30, 9000, True)])
def test_the_device_samples_what_the_host_does(rows, vocabulary, has_ties):
    random = np.random.default_rng(0)
    logits = random.normal(size=(rows, vocabulary)).astype(np.float32) * 3
    if has_ties:  # as logits in 16 bits have
        logits = np.round(logits * 2) / 2

    prefixes = PrefixIndex([bytes(random.integers(3, size=random.integers(5)).tolist()) for _ in range(vocabulary)])

    def either(*values):
        return values[random.integers(len(values))]

    requests = [
        sampler.SampleRequest(
            SamplingParams(
                temperature=either(0, 0.1, 1, 2),
                top_p=either(1, 0.95, 0.8, 0),
                top_k=either(0, 0, 5, 40, 10**6),
                min_p=either(0, 0, 0.1),
                seed=int(random.integers(2**64, dtype=np.uint64)),
                presence_penalty=either(0, 0, 1.5),
                frequency_penalty=either(0, 0, -0.5),
                repetition_penalty=either(1, 1, 1.4),
                penalty_window=either(0, 0, 1, 64),
                logit_bias=either((), ((7, 9.0), (int(logits[row].argmax()), -2.0))),
                reports_filtered=either(False, True),
            ),
            [*tokens(row, row), *[int(logits[row].argmax())] * 2],
            row // 2,
            either(None, np.sort(random.choice(vocabulary, either(1, 40, vocabulary // 2), replace=False))),
            either(None, 0, 3),
            either(False, True),
            either(None, prefixes),
        )
        for row in range(rows)
    ]
    samples, rankings = sample_on_device(torch.from_numpy(logits).to(DEVICE), [[request] for request in requests])
    expected = list(map(sampler.sample, logits, requests))
    assert [each.token for each in samples] == [each.token for each in expected]

    def assert_same(got, wanted):
        assert (got is None) == (wanted is None)
        if wanted:
            assert got.value == pytest.approx(wanted.value, abs=1e-4)
            columns = slice(1, 2) if has_ties else slice(2)  # tied tokens may come in any order
            pairs = (np.reshape(each.alternatives, (-1, 2))[:, columns] for each in (got, wanted))
            np.testing.assert_allclose(*pairs, atol=1e-4)
            np.testing.assert_allclose(got.by_prefix, wanted.by_prefix, atol=1e-4)
            assert_same(got.filtered, wanted.filtered)

    for (_, got), (_, wanted) in zip(samples, expected, strict=True):
        assert_same(got, wanted)
    ranked = np.take_along_axis(logits, rankings, axis=1)
    assert (np.diff(ranked) <= 0).all()
    assert (
        np.mean([np.isin(np.argsort(-row)[:10], best).mean() for row, best in zip(logits, rankings, strict=True)])
        > 0.95
    )


@pytest.mark.parametrize("with_kernel", [True, False])
def test_scattered_blocks_are_copied(with_kernel):
    from foretype.kernels.cuda.fused import copy_rows

    memory, pool = DeviceMemory(4, 20_000, torch.device(DEVICE)), torch.randint(1, 256, (6, 20_000), dtype=torch.uint8)
    memory.tensor.zero_()
    memory.copy_rows = copy_rows if with_kernel else None
    memory.copy_from(pool.to(DEVICE), [5, 0, 2], [1, 3, 0])
    assert torch.equal(memory.tensor[[1, 3, 0]].cpu(), pool[[5, 0, 2]]) and not memory.tensor[[2, 4]].any()
