"""The parts that run the project's own tests on the card."""

import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import torch

from foretype.startup.resources import available_memory, usable_cores
from gpu_check import ROOT
from gpu_check.machine import GPUS, check_machine
from gpu_check.report import Report, Skipped
from gpu_check.results import Outcome

_WORKER_TESTS = [
    "tests/unit/test_handoff.py",
    "tests/cuda/test_process_group.py",
    "tests/cuda/test_ranks.py",
    "tests/cuda/test_workers.py",
    "tests/cuda/test_stages.py",
]
_MODEL_TESTS = ["tests/cuda/test_models.py", "tests/cuda/test_hybrids.py", "tests/cuda/test_products.py"]
_ENGINE_TESTS = ["tests/engine/test_confidence.py", "tests/engine/test_draft_model.py", "tests/engine/test_search.py"]
_CARDLESS_TESTS = ["tests/cuda/test_machine_code.py", "tests/cuda/test_keystroke_steps.py"]  # they compile or count
_MOST_PROCESSES = 12
_HOST_BYTES, _CARD_BYTES = 4 << 30, 2 << 30  # for each process, with the workers that a test may start
_REPORTING_S = 15  # for pytest to stop its processes and print the failures so far


def kernels(report: Report) -> None:
    others = [f"--ignore={path}" for path in (*_WORKER_TESTS, *_MODEL_TESTS, *_CARDLESS_TESTS)]
    _run_tests(report, _MOST_PROCESSES, "tests/cuda", *_ENGINE_TESTS, *others)


def models(report: Report) -> None:
    _run_tests(report, _MOST_PROCESSES, *_MODEL_TESTS)


def workers(report: Report) -> None:
    # Fewer, as these tests start several processes each, and have time-outs of their own.
    _run_tests(report, 4, *_WORKER_TESTS)


def _run_tests(report: Report, most_processes: int, *selection: str) -> None:
    """In several processes, as most of a test's time goes to compiling, which takes one core."""
    check_machine(report)
    limits = [most_processes, usable_cores(), available_memory() // _HOST_BYTES]
    if GPUS:
        limits.append(torch.cuda.mem_get_info(0)[0] // _CARD_BYTES)
    junit = report.scratch / f"junit-{os.getpid()}.xml"
    # Only the plug-ins that the tests need, as the machine's others may not suit the bundle's pytest.
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout"]
    command += ["-p", "xdist.plugin", "-n", str(max(min(limits), 1)), "--dist", "worksteal"]
    command += [f"--basetemp={report.scratch / 'tests'}", "-o", f"cache_dir={report.scratch / 'pytest'}"]
    command += ["-v", "--tb=short", f"--junitxml={junit}", "-m", "gpu or triton", *selection]
    pytest = subprocess.Popen(command, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL)
    try:
        pytest.wait(report.deadline - _REPORTING_S - time.monotonic())
        is_complete = True
    except subprocess.TimeoutExpired:
        pytest.send_signal(signal.SIGINT)
        is_complete = False
    status = pytest.wait()
    if is_complete and not junit.exists():
        raise RuntimeError(f"pytest ended with status {status}, and left no report")

    # A test that was interrupted is listed without a name.
    cases = [case for case in ElementTree.parse(junit).iter("testcase") if case.get("name")] if junit.exists() else []
    skipped = sum(case.find("skipped") is not None for case in cases)
    failed = [case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None]
    if status == 0 and skipped == len(cases):
        raise Skipped(f"all {skipped} tests need more than this machine has")
    if failed:
        report.note("failed tests", ", ".join(map(str, failed)))
    text = f"{len(cases) - skipped - len(failed)} passed, {len(failed)} failed, {skipped} skipped"
    if is_complete or failed:
        report.check("tests", status == 0, text + ("" if is_complete else ", and then the time was up"))
    else:
        report.note("tests", f"{text}, and then the time was up")
        report.outcome = Outcome.TIMED_OUT
