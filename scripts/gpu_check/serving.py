"""The pipeline's throughput against transformers', and a hand-off against a plain copy."""

import random
import time
from statistics import median
from typing import Any

import torch
import transformers

from foretype.client import Client
from gpu_check import machine
from gpu_check.cluster import API_KEY, LOCAL_TRANSPORT, Cluster
from gpu_check.load import Request, make_rounds, measure_requests_per_second, random_prompt, timed_cluster
from gpu_check.model import generated_model
from gpu_check.report import Report
from gpu_check.sizes import Size, choose_size

_HANDOFF_TARGET = 0.7
_PIPELINE_TARGET = 3
_ONE_BLOCK_TOKENS = 8


def against_transformers(report: Report) -> None:
    machine.check_machine(report)
    size = choose_size(report)
    with timed_cluster(report, size, {}) as cluster:
        ours = measure_requests_per_second(report, cluster, size)
        report.note("throughput", f"{ours:.3g} requests/s", requests_per_s=ours)
        _, one_block_s = _time_handoffs(cluster, size, _ONE_BLOCK_TOKENS)
        moved, seconds = _time_handoffs(cluster, size, size.handoff_tokens)

    # At these sizes the protocol's round trips take longer than the copy, so the limit has to include them.
    copy_s = machine.copy_seconds(moved, size.runs)
    text = (
        f"{moved / 1e6:.3g} MB by {LOCAL_TRANSPORT} in {1e3 * seconds:.2f} ms, "
        f"against {1e3 * one_block_s:.2f} ms for one block plus {1e3 * copy_s:.2f} ms for a plain copy"
    )
    report.measure("hand-off", text, (one_block_s + copy_s) / seconds, _HANDOFF_TARGET)

    theirs = _transformers_requests_per_second(report, size)
    text = f"{ours:.3g} requests/s, against {theirs:.3g} for transformers"
    report.measure("pipeline", text, ours / theirs, _PIPELINE_TARGET)


def _time_handoffs(cluster: Cluster, size: Size, tokens: int) -> tuple[int, float]:
    """The bytes and the median seconds of one, with nothing else going on."""
    chance = random.Random(tokens)
    prompts = [random_prompt(chance, size, tokens) for _ in range(size.runs)]
    before = cluster.decode_counters()
    with Client(cluster.address, API_KEY) as client:
        answers = [client.complete(prompt, max_tokens=2, ignore_eos=True) for prompt in prompts]
    counted = cluster.decode_counters() - before
    if counted["handoffs"] != len(prompts):
        raise RuntimeError(f"only {counted['handoffs']} of {len(prompts)} prompts were handed off")
    moved = counted[f"handoff_bytes_{LOCAL_TRANSPORT}"] // len(prompts)
    return moved, median(answer.timings.handoff_ms for answer in answers) / 1000


def _transformers_requests_per_second(report: Report, size: Size) -> float:
    folder = generated_model(report.scratch, size)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=machine.DTYPE)
    model.to(machine.DEVICE)

    def generate(requests: list[Request]) -> None:
        longest = max(len(request.prompt) for request in requests)
        tokens = max(request.new_tokens for request in requests)
        padded = [[0] * (longest - len(request.prompt)) + request.prompt for request in requests]
        ids = torch.tensor(padded, device=machine.DEVICE)
        model.generate(ids, attention_mask=ids != 0, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0).cpu()

    warm_up, *rounds = make_rounds(size)
    generate(warm_up)
    began = time.perf_counter()
    for requests in rounds:
        generate(requests)
    return len(rounds) * size.clients / (time.perf_counter() - began)
