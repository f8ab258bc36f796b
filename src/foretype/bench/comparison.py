"""Replays the same edits against several servers or settings."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from foretype.bench.results import Series, summarize
from foretype.bench.runner import run_plan
from foretype.bench.targets import Target
from foretype.bench.usefulness import estimate, tally_blocks
from foretype.bench.workloads import Plan
from foretype.protocol.errors import StartupError


def candidates(targets: Sequence[Target], settings: Sequence[dict[str, Any]]) -> list[Target]:
    """Each target with each setting."""

    def with_setting(target: Target, fields: dict[str, Any]) -> Target:
        label = ", ".join(f"{name}={value}" for name, value in fields.items()) or "defaults"
        name = label if len(targets) == 1 else f"{target.name}: {label}"
        extra = target.extra | fields
        return replace(target, name=name, model=str(extra.pop("model", target.model)), extra=extra)

    found = [with_setting(target, fields) for target in targets for fields in settings] or list(targets)
    if len(found) < 2:
        raise StartupError("there is nothing to compare; give two URLs in --target, or --setting twice")
    return found


def compare(targets: Sequence[Target], plan: Plan, slo_s: float) -> list[Series]:
    # With a salt of its own, a run cannot be answered from what the one before left in the same server's cache.
    salted = [replace(target, extra={"cache_salt": secrets.token_hex(8)} | target.extra) for target in targets]
    runs = [asyncio.run(run_plan(target, plan)) for target in salted]
    estimates = estimate([tally_blocks(plan, outcomes) for outcomes in runs])
    return [
        Series(target.name, [summarize(outcomes, slo_s)], usefulness=own, against_first=ratios)
        for target, outcomes, (own, ratios) in zip(targets, runs, estimates, strict=True)
    ]
