"""What real gateways, schedulers and Redis can each carry, with simulated workers behind them.

A process can use one core, so the figures are of each service's own processor time. They also hold on a machine where
the services share cores with the load generator.
"""

import asyncio
import math
import os
import random
import secrets
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import uvloop

from foretype.bench.editing import Editing
from foretype.bench.plugins import PLUGINS
from foretype.bench.results import Results
from foretype.bench.runner import Outcome, console, run_plan
from foretype.bench.targets import Target
from foretype.bench.workloads import Plan, Workloads
from foretype.broker.seats import partitions_of_seat
from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.stack.stack import Stack
from foretype.startup.service import freeze_heap, until
from foretype.text.vocabulary import Vocabulary
from foretype_studies.private_stack import key_of, private_stack
from foretype_studies.processor_time import tree_seconds
from foretype_studies.redis_cluster import start_redis_cluster
from foretype_studies.simulated_gateway import SimulatedGateway
from foretype_studies.simulated_workers import SLOTS, STEPS, TOKENS_A_STEP, SimulatedWorker

PROMPT_TOKENS = 3500
_EDITORS = 16
_STEP_S = 0.01
_GATEWAYS = 4
_LONG_BACKLOG = 10_000
_BACKLOG_WORKERS = 64
_PATIENCE_S = 120


def measure(
    model: str,
    workloads: Callable[[str], Workloads],
    seconds: float,
    rate: float,
    workers: int,
    partitions: list[int],
    is_quiet: bool,
    processes: int | None,
) -> Results:
    figures = measure_gateway(model, workloads, seconds, processes)
    figures["busiest_microseconds_a_request"] = {
        f"{count} partitions": measure_partitions(model, count, max(partitions), rate, workers, seconds, is_quiet)
        for count in partitions
    }
    costs = {}
    for queued in (100, _LONG_BACKLOG):
        console.print(f"The scheduler, with {queued} queued ...")
        with private_stack(model=model, max_queue=2 * queued + 1000, max_queue_wait_s=3600, lease_s=10) as stack:
            stack.spawn("scheduler")
            stack.wait_until_joined()
            costs[f"{queued} queued"] = uvloop.run(_cost_with_backlog(stack, queued, rate, seconds))
    figures["scheduler_microseconds_a_request"] = costs
    options = {"seconds": seconds, "rate": rate, "workers": workers, "processes": processes}
    return Results(workload="Capacity, with SIMULATED workers", options=options, figures=figures)


def measure_gateway(
    model: str, workloads: Callable[[str], Workloads], seconds: float, processes: int | None
) -> dict[str, Any]:
    """Over gRPC, HTTP and the editing stream, each on a new stack."""
    figures: dict[str, Any] = {}
    carried = {}
    windows, changes = (edits_plan(workloads("capacity"), seconds, on_stream) for on_stream in (False, True))
    if processes:  # a connection stays with one process
        windows, changes = map(_on_separate_connections, (windows, changes))
    for name, scheme, plan in (("grpc", "grpc", windows), ("http", "http", windows), ("stream", "grpc", changes)):
        with private_stack(model=model, type_through_mb=0, lease_s=10, processes=processes or 1) as stack:
            stack.spawn("gateway")
            stack.spawn("scheduler")
            stack.wait_until_joined()
            per_core, carried[name] = uvloop.run(_whole_path(stack, scheme, plan))
        figures[f"requests_per_core_second_over_{name}"] = per_core
    return figures | {"requests_a_second_carried": carried}


