"""What one real gateway, scheduler and Redis can each carry, with simulated workers behind them.

Each is one thread, so its limit is one core: the figure is requests for each second of its own processor time.
That holds on a machine where they have to share cores with the load generator, too.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import psutil
import uvloop

from foretype.bench.results import Results
from foretype.bench.runner import console, run_plan
from foretype.bench.studies.simulated import SLOTS, STEPS, TOKENS_A_STEP, SimulatedGateway, SimulatedWorker
from foretype.bench.targets import Target
from foretype.bench.workloads import Ask, Plan, Workloads
from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Role
from foretype.stack.private import key_of, private_stack
from foretype.stack.stack import Stack
from foretype.startup.service import until
from foretype.text.vocabulary import Vocabulary

_SCHEDULER_RATE = 500  # requests a second that the simulated workers finish, however many they are
_SCALES = ((4, 100), (64, 100), (4, 10_000), (64, 10_000))  # workers, queued
_PATIENCE_S = 120


def measure(model: str, workloads: Callable[[str], Workloads], seconds: float) -> Results:
    typing = workloads("capacity").typing(64, max(round(6 * seconds), 1), 512, 0)
    # Without stops or type-through, so that every request goes all the way and has the same answer.
    plan = Plan([[Ask(ask.prompt, STEPS * TOKENS_A_STEP) for ask in asks] for asks in typing.clients])
    figures: dict[str, object] = {}
    for protocol in ("grpc", "http"):
        with private_stack(model=model, type_through_mb=0, lease_s=10) as stack:
            stack.spawn("gateway")
            stack.spawn("scheduler")
            stack.wait_until_joined()
            figures[f"requests_per_core_second_over_{protocol}"] = uvloop.run(_whole_path(stack, protocol, plan))
    costs = {}
    for workers, queued in _SCALES:
        console.print(f"The scheduler, with {workers} simulated workers and {queued} queued ...")
        with private_stack(model=model, max_queue=2 * queued + 1000, max_queue_wait_s=3600, lease_s=10) as stack:
            stack.spawn("scheduler")
            stack.wait_until_joined()
            costs[f"{workers} workers, {queued} queued"] = uvloop.run(_scheduler_cost(stack, workers, queued, seconds))
    figures["scheduler_microseconds_a_request"] = costs
    return Results(workload="Capacity, with SIMULATED workers", options={"seconds": seconds}, figures=figures)


async def _whole_path(stack: Stack, protocol: str, plan: Plan) -> dict[str, int]:
    port = stack.settings.grpc_port if protocol == "grpc" else stack.settings.http_port
    target = Target(protocol, f"{protocol}://127.0.0.1:{port}", key_of(0), extra={"token_healing": False})

    async def run() -> int:
        outcomes = await run_plan(target, plan)
        if failed := [outcome.text for outcome in outcomes if outcome.status != "answered"]:
            raise StartupError(f"{len(failed)} requests failed, so there is no figure: {failed[0]}")
        return len(outcomes)

    async with _workers(stack, 8, step_s=0.01):
        return {name: round(1 / seconds) for name, seconds in (await _seconds_a_request(stack, run)).items()}


async def _scheduler_cost(stack: Stack, workers: int, queued: int, seconds: float) -> int:
    slots = (workers - workers // 4) * SLOTS
    gateway = SimulatedGateway(stack.settings, parse_model(stack.settings.model).name)

    async def run() -> int:
        before = gateway.answered
        await asyncio.sleep(seconds)
        with suppress(TimeoutError):  # on a busy machine, a short run may end before its first answer
            await asyncio.wait_for(until(lambda: gateway.answered > before), _PATIENCE_S)
        if gateway.refused or gateway.answered == before:
            raise StartupError("the simulated cluster fell behind on this machine, so there is no figure")
        return gateway.answered - before

    async with _workers(stack, workers, step_s=slots / STEPS / _SCHEDULER_RATE):
        membership = asyncio.create_task(gateway.link.run())
        await until(lambda: gateway.leader)
        for count in range(queued + slots):
            gateway.submit()
            if count % 100 == 0:
                await asyncio.sleep(0.01)
        await asyncio.sleep(min(seconds, 3))  # until the scheduler has read them all, and the caches have filled
        cost = await _seconds_a_request(stack, run)
        membership.cancel()
        await asyncio.wait([membership])
    return round(1e6 * cost["scheduler"])


async def _seconds_a_request(stack: Stack, run: Callable[[], Awaitable[int]]) -> dict[str, float]:
    processes = {child.name: psutil.Process(child.process.pid) for child in stack.group.children}
    before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    requests = await run()
    return {name: max(sum(each.cpu_times()[:2]) - before[name], 0.01) / requests for name, each in processes.items()}


@asynccontextmanager
async def _workers(stack: Stack, count: int, step_s: float) -> AsyncIterator[None]:
    """A quarter of them prefill."""
    spec = parse_model(stack.settings.model)
    checkpoint = Checkpoint(spec.source, spec.revision)
    word = next(
        token for token, piece in enumerate(Vocabulary(checkpoint).pieces) if piece[1:].isalpha() and piece.isascii()
    )
    roles = [Role.PREFILL] * (count // 4) + [Role.DECODE] * (count - count // 4)
    workers = [
        SimulatedWorker(stack.settings, role, spec.name, checkpoint.tokenizer_fingerprint, word, step_s)
        for role in roles
    ]
    tasks = [asyncio.create_task(worker.link.run(worker.keep_stepping)) for worker in workers]
    try:
        await until(lambda: all(worker.link.connected for worker in workers))
        await asyncio.sleep(0.6)
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
