"""How many editors a server holds: the most for which answers are in time, and the most that still save keystrokes."""

import dataclasses
import math
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from foretype.bench.results import Point, Series, summarize
from foretype.bench.runner import run_plan
from foretype.bench.targets import Target
from foretype.bench.usefulness import saved_share, tally_blocks
from foretype.bench.workloads import Plan

AIM_SHARE = 0.9  # of the time that an answer may take, that the server is told to aim for
_HOPELESS_SHARE = 0.5  # in time. Below it, the edits are not run again without a deadline.
_PRECISION = 4  # a search ends within a quarter of its answer
_MOST_STEPS = 24


async def measure_in_time(target: Target, plan: Plan, seconds: float) -> Point:
    """`plan` is a paced one."""
    slo_s = plan.patience_s
    aiming = dataclasses.replace(target, extra={"answer_within_ms": round(1000 * AIM_SHARE * slo_s)} | target.extra)
    outcomes = await run_plan(aiming, plan)
    saved = saved_share(tally_blocks(plan, outcomes, slo_s))
    return replace(summarize(outcomes, slo_s, len(outcomes) / seconds), saved_in_time=round(saved, 3))


async def measure_editors(target: Target, plan: Plan, seconds: float) -> Point:
    """The edits run in time, and then again with no deadline, to see what there was to be saved."""
    point = await measure_in_time(target, plan, seconds)
    if point.in_time_share < _HOPELESS_SHARE:
        return point
    waiting = Plan([[dataclasses.replace(ask, at=None) for ask in asks] for asks in plan.clients])
    unhurried = dataclasses.replace(target, extra=target.extra | {"answer_within_ms": 0})
    possible = saved_share(tally_blocks(waiting, await run_plan(unhurried, waiting)))
    kept = round((point.saved_in_time or 0) / possible, 3) if possible else 1
    return replace(point, saved_without_deadline=round(possible, 3), saved_kept=kept)


async def most_editors(
    name: str,
    measure: Callable[[int], Awaitable[Point]],
    first: int,
    share: float,
    kept_share: float,
    most: int | None = None,
) -> Series:
    """`share` of the answers must be in time, and `kept_share` of the keystrokes saved with no deadline must be kept.

    With a `kept_share` of 0, only the first is searched for.
    """
    points: dict[int, Point] = {}

    async def search(holds: Callable[[Point], bool]) -> int:
        """Doubles or halves their number, and then narrows in. It goes on from the runs that have been made."""
        while True:
            held = max((editors for editors, point in points.items() if holds(point)), default=0)
            too_many = min((editors for editors in points if editors > held), default=math.inf)
            if len(points) >= _MOST_STEPS or held == most or too_many - held <= max(held // _PRECISION, 1):
                return held
            editors = (2 * held or first) if too_many == math.inf else (held + int(too_many)) // 2
            editors = min(editors, most or editors)
            points[editors] = replace(await measure(editors), editors=editors)

    held = await search(lambda point: point.in_time_share >= share)
    saving = await search(lambda point: (point.saved_kept or 0) >= kept_share) if kept_share else None
    return Series(name, [points[editors] for editors in sorted(points)], editors_held=held, editors_saving=saving)