def measure_partitions(
    model: str, partitions: int, nodes: int, rate: float, workers: int, seconds: float, is_quiet: bool
) -> dict[str, int]:
    """The busiest scheduler's and Redis's time for each request of the whole load.

    Each partition has a scheduler of its own. Several `nodes` are a Redis Cluster.
    """
    console.print(f"{partitions} partitions, with {workers} simulated workers and {rate:g} requests a second ...")
    with private_stack(model=model, partitions=partitions, lease_s=2 if is_quiet else 10) as stack:
        if nodes > 1:
            stack.group.children.pop().kill()  # the single Redis
            password = secrets.token_hex(24)
            first, *_ = uvloop.run(start_redis_cluster(stack.group, password, primaries=nodes))
            stack.settings.redis_url = f"redis://:{password}@127.0.0.1:{first.port}"
        for _ in range(partitions):
            stack.spawn("scheduler")
        stack.wait_until_joined()
        load = _cost_at_rate(stack, rate, workers, seconds)
        return _run_at_low_priority(load) if is_quiet else uvloop.run(load)


def _run_at_low_priority(load: Coroutine[Any, Any, dict[str, int]]) -> dict[str, int]:
    """A service with a core of its own never waits for the load generator, and so gets no batches out of that.

    It takes a thread, as only root may raise a priority again and later processes would inherit it.
    """
    result: Future[dict[str, int]] = Future()

    def run() -> None:
        try:
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
            result.set_result(uvloop.run(load))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result()


def edits_plan(workloads: Workloads, seconds: float, on_stream: bool) -> Plan:
    """The text before the cursor after each edit: in llama.vim's window, or all of it on the editing stream.

    With no stop, every request goes all the way and has the same answer.
    """
    plugin = PLUGINS["llama.vim"]
    if on_stream:
        # Choosing llama.vim's other files uses up random numbers. Without that, the editors would get other texts.
        plugin = replace(PLUGINS["stream"], other_files=plugin.other_files)
    plan = Editing(workloads, plugin, None, "capacity").waiting(_EDITORS, max(round(8 * seconds), 1))
    clients = [
        [replace(ask, max_tokens=STEPS * TOKENS_A_STEP, rest_of_line=None) for ask in each] for each in plan.clients
    ]
    return Plan(clients)


def _on_separate_connections(plan: Plan) -> Plan:
    return Plan([[replace(ask, connection=editor) for ask in asks] for editor, asks in enumerate(plan.clients)])


async def _whole_path(stack: Stack, scheme: str, plan: Plan) -> tuple[dict[str, int], int]:
    """Each service's requests for a second of its processor time, and the requests that were answered in a second."""
    port = stack.settings.grpc_port if scheme == "grpc" else stack.settings.http_port
    extra = {"token_healing": False, "workspace": False}  # simulated workers give the same token, whatever is asked
    target = Target(scheme, f"{scheme}://127.0.0.1:{port}", key_of(0), extra=extra)
    outcomes: list[Outcome] = []

    async def run() -> int:
        outcomes.extend(await run_plan(target, plan))
        if failed := [outcome.text for outcome in outcomes if outcome.status != "answered"]:
            raise StartupError(f"{len(failed)} requests failed, so there is no figure: {failed[0]}")
        return len(outcomes)

    async with _workers(stack, 8, _STEP_S):
        costs = await _seconds_a_request(stack, run)
    carried = len(outcomes) / max(outcome.ended for outcome in outcomes)
    return {name: round(1 / seconds) for name, seconds in costs.items()}, round(carried)


async def _cost_at_rate(stack: Stack, rate: float, workers: int, seconds: float) -> dict[str, int]:
    editors = math.ceil(rate / _GATEWAYS)  # a person who types makes about a request a second
    gateways = [_gateway(stack, editors, PROMPT_TOKENS, seed) for seed in range(_GATEWAYS)]

    warm_up_s = min(seconds, 10)

    async def keep_typing() -> None:
        """At random times, whether or not earlier requests have been answered."""
        clock, chance = asyncio.get_running_loop().time, random.Random(0)
        began = due = clock()
        while True:
            # The rate rises gradually, or all editors would open their files at once, and swamp the prefill workers.
            due += chance.expovariate(rate * min(0.1 + 1.5 * (due - began) / warm_up_s, 1))
            if due > clock():
                await asyncio.sleep(due - clock())
            chance.choice(gateways).type_key()

    async with _workers(stack, workers, _STEP_S), _running(gateway.links.run() for gateway in gateways):
        await until(lambda: all(gateway.is_ready for gateway in gateways))
        freeze_heap()
        async with _running([keep_typing()]):
            await asyncio.sleep(warm_up_s)
            costs = await _seconds_a_request(stack, lambda: _count_answers(gateways, seconds))
    return {name: round(1e6 * cost) for name, cost in costs.items()}


