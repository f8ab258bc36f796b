"""What a benchmark measured, and the JSON file that keeps it."""

import os
import platform
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from foretype.bench.runner import Outcome
from foretype.protocol.errors import StartupError
from foretype.text.unicode import read_text_file

FORMAT = 1
_MOST_BYTES = 64 << 20


class Point(Struct, kw_only=True):
    """One run. Times are over the answered requests, and None if there were none."""

    offered_per_s: float | None = None
    answered: int
    cancelled: int
    refused: int
    failed: int
    requests_per_s: float
    in_time_per_s: float
    in_time_share: float  # of all but those that were cancelled before their time was up
    first_p50_ms: float | None
    first_p95_ms: float | None
    total_p50_ms: float | None
    total_p95_ms: float | None
    total_p99_ms: float | None
    line_exact: float | None
    first_failure: str | None
    # These four are from a search for how many editors a server holds.
    editors: int | None = None
    saved_in_time: float | None = None  # of the characters typed
    saved_without_deadline: float | None = None  # by the same edits, with whole windows and every answer awaited
    saved_kept: float | None = None  # the one divided by the other
    # These are means over the answers, where the server reports its cache.
    prompt_tokens: float | None = None
    computed_tokens: float | None = None
    nothing_computed: float | None = None  # the share with no prompt token computed
    whole_window: float | None = None  # the share that was not cut for time; None if none was
    served_by: list[str] = field(default_factory=list)  # the models that answered, as the server names them


class Estimate(Struct):
    value: float
    low: float  # these two bound an interval of 95%
    high: float


class Series(Struct):
    target: str
    points: list[Point]
    saturation_per_s: float | None = None  # these two from a sweep
    within_slo_per_s: float | None = None
    editors_held: int | None = None  # the most for which enough answers are in time
    editors_saving: int | None = None  # the most that keep enough of the keystrokes saved
    usefulness: dict[str, Estimate] = field(default_factory=dict)  # these two from a comparison
    against_first: dict[str, Estimate] = field(default_factory=dict)  # as ratios to the first series


def describe_machine() -> str:
    cpus = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores"


class Results(Struct, kw_only=True):
    format: int = FORMAT
    workload: str
    options: dict[str, Any]
    series: list[Series] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)  # a study's own
    foretype: str = field(default_factory=lambda: version("foretype"))
    client_machine: str = field(default_factory=describe_machine)
    measured_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


def percentile_ms(seconds: Sequence[float], share: float) -> float | None:
    return round(1000 * sorted(seconds)[min(int(share * len(seconds)), len(seconds) - 1)], 1) if seconds else None


def summarize(outcomes: list[Outcome], slo_s: float, offered_per_s: float | None = None) -> Point:
    counts = Counter(outcome.status for outcome in outcomes)
    answered = [outcome for outcome in outcomes if outcome.status == "answered"]
    elapsed = max(outcome.ended for outcome in outcomes)
    in_time = sum(outcome.seconds <= slo_s for outcome in answered)
    excused = sum(outcome.status == "cancelled" and outcome.seconds <= slo_s for outcome in outcomes)
    firsts, totals = [each.first - each.due for each in answered], [each.seconds for each in answered]
    lines = [each.text == each.ask.rest_of_line for each in answered if each.ask.rest_of_line is not None]
    usages = [each.usage for each in answered if each.usage]
    is_whole = [not usage.cut_for_time for usage in usages]
    return Point(
        offered_per_s=offered_per_s and round(offered_per_s, 3),
        **{status: counts[status] for status in ("answered", "cancelled", "refused", "failed")},
        requests_per_s=round(len(answered) / elapsed, 3),
        in_time_per_s=round(in_time / elapsed, 3),
        in_time_share=round(in_time / max(len(outcomes) - excused, 1), 3),
        first_p50_ms=percentile_ms(firsts, 0.5),
        first_p95_ms=percentile_ms(firsts, 0.95),
        total_p50_ms=percentile_ms(totals, 0.5),
        total_p95_ms=percentile_ms(totals, 0.95),
        total_p99_ms=percentile_ms(totals, 0.99),
        line_exact=_mean(lines, 3),
        prompt_tokens=_mean([usage.tokens for usage in usages], 1),
        computed_tokens=_mean([usage.tokens - usage.cached for usage in usages], 1),
        nothing_computed=_mean([usage.tokens == usage.cached for usage in usages], 3),
        whole_window=_mean(is_whole, 3) if not all(is_whole) else None,
        served_by=sorted({each.served_by for each in answered if each.served_by}),
        first_failure=next((outcome.text for outcome in outcomes if outcome.status == "failed"), None),
    )


def _mean(values: Sequence[float], digits: int) -> float | None:
    return round(sum(values) / len(values), digits) if values else None


def save(results: Results, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def load(path: Path) -> Results:
    try:
        raw = msgspec.json.decode(read_text_file(path, _MOST_BYTES))
        if isinstance(raw, dict) and raw.get("format") != FORMAT:
            raise ValueError(f"its format is {raw.get('format')}, and this version reads format {FORMAT}")
        return msgspec.convert(raw, Results)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read the results {path}: {getattr(error, 'strerror', None) or error}") from None
