"""`make gpu-check` and `make gpu-bundle`: a rehearsal at the small size, and the handling of parts, on stand-ins."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import distributions

import psutil
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.runner.fit import fit_on_gpus
from foretype.runner.plan import SlotSpan
from foretype.startup.gpus import GpuMemory
from foretype.startup.settings import WorkerSettings
from gpu_check import ROOT, bundle
from gpu_check.__main__ import run
from gpu_check.model import model_config
from gpu_check.parts import CALLS, PARTS, Part
from gpu_check.report import Inputs
from gpu_check.requirements import compiler_problem
from gpu_check.results import Results
from gpu_check.sizes import FULL, SMALL, WORKER_SHARE, layers_that_fit
from gpu_check.step_cases import Case, cases, least_work
from support.cluster import eventually
from support.devices import GPUS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
STAND_INS = """
import os, subprocess, time
from gpu_check.report import Skipped

def passes(report): report.measure("speed", "fast", 0.8, 0.7)
def misses(report): report.measure("speed", "slow", 0.6, 0.7)
def fails(report): report.check("answer", False, "wrong"); report.measure("speed", "slow", 0.6, 0.7)
def dawdles(report): time.sleep(0.5)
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


def outcomes(results):
    return {record["part"]: record["outcome"] for record in records(results.folder) if "outcome" in record}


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
    assert run(parts(name), results, Inputs()) == status
    assert outcomes(results) == {name: outcome}


def test_a_part_that_hangs_is_stopped_with_what_it_started_and_keeps_its_findings(results):
    assert run(parts("hangs", limit_s=4) + parts("passes"), results, Inputs()) == 1
    assert outcomes(results) == {"hangs": "timed out", "passes": "passed"}
    assert "in hangs" in results.log.read_text()
    eventually(lambda: has_ended(records(results.folder)[0]["pid"]))


def test_a_part_may_use_the_time_that_is_left_over_or_given(results):
    slow = Part("dawdles", "stand_ins:dawdles", 0.001, "")
    assert run([*parts("skips"), slow], results, Inputs()) == 0
    assert run([slow], results, Inputs(), seconds=60) == 0


def test_a_call_that_is_cut_short_names_the_parts_that_are_left(results, capsys):
    assert run(parts("passes", "skips"), results, Inputs(), seconds=30) == 3  # too little is left for the second
    assert run(parts("hangs", "skips"), results, Inputs(), seconds=0.5) == 3
    assert outcomes(results) == {"passes": "passed", "hangs": "interrupted"}
    assert "name these parts: hangs skips" in capsys.readouterr().out


def test_the_parts_take_25_minutes_in_three_documented_calls_and_end_with_the_edits():
    assert sum(part.limit_s for part in PARTS) <= 25 * 60 and PARTS[-1].name == "edits"
    assert all(sum(part.limit_s for part in call) <= 9 * 60 for call in CALLS)  # a minute is for unpacking
    manual = (ROOT / "docs/gpu-check.md").read_text()
    documented = re.findall(r"^sh gpu-bundle/run.sh --results \S+ (.*)", manual, re.MULTILINE)
    assert documented == [" ".join(part.name for part in call) for call in CALLS]
    limits = re.findall(r"^\| `(\w+)` \|.*\| (\d+) s \|$", manual, re.MULTILINE)
    assert limits == [(part.name, str(part.limit_s)) for part in PARTS]


def test_a_step_is_cut_to_the_editors_that_fit():
    case = Case("", [8] * 32, draft_tokens=3)
    assert case.editors_that_fit(sequences=256, step_tokens=2048, sampled_rows=512) == 32
    assert case.editors_that_fit(sequences=14, step_tokens=2048, sampled_rows=512) == 14
    assert case.editors_that_fit(sequences=256, step_tokens=110, sampled_rows=512) == 10
    assert case.editors_that_fit(sequences=256, step_tokens=2048, sampled_rows=64) == 16
    assert case.editors_that_fit(sequences=256, step_tokens=10, sampled_rows=10) == 0


