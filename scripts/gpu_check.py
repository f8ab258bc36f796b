"""Checks and times the CUDA path on one card, offline, with generated weights in the shape of Qwen2.5-Coder-1.5B.

With --small it runs the same code on a tiny model, in Triton's interpreter if there is no GPU. That shows only that
the script works.
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"} | (
    {} if ON_GPU else {"TRITON_INTERPRET": "1"}
)

import tokenizers  # noqa: E402
import transformers  # noqa: E402

from foretype.client import AsyncClient  # noqa: E402
from foretype.kernels.backend import Span  # noqa: E402
from foretype.kernels.sampler import SampleRequest  # noqa: E402
from foretype.kv import blocks_for  # noqa: E402
from foretype.protocol.messages import Role, SamplingParams  # noqa: E402
from foretype.stack.private import key_of, serving_stack  # noqa: E402
from foretype.startup.settings import WorkerSettings  # noqa: E402
from foretype.worker.loading import load_model  # noqa: E402


class Size(NamedTuple):
    shape: dict[str, int]
    step_tokens: int
    context: int  # of the timed decode step
    matrix: int
    copy_bytes: int
    repeats: int
    clients: int
    prompt_tokens: tuple[int, int]
    new_tokens: tuple[int, int]


def _shape(*values: int) -> dict[str, int]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(zip(names.split(), values, strict=True))


FULL = Size(_shape(151_936, 1536, 8960, 28, 12, 2), 2048, 1024, 8192, 1 << 30, 30, 32, (512, 2048), (8, 48))
SMALL = Size(_shape(320, 32, 48, 1, 2, 1), 8, 8, 64, 1 << 20, 1, 2, (4, 8), (2, 3))


def seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        action()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return median(times[1:])


def report(name: str, measured: str, ratio: float, target: float) -> bool:
    verdict = "" if not ON_GPU else ": met" if ratio >= target else ": SHORT"
    print(f"{name:<12} {measured}; ratio {ratio:.2f}, target {target:g}{verdict}", flush=True)
    return ratio >= target


def generate_model(folder: Path, size: Size, dtype: torch.dtype) -> transformers.PreTrainedModel:
    config = transformers.Qwen2Config(**size.shape, max_position_embeddings=4096, tie_word_embeddings=True)
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({"a": 0} | {f"t{n}": n for n in range(1, config.vocab_size)}, [])
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def check_steps(settings: WorkerSettings, size: Size, copy_rate: float) -> list[bool]:
    loaded = load_model(settings, Role.DECODE)
    if loaded.is_degraded:
        sys.exit("The self-check failed; its reason is above.")
    backend = loaded.engine.backend
    model, draws = backend.model, [SampleRequest(SamplingParams(), [], 0, None, None)]

    def step_seconds(tokens: int, start: int) -> float:
        spans = [Span([1] * tokens, start, range(blocks_for(start + tokens)), 1)]
        return seconds(lambda: backend.sample(backend.forward(spans, draws), draws), size.repeats)

    prefill_s, decode_s = step_seconds(size.step_tokens, 0), step_seconds(1, size.context)
    read = sum(each.nbytes for each in model.weights.values()) + blocks_for(size.context) * model.block_bytes
    limit_s = read / (2 * copy_rate)  # a copy reads and writes
    decode = report(
        "decode step", f"{1e3 * decode_s:.2f} ms, against {1e3 * limit_s:.2f} ms of reading", limit_s / decode_s, 0.7
    )

    # Only what is computed counts: after the last layer's attention, a single row goes on.
    config, tokens = model.config, size.step_tokens
    skipped = tuple(f"{config.layers - 1}.{name}" for name in ("out", "up", "down"))
    weights = sum(each.numel() for name, each in model.weights.items() if name[0].isdigit() and name not in skipped)
    rate = (2 * weights * tokens + 2 * config.layers * config.heads * config.head_dim * tokens**2) / prefill_s
    square = torch.randn(size.matrix, size.matrix, dtype=model.dtype, device=DEVICE)
    peak = 2 * size.matrix**3 / seconds(lambda: square @ square, size.repeats)
    return [
        decode,
        report("prefill", f"{rate / 1e12:.3g} TFLOP/s, against {peak / 1e12:.3g} for one product", rate / peak, 0.7),
    ]


def check_pipeline(model: transformers.PreTrainedModel, given: dict, size: Size, copy_rate: float) -> list[bool]:
    chance = random.Random(0)

    def batch() -> list[tuple[list[int], int]]:
        lengths = (chance.randint(*size.prompt_tokens) for _ in range(size.clients))
        return [(chance.choices(range(1, 300), k=length), chance.randint(*size.new_tokens)) for length in lengths]

    def with_transformers(asks: list[tuple[list[int], int]]) -> None:
        longest, most = max(len(prompt) for prompt, _ in asks), max(count for _, count in asks)
        ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt, _ in asks], device=DEVICE)
        model.generate(ids, attention_mask=ids != 0, max_new_tokens=most, min_new_tokens=most, pad_token_id=0)

    async def with_foretype(port: int, batches: list[list[tuple[list[int], int]]]) -> tuple[float, float]:
        async with AsyncClient(f"127.0.0.1:{port}", key_of(0)) as client:

            async def keep_asking(asks: tuple[tuple[list[int], int], ...]) -> float:
                answers = [await client.complete(prompt, max_tokens=count, ignore_eos=True) for prompt, count in asks]
                return sum(answer.timings.handoff_ms for answer in answers) / 1000

            began = time.perf_counter()
            handoff_s = sum(await asyncio.gather(*map(keep_asking, zip(*batches, strict=True))))
            return time.perf_counter() - began, handoff_s

    warm_up, timed = [batch()], [batch() for _ in range(3 if ON_GPU else 1)]
    with_transformers(warm_up[0])
    theirs_s = sum(seconds(lambda asks=asks: with_transformers(asks), 1) for asks in timed)
    if ON_GPU:
        torch.cuda.empty_cache()
    # Random weights repeat themselves, which drafts would turn into a gain that real text does not give.
    with serving_stack(**given, disaggregation="always", speculate=False, lease_s=10) as stack:

        def decode_counters() -> tuple[str, int]:
            time.sleep(0.6)
            [status] = stack.snapshot().cluster.workers(Role.DECODE, given["model"])
            if status.counters.get("handoffs_failed"):
                sys.exit("A hand-off failed.")
            [transport] = status.transports.values()
            return transport, status.counters[f"handoff_bytes_{transport}"]

        port = stack.settings.grpc_port
        asyncio.run(with_foretype(port, warm_up))
        ours_s, _ = asyncio.run(with_foretype(port, timed))
        _, before = decode_counters()
        length = 2 * size.prompt_tokens[1] - 8
        alone = [[(chance.choices(range(1, 300), k=length), 2)] for _ in range(size.repeats)]
        _, handoff_s = asyncio.run(with_foretype(port, alone))
        transport, after = decode_counters()
    rate, count = (after - before) / handoff_s, len(timed) * size.clients
    return [
        report(
            "hand-off",
            f"{rate / 1e9:.3g} GB/s by {transport}, against {copy_rate / 1e9:.3g} for a copy",
            rate / copy_rate,
            0.7,
        ),
        report(
            "pipeline",
            f"{count / ours_s:.3g} requests/s, against {count / theirs_s:.3g} for transformers",
            theirs_s / ours_s,
            3,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    size = SMALL if parser.parse_args().small else FULL
    if size is FULL and not ON_GPU:
        sys.exit("torch finds no GPU. To try the script itself: make gpu-check ARGS=--small")
    print(torch.cuda.get_device_name() if ON_GPU else "NO GPU: these figures say nothing about speed.", flush=True)
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/cuda", "tests/unit/test_handoff.py"]
    passed = [size is SMALL or subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode == 0]

    source = torch.zeros(size.copy_bytes, dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    copy_rate = size.copy_bytes / seconds(lambda: target.copy_(source), size.repeats)
    dtype = "float32" if not ON_GPU else "bfloat16" if torch.cuda.get_device_capability()[0] >= 8 else "float16"
    with tempfile.TemporaryDirectory() as folder:
        model = generate_model(Path(folder), size, getattr(torch, dtype))
        given = {"model": folder, "backend": "cuda", "dtype": dtype, "step_tokens": size.step_tokens}
        given |= {
            "max_running": min(size.step_tokens, 64),
            "kv_cache_tokens": size.clients * 2 * size.prompt_tokens[1] * 2,
        }
        passed += check_steps(WorkerSettings(**given | {"kv_cache_tokens": 4096}), size, copy_rate)
        passed += check_pipeline(model, given, size, copy_rate)
    sys.exit(0 if all(passed) or size is SMALL else 1)


if __name__ == "__main__":
    main()
