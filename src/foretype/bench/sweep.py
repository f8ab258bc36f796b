"""Raises the load until the server falls behind, then narrows in on the highest that meets the objective."""

import math
from collections.abc import Awaitable, Callable

from foretype.bench.results import Point, Series

SLO_SHARE = 0.95  # of requests that must be answered in time
_GROWTH = 1.6
_KEEPS_UP = 0.85  # of the offered rate
_HOPELESS_SHARE = 0.5  # in time; a short run can miss the objective by chance, and must not end the sweep
_MOST_STEPS = 24
_REFINEMENTS = 2


async def sweep(name: str, measure: Callable[[float], Awaitable[Point]], first_rate: float) -> Series:
    points: dict[float, Point] = {}
    for step in range(_MOST_STEPS):
        rate = first_rate * _GROWTH**step
        point = points[rate] = await measure(rate)
        if point.requests_per_s < _KEEPS_UP * rate and point.in_time_share < _HOPELESS_SHARE:
            break
    for _ in range(_REFINEMENTS):
        met, missed = _boundary(points)
        if met and missed:
            rate = math.sqrt(met * missed)
            points[rate] = await measure(rate)
    saturation = max(point.requests_per_s for point in points.values())
    return Series(name, [points[rate] for rate in sorted(points)], saturation, round(_boundary(points)[0], 3))


def _boundary(points: dict[float, Point]) -> tuple[float, float]:
    """The highest rate that met the objective, and the next one tried. 0 for none."""
    met = max((rate for rate, point in points.items() if point.in_time_share >= SLO_SHARE), default=0.0)
    return met, min((rate for rate in points if rate > met), default=0.0)
