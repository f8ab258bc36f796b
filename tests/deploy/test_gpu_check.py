"""`make gpu-check` and `make gpu-bundle`: a rehearsal at the small size, and the handling of parts, on stand-ins."""

import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from foretype.protocol.errors import StartupError
from gpu_check import ROOT, bundle
from gpu_check.__main__ import run
from gpu_check.parts import Part
from gpu_check.results import Results
from gpu_check.sizes import FULL, layers_that_fit
from support.cluster import eventually
from support.devices import GPUS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

STAND_INS = """
import os, subprocess, time
from gpu_check.report import Skipped

def passes(report): report.measure("speed", "fast", 0.8, 0.7)
def misses(report): report.measure("speed", "slow", 0.6, 0.7)
def fails(report): report.check("answer", False, "wrong"); report.measure("speed", "slow", 0.6, 0.7)
def crashes(report): os.abort()
def skips(report): raise Skipped("one card")
def hangs(report): report.note("helper", "started", pid=subprocess.Popen(["sleep", "600"]).pid); time.sleep(600)
"""


@pytest.fixture
def results(tmp_path, monkeypatch):
    (tmp_path / "stand_ins.py").write_text(STAND_INS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return Results(tmp_path / "results", small=False)


def parts(*names, limit_s=60):
    return [Part(name, f"stand_ins:{name}", limit_s, "") for name in names]


def records(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("name", "outcome", "status"),
    [
        ("passes", "passed", 0),
        ("skips", "skipped", 0),
        ("misses", "missed a target", 1),
        ("fails", "failed", 1),
        ("crashes", "failed", 1),
    ],
)
def test_outcomes(results, name, outcome, status):
    assert run(parts(name), results, resume=False, seconds=600) == status
    assert results.outcomes() == {name: outcome}


def test_a_part_that_hangs_is_stopped_with_what_it_started_and_keeps_its_findings(results):
    assert run(parts("hangs", limit_s=4) + parts("passes"), results, resume=False, seconds=600) == 1
    assert results.outcomes() == {"hangs": "timed out", "passes": "passed"}
    assert "in hangs" in results.log.read_text()
    eventually(lambda: has_ended(records(results.folder)[0]["pid"]))


def test_a_later_run_goes_on_with_the_parts_that_are_not_done(results):
    assert run(parts("passes", "skips"), results, resume=False, seconds=30) == 3  # too little is left for the second
    began = time.monotonic()
    assert run(parts("hangs"), results, resume=False, seconds=0.5) == 3 and time.monotonic() - began < 30
    assert results.outcomes() == {"passes": "passed", "hangs": "interrupted"}

    now_passes = Part("hangs", "stand_ins:passes", 60, "")
    assert run([*parts("passes", "skips"), now_passes], results, resume=True, seconds=600) == 0
    ended = [record["part"] for record in records(results.folder) if "outcome" in record]
    assert ended == ["passes", "hangs", "skips", "hangs"]
    assert not Results(results.folder, small=True).outcomes()


def test_the_model_is_sized_from_the_card():
    assert layers_that_fit(23 * 10**9) == FULL.layers > layers_that_fit(15 * 10**9) > layers_that_fit(8 * 10**9) == 0


def test_the_bundle_carries_what_the_gpu_machine_is_not_assumed_to_have():
    carried = " ".join(bundle.carried_requirements())
    assert all(name in carried for name in ("redis[hiredis]", "nvidia-ml-py", "pytest-asyncio"))
    assert not any(name in carried for name in ("torch", "numba", "huggingface", "foretype"))


def test_a_bundle_has_a_redis_that_runs_elsewhere_and_is_refused_when_too_large(tmp_path):
    tree = tmp_path / "tree"
    tree.mkdir()
    bundle.add_redis(tree)
    moved = tree.rename(tmp_path / "another place")
    assert " v=" in subprocess.check_output([moved / "bin/redis-server", "--version"], text=True)

    shutil.rmtree(moved / "redis")
    size = bundle.pack(moved, tmp_path / "fits")
    assert size == sum(path.stat().st_size for path in (tmp_path / "fits").iterdir())
    with pytest.raises(StartupError, match="may take"):
        bundle.pack(moved, tmp_path / "refused", most_bytes=size // 2)
    assert not any((tmp_path / "refused").iterdir())


@pytest.mark.skipif(bool(GPUS), reason="`make gpu-check` runs it in full on a GPU")
def test_a_rehearsal_at_the_small_size(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts"), prepend=os.pathsep)
    command = [sys.executable, "-m", "gpu_check", "--small", "--results", tmp_path, "pipeline", "steps", "serving"]
    subprocess.run(command, check=True)
    found = {(record["part"], record.get("name")): record for record in records(tmp_path)}
    assert "NO GPU" in found["pipeline", "machine"]["text"]
    assert found["pipeline", "hand-off"]["ok"] and found["pipeline", "answer"]["ok"]
    timed = [("steps", "decode step"), ("steps", "prefill"), ("serving", "hand-off"), ("serving", "pipeline")]
    assert all(found[each]["ratio"] > 0 for each in timed)
