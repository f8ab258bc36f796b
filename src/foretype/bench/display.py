"""Results as a table and as a plot."""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from foretype.bench import comparison_display
from foretype.bench.results import Point, Results, Series
from foretype.protocol.errors import StartupError

_COLUMNS = {
    "editors": "Editors",
    "offered_per_s": "Offered /s",
    "requests_per_s": "Answered /s",
    "in_time_share": "In time",
    "saved_in_time": "Saved in time",
    "saved_without_deadline": "With no deadline",
    "saved_kept": "Kept",
    "whole_window": "Whole window",
    "first_p50_ms": "First p50 ms",
    "total_p50_ms": "Total p50 ms",
    "total_p95_ms": "Total p95 ms",
    "prompt_tokens": "Prompt tokens",
    "computed_tokens": "Computed",
    "nothing_computed": "None computed",
    "line_exact": "Line exact",
    "cancelled": "Cancelled",
    "refused": "Refused",
    "failed": "Failed",
}
_PANELS_A_ROW = 3


def show(results: Results) -> None:
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 240)
    rows = [(series.target, point) for series in results.series for point in series.points]
    columns = [name for name in _COLUMNS if any(getattr(point, name) for _, point in rows)]
    table = Table(box=None, padding=(0, 1, 0, 0))
    table.add_column("Target", no_wrap=True)
    for name in columns:
        table.add_column(_COLUMNS[name], justify="right")
    for target, point in rows:
        table.add_row(
            Text(target), *("-" if (value := getattr(point, name)) is None else f"{value:g}" for name in columns)
        )
    console.print(results.workload, style="bold")
    if rows:
        console.print(table)
    compared = [series for series in results.series if series.usefulness]
    if compared:
        console.print(*comparison_display.tables(compared))
    for series in results.series:
        if served_by := sorted({name for point in series.points for name in point.served_by}):
            console.print(f"{series.target} was served by {' and '.join(served_by)}")
        if series.saturation_per_s is not None:
            met = f"up to {series.within_slo_per_s:g} a second" if series.within_slo_per_s else "at no rate tried"
            console.print(
                f"{series.target} saturates at {series.saturation_per_s:g} a second, and meets the SLO {met}."
            )
        if series.editors_held is not None:
            console.print(f"Editors that {series.target} holds within the SLO: {series.editors_held}")
        if series.editors_saving is not None:
            kept = f"{results.options['saved_share']:.0%} of the keystrokes saved"
            console.print(f"Editors for which {series.target} keeps {kept}: {series.editors_saving}")
        if failure := next((point.first_failure for point in series.points if point.first_failure), None):
            console.print(f"{series.target} failed a request: {failure}")
    for name, value in results.figures.items():
        console.print(f"{name}: {value}", soft_wrap=True)


def plot(files: list[Results], path: Path) -> None:
    from matplotlib import rc_context

    every_series = [series for results in files for series in results.series]
    if not every_series:
        raise StartupError("these results hold nothing to plot")
    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 10}
    with rc_context(style):  # type: ignore[arg-type]
        if all(series.usefulness for series in every_series):
            figure = comparison_display.figure(files[0].workload, every_series)
        else:
            figure = _figure_of_rates(files)
        try:
            figure.savefig(path, dpi=110)
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot write {path}: {error}") from None


def _figure_of_rates(files: list[Results]) -> Any:
    """A panel for each workload, with its targets side by side: curves for a sweep, or else bars of medians."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, list[Series]]] = defaultdict(lambda: defaultdict(list))
    for results in files:
        for series in results.series:
            panels[results.workload][series.target].append(series)
    names = list(dict.fromkeys(name for targets in panels.values() for name in targets))
    across, down = min(len(panels), _PANELS_A_ROW), -(-len(panels) // _PANELS_A_ROW)
    curves = {title for title, targets in panels.items() if any(each[0].saturation_per_s for each in targets.values())}
    height = 4.2 if curves else 1.1 + 0.35 * max(map(len, panels.values()))
    figure = Figure((max(4.4 * across, 6.4), height * down), layout="constrained")
    for number, (title, targets) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, number, title=title)
        points = {name: [point for series in each for point in series.points] for name, each in targets.items()}
        (_curves if title in curves else _bars)(axes, points, [f"C{names.index(name)}" for name in points])
    return figure


def _bars(axes: Any, targets: dict[str, list[Point]], colours: list[str]) -> None:
    rates = [median(point.requests_per_s for point in points) for points in targets.values()]
    axes.bar_label(axes.barh(list(targets), rates, color=colours), fmt="%.3g", padding=3)
    axes.set(xlabel="Requests answered a second", xmargin=0.15)
    axes.invert_yaxis()


def _curves(axes: Any, targets: dict[str, list[Point]], colours: list[str]) -> None:
    from matplotlib.ticker import LogLocator

    for (name, points), colour in zip(targets.items(), colours, strict=True):
        points = sorted((point for point in points if point.answered), key=lambda point: point.offered_per_s or 0)
        rates, latencies = [point.requests_per_s for point in points], [point.total_p95_ms for point in points]
        axes.plot(rates, latencies, "o-", color=colour, label=name)
    axes.set(xlabel="Requests answered a second", ylabel="95th percentile of latency, ms", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
