"""What each idea is worth: the same workloads, on a fresh stack with that idea switched off."""

import asyncio
from collections.abc import Callable
from typing import Any

from foretype.bench.results import Results, Series, summarize
from foretype.bench.runner import run_plan
from foretype.bench.targets import Target
from foretype.bench.workloads import Plan, Workloads
from foretype_studies.private_stack import key_of, serving_stack

VARIANTS: dict[str, dict[str, Any]] = {
    "everything on": {},
    "one at a time": {"max_running": 1},
    "static batches": {"batching": "static"},
    "no prefix cache": {"prefix_cache": False},
    "no prefill worker": {"prefill": 0},
    "always through prefill": {"disaggregation": "always"},
    "no drafts": {"speculate": False},
    "no type-through": {"type_through_mb": 0},
}


def measure(model: str, workloads: Callable[[str], Workloads], scale: float) -> Results:
    def scaled(count: int) -> int:
        return max(round(count * scale), 1)

    plans: dict[str, Plan] = {
        "single": workloads("single").unrelated(1, scaled(8), 256, 32),
        "cold": workloads("cold").unrelated(16, scaled(32), 256, 32),
        "typing": workloads("typing").typing(8, scaled(24), 512, 0),
    }
    series = []
    for variant, settings in VARIANTS.items():
        with serving_stack(model=model, **settings) as stack:
            for name, plan in plans.items():
                target = Target(f"{name}, {variant}", f"http://127.0.0.1:{stack.settings.http_port}", key_of(0))
                series.append(Series(target.name, [summarize(asyncio.run(run_plan(target, plan)), 0)]))
    return Results(
        workload="Ablation", options={"scale": scale}, series=sorted(series, key=lambda each: each.target[0])
    )
