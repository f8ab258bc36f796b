"""`foretype bench` runs, and counts what happened. No test judges a speed."""

import asyncio

import pytest

from foretype.bench.results import load
from foretype.bench.runner import run_plan
from foretype.bench.targets import Target
from foretype.bench.workloads import Ask, Plan
from support.cluster import running_cluster
from support.programs import foretype


@pytest.fixture
def bench(tiny, tmp_path):
    def bench(*arguments):
        result = foretype("bench", *arguments, "--model", tiny, "--output", tmp_path / "results.json")
        assert result.returncode == 0, result.stderr
        return load(tmp_path / "results.json")

    return bench


def test_every_workload_over_both_protocols(tiny, bench, tmp_path):
    (tmp_path / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,300,4\n1,20,0\n900,5,5\n")
    with running_cluster(model=str(tiny)) as cluster:
        targets = "--target", f"one=grpc://{cluster.address},two={cluster.url}/v1"
        for arguments, count in (
            (["typing", "--editors", 2, "--keystrokes", 3, "--interval-ms", 0, "--beside-tokens", 2000], 6),
            (["unrelated", "--requests", 6, "--rate", 50, "--burst", 3, "--layout", "markers"], 6),
            (["typing", "--editors", 1, "--keystrokes", 2, "--interval-ms", 0, "--layout", "suffix"], 2),
            (["edits", "--editors", 1, "--edits", 3, "--plugin", "llama.vim", "--own-slots"], 3),
            (["trace", tmp_path / "trace.csv", "--speed", 10, "--seconds", 1], 2),
        ):
            results = bench(*arguments, *targets)
            assert [(series.target, series.points[0].answered) for series in results.series] == [
                ("one", count),
                ("two", count),
            ]
        for seed, target in enumerate(targets[1].split(",")):
            replay = bench("edits", "--editors", 2, "--plugin", "continue", "--seed", seed, "--target", target)
            [point] = replay.series[0].points
            assert point.answered == 120 and 0 < point.computed_tokens < point.prompt_tokens / 3
        sizing = bench("editors", "--first", 2, "--seconds", 0.5, "--slo-ms", 0.001, *targets)
        for series in sizing.series:
            assert series.editors_held == 0 and [point.editors for point in series.points] == [1, 2]
        roomy = ("--first", 2, "--most", 2, "--seconds", 1, "--slo-ms", 60_000, "--plugin", "stream")
        [series] = bench("editors", *roomy, "--target", targets[1].split(",")[0]).series
        assert series.editors_held == 2 and series.points[0].saved_without_deadline is not None
        sweep = bench(
            "sweep",
            "--first-rate",
            300,
            "--seconds",
            0.2,
            "--slo-ms",
            0.001,
            "--plot",
            tmp_path / "sweep.svg",
            *targets,
        )
        assert all(series.saturation_per_s and series.within_slo_per_s == 0 for series in sweep.series)
        assert all(word in (tmp_path / "sweep.svg").read_text() for word in ("one", "two", "latency"))
        assert foretype("bench", "plot", tmp_path / "results.json", "--output", tmp_path / "again.png").returncode == 0

        # An editor's next request cancels its last, at the server too, and latency counts from the planned time.
        plan = Plan([[Ask("x", 2000, at=0), Ask("y", 2, at=0.1)], [Ask("z", 2, at=-5)], [Ask("z" * 9000, 2)]])
        for url in (f"grpc://{cluster.address}", cluster.url):
            cancelled = cluster.metric('foretype_requests_total{outcome="cancelled"')
            outcomes = {
                each.ask.prompt[:2]: each
                for each in asyncio.run(run_plan(Target("", url, extra={"temperature": 1}), plan))
            }
            assert {name: each.status for name, each in outcomes.items()} == {
                "x": "cancelled",
                "y": "answered",
                "z": "answered",
                "zz": "failed",
            }
            assert outcomes["z"].seconds > 5
            cluster.assert_clean()
            assert cluster.metric('foretype_requests_total{outcome="cancelled"') == cancelled + 1


def test_a_server_that_is_not_there_gets_one_line(tiny, reserve_port):
    result = foretype("bench", "unrelated", "--model", tiny, "--target", f"http://127.0.0.1:{reserve_port()}")
    assert result.returncode == 1 and "did not answer" in result.stderr and "Traceback" not in result.stderr


def test_the_host_study_runs_the_cuda_runner_with_drafts_in_graphs(bench):
    pytest.importorskip("triton")
    results = bench("host", "--sequences", 3, "--runs", 1)
    assert "SIMULATED" in results.workload and len(results.figures) == 2
    for figures in results.figures.values():
        assert figures["drafted"] > 0 and figures["generated"] >= 2


def test_the_studies_run(bench):
    assert bench("overhead", "--requests", 2).figures["handoffs"] == 3
    assert [len(series.points) for series in bench("overload", "--seconds", 0.1).series] == [5, 1, 1, 1, 1]
    sizes = "--seconds", 0.5, "--rate", 100, "--workers", 8, "--partitions", 2, "--processes", 2
    capacity = bench("capacity", *sizes, "--no-quiet-machine")
    assert "SIMULATED" in capacity.workload and len(capacity.figures["scheduler_microseconds_a_request"]) == 2
    assert capacity.figures["busiest_microseconds_a_request"]["2 partitions"].keys() == {"redis", "scheduler"}
    for name in ("grpc", "http", "stream"):
        assert capacity.figures[f"requests_per_core_second_over_{name}"].keys() == {"redis", "gateway", "scheduler"}
        assert capacity.figures["requests_a_second_carried"][name] > 0


def test_perplexity_compares_every_arithmetic_with_the_default(bench, monkeypatch):
    monkeypatch.setenv("FORETYPE_BACKEND", "cpu")
    figures = bench("perplexity", "--passages", 1).figures
    for name, change in (("exact", "exact_change"), ("int8", "change"), ("int4", "int4_change")):
        assert figures[change] == pytest.approx(figures[name] / figures["none"] - 1, abs=1e-4)
    assert abs(figures["exact_change"]) < 0.01 and abs(figures["change"]) < 0.2 and figures["int4"] != figures["none"]


def test_precision_tells_the_arithmetics_apart(bench):
    sizes = "--short-passages", 2, "--short-tokens", 64, "--long-tokens", 300
    results = bench("precision", "--arithmetic", "exact", "--arithmetic", "exact-int8", *sizes)
    assert [results.options[context]["positions"] for context in ("short", "long")] == [120, 150]
    for context in ("short", "long"):
        bfloat16, exact, int8 = (results.figures[f"{context}/{name}"] for name in ("bfloat16", "exact", "exact-int8"))
        assert exact["mean"] <= exact["p99"] < 1e-3 < int8["mean"] and exact["top_differs"] == 0
        assert int8["mean_ratio"] == pytest.approx(int8["mean"] / bfloat16["mean"], rel=0.01)


def test_precision_names_the_arithmetics_that_exist(tiny):
    result = foretype("bench", "precision", "--model", tiny, "--arithmetic", "exact-int4")
    assert result.returncode == 1 and "choose from: fast, fast-int8" in result.stderr
