"""Runs a part in a process of its own, so that a hang or a CUDA error costs only that part."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpu_check import ROOT
from gpu_check.parts import Part
from gpu_check.report import Inputs
from gpu_check.results import EXIT_STATUSES, Outcome, Results

_POLL_S = 0.1
_GRACE_S = 2.0  # for a part that is stopped to print where it was
# Each names a folder that a library would otherwise keep in the home or the working directory.
_CACHE_VARIABLES = (
    "FORETYPE_CACHE_DIR",
    "XDG_CACHE_HOME",
    "TRITON_HOME",
    "CUDA_CACHE_PATH",
    "HF_HOME",
    "HYPOTHESIS_STORAGE_DIRECTORY",
)


def run_part(part: Part, results: Results, inputs: Inputs, scratch: Path, deadline: float, cut_off: float) -> Outcome:
    """It is stopped at its own `deadline`, or at the whole call's `cut_off` if that comes first."""
    began = time.monotonic()
    outcome = Outcome.INTERRUPTED
    try:
        status = _run(part, results, inputs, scratch, min(deadline, cut_off))
        if status is None:
            outcome = Outcome.TIMED_OUT
        else:
            outcome = next((each for each in EXIT_STATUSES if EXIT_STATUSES[each] == status), Outcome.FAILED)
        if outcome is Outcome.TIMED_OUT and cut_off < deadline:
            outcome = Outcome.INTERRUPTED
    finally:
        results.add(part.name, outcome=outcome, seconds=round(time.monotonic() - began, 1))
    return outcome


def _run(part: Part, results: Results, inputs: Inputs, scratch: Path, deadline: float) -> int | None:
    """Its exit status, or None if it was stopped at the deadline."""
    job = part.name, part.function, results.small, str(results.folder), str(scratch), deadline, inputs
    command = [sys.executable, "-Pum", "gpu_check.child", json.dumps(job)]
    # The part writes straight to the log, which we follow, so that nothing is lost if this process is killed.
    with results.log.open("ab", buffering=0) as log, results.log.open("rb") as unread:
        unread.seek(0, os.SEEK_END)

        def show_output() -> None:
            sys.stdout.buffer.write(unread.read())
            sys.stdout.flush()

        log.write(f"\n== {part.name}: {part.summary}\n".encode())
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=_variables(scratch), process_group=0
        )
        try:
            while process.poll() is None and time.monotonic() < deadline:
                show_output()
                time.sleep(_POLL_S)
            return process.returncode
        finally:
            _stop(process)
            show_output()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With everything that it started. A stack's services have a group of their own, which ends with its parent."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    assert process.stdin
    process.stdin.close()


def _variables(scratch: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FORETYPE_")}
    import_path = [str(ROOT / "scripts"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    return inherited | {
        **{name: str(scratch / name.lower()) for name in _CACHE_VARIABLES},
        "TMPDIR": str(scratch),  # so that a part that is killed leaves nothing behind
        "PYTHONPATH": os.pathsep.join(filter(None, import_path)),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