async def _cost_with_backlog(stack: Stack, queued: int, rate: float, seconds: float) -> int:
    """The prompts are short, so that the whole backlog fits into the private Redis."""
    slots = (_BACKLOG_WORKERS - _BACKLOG_WORKERS // 4) * SLOTS
    gateway = _gateway(stack, math.ceil(rate), 512, 0)
    gateway.on_answer = gateway.submit
    async with _workers(stack, _BACKLOG_WORKERS, step_s=slots / STEPS / rate), _running([gateway.links.run()]):
        await until(lambda: gateway.is_ready)
        for count in range(queued + slots):
            gateway.submit()
            if count % 100 == 0:
                await asyncio.sleep(0.01)
        await asyncio.sleep(min(seconds, 3))  # until the scheduler has read them all, and the caches have filled
        cost = await _seconds_a_request(stack, lambda: _count_answers([gateway], seconds))
    return round(1e6 * cost["scheduler"])


def _gateway(stack: Stack, editors: int, prompt_tokens: int, seed: int) -> SimulatedGateway:
    return SimulatedGateway(stack.settings, parse_model(stack.settings.model).name, editors, prompt_tokens, seed)


async def _count_answers(gateways: list[SimulatedGateway], seconds: float) -> int:
    def answered() -> int:
        return sum(gateway.answered for gateway in gateways)

    before = answered()
    await asyncio.sleep(seconds)
    with suppress(TimeoutError):  # on a busy machine, a short run may end before its first answer
        await asyncio.wait_for(until(lambda: answered() > before), _PATIENCE_S)
    if any(gateway.refused for gateway in gateways) or answered() == before:
        raise StartupError("the simulated cluster fell behind on this machine, so there is no figure; lower --rate")
    return answered() - before


async def _seconds_a_request(stack: Stack, run: Callable[[], Awaitable[int]]) -> dict[str, float]:
    """For each kind of service, the processor time of the busiest one, with all its processes."""
    children = stack.group.children
    before = [tree_seconds(child.process.pid) for child in children]
    requests = await run()
    busiest: dict[str, float] = {}
    for child, earlier in zip(children, before, strict=True):
        busiest[child.name] = max(busiest.get(child.name, 0), tree_seconds(child.process.pid) - earlier)
    return {name: seconds / requests for name, seconds in busiest.items()}


@asynccontextmanager
async def _workers(stack: Stack, count: int, step_s: float) -> AsyncIterator[None]:
    """A quarter of them prefill."""
    settings = stack.settings
    spec = parse_model(settings.model)
    checkpoint = Checkpoint(spec.source, spec.revision)
    word = next(
        token for token, piece in enumerate(Vocabulary(checkpoint).pieces) if piece[1:].isalpha() and piece.isascii()
    )
    roles = [Role.PREFILL] * (count // 4) + [Role.DECODE] * (count - count // 4)
    tokenizer = checkpoint.tokenizer_fingerprint
    workers = [SimulatedWorker(settings, role, spec.name, tokenizer, word, step_s) for role in roles]

    def has_settled(worker: SimulatedWorker) -> bool:
        served = len(partitions_of_seat(0, roles.count(worker.role), settings.partitions))
        return sum(link.connected for link in worker.links) == served

    async with _running(worker.serve() for worker in workers):
        # The first to come serve more partitions than they will once they know of the others.
        await until(lambda: all(map(has_settled, workers)))
        await asyncio.sleep(1)  # until the schedulers have heard
        yield


@asynccontextmanager
async def _running(coroutines: Iterable[Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
