"""What overload costs, and whom."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foretype.bench.results import Point, Results, Series, summarize
from foretype.bench.runner import run_plan
from foretype.bench.targets import Target
from foretype.bench.workloads import Ask, Plan, Workloads
from foretype_studies.private_stack import key_of, serving_stack

_SHAPE = (128, 8)  # tokens in and out
_LOADS = (0.5, 1, 1.5, 2, 3)  # times saturation
_DEADLINE_IN_REQUESTS = 10  # the deadline is the time that this many take at saturation
_FLOODERS = 64


def measure(model: str, workloads: Callable[[str], Workloads], seconds: float) -> Results:
    with serving_stack(2, model=model) as stack:
        target = Target("foretype", f"grpc://127.0.0.1:{stack.settings.grpc_port}", key_of(0))
        return asyncio.run(_measure(target, workloads, seconds))


async def _measure(target: Target, workloads: Callable[[str], Workloads], seconds: float) -> Results:
    fresh = workloads("overload")
    saturation = summarize(await run_plan(target, fresh.unrelated(16, 64, *_SHAPE)), 0).requests_per_s
    deadline_ms = max(round(1000 * _DEADLINE_IN_REQUESTS / saturation), 100)

    def arrivals(load: float, duration_s: float, times: Workloads = fresh, **fields: Any) -> list[list[Ask]]:
        plan = fresh.arriving(times.poisson(load * saturation, duration_s), *_SHAPE)
        return [[replace(ask, **fields)] for [ask] in plan.clients]

    async def run(plan: Plan, load: float) -> Point:
        return summarize(await run_plan(target, plan), deadline_ms / 1000, load * saturation)

    goodput = [await run(Plan(arrivals(load, seconds, deadline_ms=deadline_ms)), load) for load in _LOADS]

    bulk = fresh.unrelated(_FLOODERS, _FLOODERS * 4 + round(3 * saturation * seconds), 2 * _SHAPE[0], 32).clients
    flood = [[replace(ask, priority="batch") for ask in asks] for asks in bulk]
    # The same arrival times twice, with other prompts.
    alone = await run(Plan(arrivals(0.3, 3 * seconds, workloads("times"))), 0.3)
    flooded = await run(Plan(arrivals(0.3, 3 * seconds, workloads("times")), background=flood), 0.3)

    modest = arrivals(0.35, 2 * seconds, deadline_ms=2 * deadline_ms, api_key=key_of(1))
    outcomes = await run_plan(target, Plan(modest + arrivals(3, 2 * seconds, deadline_ms=2 * deadline_ms)))
    tenants = {
        name: summarize([each for each in outcomes if each.ask.api_key == key], deadline_ms / 500, load * saturation)
        for name, key, load in (("modest tenant", key_of(1), 0.35), ("flooding tenant", None, 3))
    }

    peak = max(point.in_time_per_s for point in goodput)
    return Results(
        workload="Overload",
        options={"seconds": seconds, "prompt_tokens": _SHAPE[0], "max_tokens": _SHAPE[1], "deadline_ms": deadline_ms},
        series=[
            Series("with deadlines", goodput),
            Series("interactive alone", [alone]),
            Series("interactive in a batch flood", [flooded]),
            *(Series(name, [point]) for name, point in tenants.items()),
        ],
        figures={
            "saturation_per_s": saturation,
            "in_time_per_s_by_load": {
                f"{load:g}x": each.in_time_per_s for load, each in zip(_LOADS, goodput, strict=True)
            },
            "in_time_at_3x_over_peak": round(goodput[-1].in_time_per_s / peak, 3) if peak else None,
            "interactive_p99_ms": {"alone": alone.total_p99_ms, "in a batch flood": flooded.total_p99_ms},
            "modest_tenants_share_in_time": tenants["modest tenant"].in_time_share,
        },
    )
