"""A comparison's figures, with their intervals, as tables and as a plot."""

from collections.abc import Callable, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from foretype.bench.results import Estimate, Series

_FIGURES = {
    "shown": "Shown, %",
    "right": "Right, % of shown",
    "saved": "Keystrokes saved, %",
    "p50_ms": "Median ms",
    "p95_ms": "p95 ms",
}


def tables(compared: Sequence[Series]) -> list[Table]:
    def own(series: Series, name: str) -> str:
        return _with_interval(_as_shown(series, name), 0 if name.endswith("_ms") else 1)

    def ratio(series: Series, name: str) -> str:
        return _with_interval(series.against_first.get(name), 2)

    ratios = {name: heading.partition(",")[0].removesuffix(" ms") for name, heading in _FIGURES.items()}
    return [
        _table("\nWith intervals of 95%", compared, _FIGURES, own),
        _table(f"\nAs multiples of {compared[0].target}, paired by edit", compared[1:], ratios, ratio),
    ]


def figure(title: str, compared: Sequence[Series]) -> Any:
    from matplotlib.figure import Figure

    drawn = Figure((14, 1.5 + 0.6 * len(compared)), layout="constrained")
    drawn.suptitle(f"{title}. The lines are intervals of 95%.", fontsize=10)
    panels = drawn.subplots(1, len(_FIGURES), sharey=True)
    for axes, (name, heading) in zip(panels, _FIGURES.items(), strict=True):
        axes.set_title(heading)
        for row, series in enumerate(compared):
            if estimate := _as_shown(series, name):
                axes.barh(row, estimate.value, color=f"C{row}", height=0.6)
                axes.plot([estimate.low, estimate.high], [row, row], "k|-")
    labels = ["\n".join([series.target, *series.points[0].served_by]) for series in compared]
    panels[0].set_yticks(range(len(compared)), labels, fontsize=8)
    panels[0].invert_yaxis()
    return drawn


def _table(title: str, rows: Sequence[Series], headings: dict[str, str], cell: Callable[[Series, str], str]) -> Table:
    table = Table("Target", title=Text(title, "bold"), title_justify="left", box=None, padding=(0, 2, 0, 0))
    for heading in headings.values():
        table.add_column(heading, justify="right")
    for series in rows:
        table.add_row(Text(series.target), *(cell(series, name) for name in headings))
    return table


def _as_shown(series: Series, name: str) -> Estimate | None:
    """Shares are shown in percent."""
    estimate = series.usefulness.get(name)
    if estimate is None or name.endswith("_ms"):
        return estimate
    return Estimate(100 * estimate.value, 100 * estimate.low, 100 * estimate.high)


def _with_interval(estimate: Estimate | None, digits: int) -> str:
    if estimate is None:
        return "-"
    return f"{estimate.value:.{digits}f} ({estimate.low:.{digits}f} to {estimate.high:.{digits}f})"
