"""How much an editor's suggestions would have helped, and how sure one can be of that and of a difference."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from foretype.bench.results import Estimate, percentile_ms
from foretype.bench.runner import Outcome
from foretype.bench.workloads import Plan

_BLOCK_EDITS = 20  # edits in a row are far from independent, so they are resampled together
_RESAMPLES = 1000
_TAIL = 0.025  # left out at each end, for an interval of 95%

Figures = dict[str, float]


@dataclass
class Tally:
    requests: int = 0
    shown: int = 0
    right: int = 0  # of those, the suggestions that were then typed in full
    typed: int = 0  # characters typed by hand
    saved: int = 0  # keystrokes, had every right suggestion been taken with one key
    seconds: list[float] = field(default_factory=list)


def tally_blocks(plan: Plan, outcomes: Iterable[Outcome], within_s: float = math.inf) -> list[Tally]:
    """In the plan's order, so that two runs of one plan can be paired. A later answer than `within_s` is not shown."""
    by_ask = {id(outcome.ask): outcome for outcome in outcomes}
    blocks: list[Tally] = []
    for asks in plan.clients:
        covered = 0  # edits that a suggestion has saved already
        for number, ask in enumerate(asks):
            assert ask.edit
            if number % _BLOCK_EDITS == 0:
                blocks.append(Tally())
            tally, outcome = blocks[-1], by_ask[id(ask)]
            tally.requests += 1
            tally.typed += ask.edit.typed + ask.edit.unasked_keystrokes
            covered -= max(ask.edit.typed, 1) + ask.edit.unasked_edits
            if outcome.status != "answered":
                continue
            tally.seconds.append(outcome.seconds)
            text = outcome.text.removesuffix(ask.edit.after_cursor)  # plug-ins drop a repeat of the line's end
            if not text.strip() or outcome.seconds > within_s:
                continue
            tally.shown += 1
            if ask.edit.typed_next.startswith(text):
                tally.right += 1
                if covered <= 0:
                    tally.saved += len(text) - 1
                    covered = len(text)
    return blocks


def saved_share(blocks: Sequence[Tally]) -> float:
    """Of the characters typed."""
    return sum(block.saved for block in blocks) / max(sum(block.typed for block in blocks), 1)


def estimate(runs: Sequence[Sequence[Tally]]) -> list[tuple[dict[str, Estimate], dict[str, Estimate]]]:
    """For each run, its figures, and their ratios to the first run's. All runs are resampled alike."""
    chance, count = random.Random(0), len(runs[0])
    draws = [list(range(count)), *(chance.choices(range(count), k=count) for _ in range(_RESAMPLES))]
    figures = [[_figures([run[index] for index in draw]) for draw in draws] for run in runs]
    return [
        (_intervals(own), _intervals(list(map(_ratios, own, figures[0]))) if number else {})
        for number, own in enumerate(figures)
    ]


def _figures(blocks: Sequence[Tally]) -> Figures:
    def share(part: str, whole: str) -> float:
        return _ratio(*(sum(getattr(block, name) for block in blocks) for name in (part, whole)))

    seconds = sorted(each for block in blocks for each in block.seconds) or [math.nan]
    return {
        "shown": share("shown", "requests"),
        "right": share("right", "shown"),
        "saved": share("saved", "typed"),
        "mean_ms": 1000 * sum(seconds) / len(seconds),
        "p50_ms": percentile_ms(seconds, 0.5) or math.nan,
        "p95_ms": percentile_ms(seconds, 0.95) or math.nan,
    }


def _ratios(own: Figures, first: Figures) -> Figures:
    return {name: _ratio(value, first[name]) for name, value in own.items()}


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


def _intervals(draws: Sequence[Figures]) -> dict[str, Estimate]:
    """The first draw is the run itself. A figure that it lacks, such as a share of nothing, is left out."""
    estimates = {}
    for name, value in draws[0].items():
        if not math.isnan(value):
            values = sorted(draw[name] for draw in draws if not math.isnan(draw[name]))
            outside = int(_TAIL * len(values))
            estimates[name] = Estimate(*(round(each, 4) for each in (value, values[outside], values[-1 - outside])))
    return estimates
