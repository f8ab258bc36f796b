"""Foretype beside its peers: editors at a person's pace, recorded edits, and synthetic workloads."""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from figures.servers import FORETYPE, LLAMA_SERVER, Peer, Setup
from figures.tables import Figures, comparison, duration, percent, rate
from foretype.bench.results import Point, Series, summarize
from foretype.bench.runner import run_plan
from foretype.bench.sizing import measure_in_time, most_editors
from foretype.bench.targets import Target
from foretype.bench.workloads import Plan
from foretype.cli.bench_settings import EditSettings, StudySettings
from foretype.protocol.errors import StartupError

_DEADLINE_S = 0.3
_PACED_S = 40
_IN_TIME_SHARE = 0.95
_FIRST_EDITORS = 32
_RUNS = 3
_PACED_COLUMNS = ["Answers in time", "Keystrokes saved", "Answers from the whole window"]
_REPLAY_COLUMNS = ["Requests a second", "Median", "95th percentile", "Prompt tokens computed for a request"]
_SINGLE, _COLD, _TYPING = "One client, new prompts", "16 clients, new prompts", "8 editors that only append"


def editors(setup: Setup) -> Figures:
    """Of a peer with several addresses, the one that holds the most counts."""
    first = setup.scaled(_FIRST_EDITORS)
    most = first if setup.scale < 1 else None

    def search(peer: Peer | None) -> Series:
        async def measure(count: int) -> Point:
            return await _paced(setup, peer, count)

        name = peer.name if peer else FORETYPE
        return asyncio.run(most_editors(name, measure, first, _IN_TIME_SHARE, 0, most))

    searches: dict[str, list[Series]] = defaultdict(list)
    for series in map(search, (None, *setup.peers_of("editors"))):
        searches[series.target].append(series)
    found = [max(each, key=lambda series: series.editors_held or 0) for each in searches.values()]
    rows = [[series.target, *_paced_row(point)] for series in found for point in series.points]
    held = {series.target: str(series.editors_held) for series in found}
    saved = {s.target: percent(point.saved_in_time) for s in found for point in s.points if point.editors == first}
    headline = {"Editors held, with 95% of answers within 300 ms": held}
    headline[f"Keystrokes saved within 300 ms, with {first} editors"] = saved
    return Figures({"editors-held": [["Server", "Editors", *_PACED_COLUMNS], *rows]}, headline)


def edits(setup: Setup) -> Figures:
    points = _replay(setup, "edits", setup.model, editor_count=8, edit_count=60)
    rows = [[name, *_replay_row(point)] for name, point in points.items()]
    rates = _with_ratios({name: point.requests_per_s for name, point in points.items()})
    return Figures({"real-edits": [["Server", *_REPLAY_COLUMNS], *rows]}, {"Recorded edits answered a second": rates})


def anchored(setup: Setup) -> Figures:
    """The same edits, sent in the ways that tell Foretype that they come from an editor."""
    rows = []
    for label, is_stream in (("With `suffix`", False), ("On the editing stream", True)):
        settings = EditSettings(model=setup.model, recording=setup.recording, plugin="stream" if is_stream else "lines")
        plan = settings.editing().waiting(setup.scaled(8), setup.scaled(60))
        with setup.foretype() as server:
            url = f"grpc://{server.grpc_address}" if is_stream else server.http_url
            rows.append([label, *_replay_row(_run(Target(FORETYPE, url), plan))])
    return Figures({"anchored": [["Foretype", *_REPLAY_COLUMNS], *rows]})


def synthetic(setup: Setup) -> Figures:
    rows = _synthetic(setup, "synthetic", setup.model, [_SINGLE, _COLD, _TYPING], setup.scaled(_RUNS))
    headline = {"New prompts answered a second, from 16 clients": rows[_COLD]}
    return Figures({"synthetic": comparison("Requests a second", rows)}, headline)


def larger(setup: Setup) -> Figures:
    model = setup.larger_model
    rows = _synthetic(setup, "larger", model, [_SINGLE, _COLD], runs=1)
    points = _replay(setup, "larger-edits", model, editor_count=2, edit_count=25)
    rows["Recorded edits"] = _with_ratios({name: point.requests_per_s for name, point in points.items()})
    paced = _paced_row(asyncio.run(_paced(setup, None, 4, model)))
    tables = {"larger": comparison("Requests a second", rows), "larger-paced": [["Editors", *_PACED_COLUMNS], paced]}
    return Figures(tables, {"Recorded edits answered a second, with 1.7B parameters": rows["Recorded edits"]})


