"""Sets the cluster up, runs traffic and faults side by side, and gives the verdict."""

import asyncio
import itertools
import secrets
import time
from collections import Counter
from contextlib import ExitStack
from typing import Any

import psutil

from foretype.bench.runner import console
from foretype.bench.workloads import Workloads
from foretype.protocol.status import WorkerStatus
from foretype.stack.stack import Stack
from foretype.startup.service import until
from foretype_studies.chaos.crowd import run_crowd
from foretype_studies.chaos.faults import SERVICES, WORKERS, Faults
from foretype_studies.chaos.namespaces import Host, private_network
from foretype_studies.chaos.traffic import BAD, GOOD, TENANTS, Gateway, Traffic
from foretype_studies.private_stack import private_stack

_CLIENTS = 8
_CALM_S = 1.0  # between faults
_SETTLING_S = 20.0
_SETTINGS = {
    "kv_cache_tokens": 1024,  # a small pool, so that blocks are evicted and reused
    "type_through_mb": 0,  # so that every answer comes from the workers
    "direct_tail_tokens": 16,
    "backend": "cpu",
    "recovery_s": 60,
    "handoff_lease_s": 3600,  # so that an offer which is never released shows as a leak
}


def run_chaos(
    model: str,
    workloads: Workloads,
    requests: int,
    faults: int,
    streams: int,
    seed: int,
    namespaces: bool,
    partitions: int,
) -> dict[str, Any]:
    with ExitStack() as cleanup:
        address, hosts = cleanup.enter_context(private_network(4)) if namespaces else ("127.0.0.1", [])
        apart = {"transport": "tcp", "redis_password": secrets.token_hex(16)} if namespaces else {}
        stack = cleanup.enter_context(
            private_stack(TENANTS, address, model=model, partitions=partitions, **_SETTINGS, **apart)
        )
        gateways = [Gateway(stack.group.reserve_port()) for _ in range(2)]
        for gateway in gateways:
            stack.spawn("gateway", grpc_port=gateway.port, http_port=stack.group.reserve_port())
            stack.spawn("scheduler")
        for service, host in itertools.zip_longest(2 * WORKERS, hosts):
            stack.spawn(service, host.wrapper if host else (), handoff_host=host.address if host else None)
        stack.wait_until_joined()
        traffic = Traffic(gateways, workloads, seed)
        report = asyncio.run(_disturb(stack, traffic, gateways, hosts, requests, faults, seed))
        report["left_behind"] = _left_behind(stack)
    report["crowd"] = run_crowd(model, streams, seed) if streams else {}
    tallies = [report["requests"], *report["crowd"].values()]
    had_bad_outcome = any(tally.get(outcome) for tally in tallies for outcome in BAD)
    report["passed"] = not had_bad_outcome and not report["left_behind"]
    return report


async def _disturb(
    stack: Stack, traffic: Traffic, gateways: list[Gateway], hosts: list[Host], requests: int, count: int, seed: int
) -> dict[str, Any]:
    for gateway in gateways:
        await gateway.connect()
    await traffic.learn_answers()
    faults = Faults(stack, traffic, gateways[0], hosts, seed)
    stop = asyncio.Event()
    done: Counter[str] = Counter()
    clients = asyncio.gather(*(traffic.keep_asking(stop) for _ in range(_CLIENTS)))
    memory = []
    for name, inflict in itertools.islice(faults.endless(), count):
        await asyncio.sleep(_CALM_S)
        done[name] += 1
        console.print(f"Fault {done.total()} of {count}, after {traffic.outcomes.total()} requests: {name}")
        await inflict()
        await faults.wait_for_recovery()
        memory.append(await asyncio.to_thread(_megabytes, stack))
    await until(lambda: traffic.outcomes.total() >= requests or clients.done())
    stop.set()
    await clients
    memory.append(await asyncio.to_thread(_megabytes, stack))
    thirds = [memory[len(memory) // 3], memory[2 * len(memory) // 3], memory[-1]]
    return {
        "requests": {outcome: traffic.outcomes[outcome] for outcome in (*GOOD, *BAD)},
        "of_those_on_editing_streams": traffic.on_editing_streams,
        "complaints": traffic.complaints,
        "faults": dict(done),
        "longest_pause_after_a_workers_kill_s": round(traffic.longest_pause_s, 2),
        "megabytes_after_each_third": {service: [each[service] for each in thirds] for service in SERVICES},
    }


def _megabytes(stack: Stack) -> dict[str, int]:
    """The resident memory of each service's second process, which is never killed."""
    megabytes = {}
    for service in SERVICES:
        _, spare = stack.children(service)
        megabytes[service] = psutil.Process(spare.process.pid).memory_info().rss >> 20
    return megabytes


def _left_behind(stack: Stack) -> dict[str, int]:
    deadline = time.monotonic() + _SETTLING_S
    while True:
        time.sleep(0.5)
        snapshot = stack.snapshot()
        cluster = snapshot.cluster
        workers = cluster.statuses(WorkerStatus).values()
        left = {
            "blocks": sum(status.kv_blocks_in_use for status in workers),
            "sequences": sum(status.open_requests for status in cluster.members.values()),
            "entries": sum(snapshot.queues.values()) + snapshot.unread,
        }
        if not any(left.values()) or time.monotonic() > deadline:
            return {name: count for name, count in left.items() if count}