def test_the_least_work_of_a_step_is_what_torch_counts_for_transformers():
    size = SMALL._replace(layers=2)
    model = transformers.AutoModelForCausalLM.from_config(model_config(size), attn_implementation="eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 20, dtype=torch.long))
    work = least_work(size, [SlotSpan(0, 0, [0] * 20, wanted=20)], 4, token_bytes=100)
    masked = 2 * size.layers * 2 * size.hidden * sum(range(20))  # transformers also multiplies above the diagonal
    assert work.operations + masked == pytest.approx(counter.get_total_flops(), rel=0.001)  # torch counts the rotation
    assert work.bytes_read == sum(each.nbytes for each in model.parameters() if each.ndim == 2) + 20 * 100


@pytest.mark.parametrize(("gigabytes", "layers"), [(9, 3), (12, 11), (19, 28), (80, 28)])
def test_the_model_has_as_many_layers_as_leave_two_workers_room_for_the_load(
    tmp_path, byte_tokenizer, gigabytes, layers
):
    free = gigabytes * 10**9
    assert layers_that_fit(free) == layers and not layers_that_fit(8 * 10**9)
    model_config(FULL._replace(layers=layers)).save_pretrained(tmp_path)
    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "model.safetensors").touch()
    settings = WorkerSettings(model=str(tmp_path), backend="cuda", gpu_memory_fraction=WORKER_SHARE)
    fit = fit_on_gpus(settings, Checkpoint(str(tmp_path)), [GpuMemory(free, free // 2)])
    longest = FULL.prompt_tokens[-1] + FULL.new_tokens[-1]
    assert fit.sequences >= FULL.clients and fit.kv_tokens >= FULL.clients * longest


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
    size = bundle.pack(moved, tmp_path / "fits", PYTHON)
    assert size == sum(path.stat().st_size for path in (tmp_path / "fits").iterdir())
    with pytest.raises(StartupError, match="may take"):
        bundle.pack(moved, tmp_path / "refused", PYTHON, most_bytes=size // 2)
    assert not any((tmp_path / "refused").iterdir())


def test_a_bundle_says_what_the_machine_lacks_before_it_unpacks(tmp_path):
    (tmp_path / "empty").mkdir()
    bundle.pack(tmp_path / "empty", tmp_path, PYTHON)
    (tmp_path / "bundle.tar.gz").unlink()  # so that going on to it would give another message
    needs = json.loads((tmp_path / "needs.json").read_text())

    def complaint(changed_needs=(), **variables):
        (tmp_path / "needs.json").write_text(json.dumps(needs | dict(changed_needs)))
        variables = os.environ | {"PYTHON": sys.executable} | variables
        ended = subprocess.run(["sh", tmp_path / "run.sh"], env=variables, capture_output=True, text=True)
        assert ended.returncode == 1
        return ended.stderr

    assert needs["versions"]["torch"].startswith(">=2.")
    assert "no-python is not on PATH" in complaint(PYTHON="no-python")
    assert f"--python-version {PYTHON}" in complaint({"python": "3.99"})
    both = complaint({"versions": {"torch": ">=99"}}, CC="no-compiler")
    assert "needs torch>=99, and this is 2." in both and "no-compiler is not on PATH" in both
    assert "cannot build a Python extension" in complaint(CC="false")
    venv.create(tmp_path / "bare", symlinks=True)
    assert "lacks torch, triton" in complaint(PYTHON=str(tmp_path / "bare/bin/python"), PYTHONPATH="")


def test_missing_headers_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "true")
    monkeypatch.setattr("sysconfig.get_paths", lambda _: {"include": str(tmp_path)})
    assert f"Python.h, which is not in {tmp_path}" in compiler_problem()


def test_a_package_that_needs_a_later_python_is_not_pinned(tmp_path):
    for name, needs in {"any": "", "later": "Requires-Python: >=3.11.5\n"}.items():
        (tmp_path / f"{name}-1.dist-info").mkdir()
        (tmp_path / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n{needs}")
    installed = list(distributions(path=[str(tmp_path)]))
    assert bundle.pinned_versions(installed, "3.11") == ["any==1"]
    assert bundle.pinned_versions(installed, "3.12") == ["any==1", "later==1"]


@pytest.mark.skipif(bool(GPUS), reason="`make gpu-check` runs it in full on a GPU")
def test_a_rehearsal_at_the_small_size_leaves_nothing_but_its_results(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts"), prepend=os.pathsep)
    recording = tmp_path / "typing.json"
    recording.write_text(json.dumps({"txns": [{"patches": [[at, 0, key]]} for at, key in enumerate("x = 1\n" * 9)]}))
    command = [sys.executable, "-m", "gpu_check", "--small", "--results", "results", "--recording", recording]
    with tempfile.TemporaryDirectory() as elsewhere:  # pytest's own is too long a path for the workers' sockets
        variables = os.environ | {"HOME": elsewhere, "TMPDIR": elsewhere}
        subprocess.run([*command, "steps", "ranks", "serving", "edits"], check=True, cwd=tmp_path, env=variables)
        assert not os.listdir(elsewhere)
    assert {path.name for path in tmp_path.rglob("*")} == {"typing.json", "results", "results.jsonl", "output.log"}

    found = {(record["part"], record.get("name")): record for record in records(tmp_path / "results")}
    assert "NO GPU" in found["steps", "machine"]["text"] and "typing.json" in found["edits", "edits"]["text"]
    assert found["steps", "samples"]["ok"] and found["ranks", "graphs"]["ok"] and found["ranks", "answer"]["ok"]
    timed = [name for (part, name), record in found.items() if part == "steps" and record.get("ms")]
    assert [name.removesuffix(" (only 2 fit)") for name in timed[1:]] == [case.name for case in cases(SMALL)]
    assert (
        timed[0] == "prefill of 12" and found["serving", "hand-off"]["ratio"] and found["serving", "pipeline"]["ratio"]
    )
    assert found["edits", "2 x tiny, waiting for each answer"]["answered"] == 4