def memory(setup: Setup) -> Figures:
    rows = []
    for label, model in (("The default", setup.model), ("The larger one", setup.larger_model)):
        plan = _synthetic_plan(setup, _COLD, seed=0)
        with setup.foretype(model=model) as server:
            ready_mb = server.memory_mb()
            _run(Target(FORETYPE, server.http_url), plan)
            rows.append([label, *(f"{round(mb, -1):,.0f} MB" for mb in (ready_mb, server.memory_mb()))])
    return Figures({"memory": [["Model", "When ready", "After 32 new prompts from 16 clients"], *rows]})


async def _paced(setup: Setup, peer: Peer | None, count: int, model: str = "") -> Point:
    """A peer computes whatever it is sent and has no confidence, so a short window and one token suit it best."""
    seconds = setup.scaled(_PACED_S)
    settings = EditSettings(
        model=setup.model, recording=setup.recording, layout="prefix", plugin="short" if peer else "lines"
    )
    plan = settings.editing(f"/{count}").paced(count, seconds, _DEADLINE_S, _has_slots(peer))
    with setup.fresh(peer, model) as target:
        extra = {"max_tokens": 1} if peer else {"min_confidence": 0.3}
        point = await measure_in_time(replace(target, extra=extra), plan, seconds)
    if point.failed:
        raise StartupError(f"{target.name} failed {point.failed} requests: {point.first_failure}")
    point.editors = count
    if not peer and point.whole_window is None:
        point.whole_window = 1
    return point


def _paced_row(point: Point) -> list[str]:
    return [
        str(point.editors),
        percent(point.in_time_share, 1),
        percent(point.saved_in_time),
        percent(point.whole_window),
    ]


def _replay(setup: Setup, part: str, model: str, editor_count: int, edit_count: int) -> dict[str, Point]:
    """Each editor waits for its answer. Of a peer with several addresses, the fastest counts."""
    points: dict[str, list[Point]] = defaultdict(list)
    for peer in (None, *setup.peers_of(part)):
        settings = EditSettings(model=setup.model, recording=setup.recording, layout="prefix")
        plan = settings.editing().waiting(setup.scaled(editor_count), setup.scaled(edit_count), _has_slots(peer))
        with setup.fresh(peer, model) as target:
            points[target.name].append(_run(target, plan))
    return {name: max(each, key=lambda point: point.requests_per_s) for name, each in points.items()}


def _replay_row(point: Point) -> list[str]:
    computed = "not reported" if point.computed_tokens is None else f"{point.computed_tokens:.0f}"
    return [rate(point.requests_per_s), duration(point.total_p50_ms), duration(point.total_p95_ms), computed]


def _synthetic(setup: Setup, part: str, model: str, workloads: list[str], runs: int) -> dict[str, dict[str, str]]:
    """The servers take turns. Each run has a seed of its own, as a peer may keep what the one before has cached."""
    servers = (None, *setup.peers_of(part))
    rates: dict[tuple[str, Peer | None], list[float]] = defaultdict(list)
    for seed in range(runs):
        for peer in servers:
            for workload in workloads:
                with setup.fresh(peer, model) as target:
                    rates[workload, peer].append(_run(target, _synthetic_plan(setup, workload, seed)).requests_per_s)
    rows = {}
    for workload in workloads:
        fastest: dict[str, float] = defaultdict(float)
        for peer in servers:
            name = peer.name if peer else FORETYPE
            fastest[name] = max(fastest[name], statistics.median(rates[workload, peer]))
        rows[workload] = _with_ratios(fastest)
    return rows


def _synthetic_plan(setup: Setup, workload: str, seed: int) -> Plan:
    source = StudySettings(model=setup.model, seed=seed).workloads(workload)
    if workload == _TYPING:
        return source.typing(setup.scaled(8), setup.scaled(24), context_tokens=512, interval_s=0)
    clients, requests = (1, 8) if workload == _SINGLE else (16, 32)
    return source.unrelated(clients, setup.scaled(requests), prompt_tokens=256, max_tokens=32)


def _run(target: Target, plan: Plan) -> Point:
    point = summarize(asyncio.run(run_plan(target, plan)), _DEADLINE_S)
    if point.failed or point.refused:
        reason = point.first_failure or "they were refused"
        raise StartupError(f"{target.name} did not answer {point.failed + point.refused} requests: {reason}")
    return point


def _has_slots(peer: Peer | None) -> bool:
    return peer is not None and peer.name == LLAMA_SERVER


def _with_ratios(rates: Mapping[str, float]) -> dict[str, str]:
    """A peer's cell also says how many times its rate Foretype's is."""
    return {
        name: rate(value) + ("" if name == FORETYPE else f" ({rates[FORETYPE] / value:.1f}×)")
        for name, value in rates.items()
    }
