"""The timed load, and the cluster that serves it: two workers on the first card."""

import asyncio
import random
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from foretype.client import AsyncClient
from gpu_check.cluster import API_KEY, LOCAL_TRANSPORT, Cluster, Placement, running_cluster
from gpu_check.model import generated_model
from gpu_check.report import Report
from gpu_check.sizes import WORKER_SHARE, Size


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def random_prompt(chance: random.Random, size: Size, tokens: int) -> list[int]:
    return chance.choices(range(1, size.vocabulary), k=tokens)  # 0 is transformers' padding


def make_rounds(size: Size) -> list[list[Request]]:
    """Each has one request for each client. The first is for warming up."""
    chance = random.Random(0)

    def request() -> Request:
        return Request(random_prompt(chance, size, chance.choice(size.prompt_tokens)), chance.choice(size.new_tokens))

    return [[request() for _ in range(size.clients)] for _ in range(1 + size.requests_each)]


def timed_cluster(
    report: Report, size: Size, variables: Mapping[str, str], model: Path | None = None, **settings: Any
) -> AbstractContextManager[Cluster]:
    # Random weights repeat themselves, which drafts would turn into a gain that real text does not give.
    settings |= {"transport": LOCAL_TRANSPORT, "speculate": bool(model), "log_level": "warning"}
    model = model or generated_model(report.scratch, size)
    if not report.small:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(0)
        settings["gpu_memory_fraction"] = WORKER_SHARE * free / total
    placement = Placement(0, variables)
    return running_cluster(model, size, placement, placement, **settings)


def measure_requests_per_second(report: Report, cluster: Cluster, size: Size) -> float:
    warm_up, *rounds = make_rounds(size)
    cluster.check_back_ends(report)
    asyncio.run(_serve(cluster.address, [warm_up]))
    seconds = asyncio.run(_serve(cluster.address, rounds))
    counters = cluster.decode_counters()
    text = f"{counters['handoffs']} succeeded and {counters['handoffs_failed']} failed"
    report.check("hand-offs", counters["handoffs"] > 0 and not counters["handoffs_failed"], text)
    return len(rounds) * size.clients / seconds


async def _serve(address: str, rounds: list[list[Request]]) -> float:
    """The seconds until all are answered. Each client sends its next request when it has its last answer."""
    async with AsyncClient(address, API_KEY) as client:

        async def keep_asking(requests: tuple[Request, ...]) -> None:
            for request in requests:
                await client.complete(request.prompt, max_tokens=request.new_tokens, ignore_eos=True)

        began = time.perf_counter()
        await asyncio.gather(*map(keep_asking, zip(*rounds, strict=True)))
        return time.perf_counter() - began
