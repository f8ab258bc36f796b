"""Torch workers in the whole pipeline: tensor parallelism, pair groups, CUDA IPC and lack of memory."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from foretype.client import ForetypeError
from foretype.kernels.backend import Span
from foretype.kernels.reference import ReferenceBackend
from foretype.kernels.torch_model import load_torch_model
from foretype.kv.memory import HostMemory
from foretype.model.checkpoint import Checkpoint
from foretype.model.shards import Shard, shard_config
from foretype.protocol.errors import StartupError
from support import checkpoints
from support.cluster import eventually, running_cluster
from support.devices import GPUS, TRITON, needs_gpus
from support.doctored_worker import POISON, wrapper
from support.engines import generate, make_engine, make_request


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 690), k=length)


def transports(cluster):
    return {name for status in cluster.statuses("decode") for name in status.transports.values()}


@pytest.mark.parametrize(
    ("family", "overrides", "ranks", "int8"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, 2, True),
        ("qwen3", {"head_dim": 16}, 6, False),
        ("gpt_bigcode", {}, 3, False),
        ("gpt2", {"n_inner": 151}, 2, False),
    ],
)
def test_the_shards_add_up_to_the_model(tmp_path, byte_tokenizer, family, overrides, ranks, int8):
    checkpoints.save(tmp_path, checkpoints.build_model(family, byte_tokenizer, **overrides), byte_tokenizer)

    def logits(shard, parts, barrier):
        def sum_over_ranks(tensor):
            parts[shard.rank] = tensor.clone()
            barrier.wait(60)
            tensor.copy_(sum(parts))
            barrier.wait(60)

        model = load_torch_model(Checkpoint(str(tmp_path)), 64, torch.device("cpu"), torch.float32, int8, shard)
        backend = ReferenceBackend(
            replace(model, sum_over_ranks=sum_over_ranks), HostMemory(2, model.block_bytes, False)
        )
        return backend.forward([Span(prompt(40), 0, [1, 0], 3)])

    whole, shared = logits(Shard(), [0], threading.Barrier(1)), ([0] * ranks, threading.Barrier(ranks))
    with ThreadPoolExecutor(ranks) as pool:
        for each in pool.map(lambda rank: logits(Shard(rank, ranks), *shared), range(ranks)):
            np.testing.assert_allclose(each, whole, atol=1e-3)


def test_heads_that_do_not_divide_are_refused(tiny):
    with pytest.raises(StartupError, match="6 heads and 2 KV heads"):
        shard_config(Checkpoint(str(tiny)).config, 3)


@pytest.mark.parametrize("transport", [pytest.param("nccl", marks=needs_gpus(4)) if GPUS else "gloo"])
async def test_two_ranks_answer_as_one_does_and_a_dead_rank_takes_its_worker_out(tiny, transport):
    prompts = [prompt(150), prompt(150)[:-9] + prompt(5, 1), prompt(200, 2), prompt(8, 3)]
    expected = generate(make_engine(tiny, kind="reference"), *(make_request(each, 20) for each in prompts))
    options = {"tensor_parallel": 2, "transport": transport, "dtype": "float32", "type_through_mb": 0, "lease_s": 5}
    with running_cluster(model=f"tiny={tiny}", recovery_s=240, **options) as cluster:
        async with cluster.async_client() as client:
            answers = [await client.complete(prompts[0], max_tokens=20, ignore_eos=True)]
            answers += await asyncio.gather(
                *(client.complete(each, max_tokens=20, ignore_eos=True) for each in prompts[1:])
            )
        assert [answer.token_ids for answer in answers] == expected
        assert answers[1].usage.cached_tokens == 141  # a partial block, copied on both ranks
        assert [cluster.counter("decode", name) for name in ("handoffs", "handoffs_failed")] == [2, 0]
        assert cluster.counter("decode", "prompt_tokens_computed") == 5 + 8 and transports(cluster) == {transport}
        assert all(status.revision.endswith("-rows-float32-tp2") for status in cluster.statuses("prefill", "decode"))

        [prefill], [decode] = cluster.stack.children("prefill-worker"), cluster.stack.children("decode-worker")
        ranks = {child: psutil.Process(child.process.pid).children() for child in (prefill, decode)}
        [whole] = generate(make_engine(tiny, precision="exact"), make_request(prompts[3], 400))
        stream = cluster.client.stream(prompts[3], max_tokens=400, ignore_eos=True)
        tokens = list(next(stream).token_ids)
        next(each for each in ranks[decode] if "spawn_main" in " ".join(each.cmdline())).kill()
        decode.wait(60)
        assert decode.process.returncode == 70 and "exiting, so that" in cluster.log()
        decode.start()  # the answer has begun, so it waits for a worker of its own revision
        assert tokens + [token for response in stream for token in response.token_ids] == whole

        prefill.kill()
        eventually(
            lambda: not any(each.is_running() and each.status() != "zombie" for each in ranks[prefill] + ranks[decode])
        )


@pytest.mark.parametrize(
    "transport",
    [
        pytest.param("tcp", marks=TRITON),
        pytest.param("cuda-ipc", marks=needs_gpus()),
        pytest.param("nccl", marks=needs_gpus(2)),
    ],
)
def test_the_cuda_back_end_serves_through_the_pipeline(tiny, transport):
    options = {"backend": "cuda", "dtype": "float32", "transport": transport, "step_tokens": 8, "max_running": 4}
    with running_cluster(model=f"tiny={tiny}", disaggregation="always", kv_cache_tokens=512, **options) as cluster:
        answer = cluster.client.complete(prompt(34), max_tokens=4, ignore_eos=True)
        assert [cluster.counter("decode", name) for name in ("handoffs", "prompt_tokens_computed")] == [1, 0]
        assert {status.backend for status in cluster.statuses("prefill", "decode")} == {"cuda"}
        assert transports(cluster) == {transport}
    checkpoints.assert_greedy(checkpoints.load_oracle(tiny), prompt(34), answer.token_ids)


def test_running_out_of_memory_fails_one_request(tiny):
    [expected] = generate(make_engine(tiny), make_request([5], 80))
    assert POISON not in expected
    with running_cluster(model=f"tiny={tiny}", start=False, speculate=False) as cluster:
        for service in ("gateway", "scheduler"):
            cluster.stack.spawn(service)
        cluster.stack.spawn("decode-worker", wrapper("greedy"))
        cluster.wait_until_ready()
        mate = cluster.client.stream([5], max_tokens=80, ignore_eos=True)
        tokens = list(next(mate).token_ids)
        with pytest.raises(ForetypeError, match="out of memory") as failure:
            cluster.client.complete([5, 6, 7, POISON])
        assert failure.value.code.name == "RESOURCE_EXHAUSTED"
        assert tokens + [token for response in mate for token in response.token_ids] == expected
        assert cluster.counter("decode", "out_of_memory") == 1 and not cluster.metric("foretype_attempts_lost_total")


def test_torchs_out_of_memory_reaches_the_worker_as_a_memory_error(tiny):
    model = load_torch_model(Checkpoint(str(tiny)), 64, torch.device("cpu"), torch.float32, False, Shard())
    with pytest.raises(MemoryError), model.computing():
        raise torch.OutOfMemoryError
