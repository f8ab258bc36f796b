"""Two workers on one card take turns on it, unless they are clients of NVIDIA's Multi-Process Service."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpu_check.load import measure_requests_per_second, timed_cluster
from gpu_check.machine import check_machine
from gpu_check.report import Report, Skipped
from gpu_check.sizes import choose_size

_CONTROL = "nvidia-cuda-mps-control"
_PATIENCE_S = 15


def with_and_without(report: Report) -> None:
    if not shutil.which(_CONTROL):
        raise Skipped(f"{_CONTROL} is not on PATH")
    check_machine(report)
    size = choose_size(report)
    # A daemon with its own pipe folder serves only the processes that are given that folder.
    folder = Path(tempfile.mkdtemp(dir=report.scratch))
    variables = {"CUDA_MPS_PIPE_DIRECTORY": str(folder), "CUDA_MPS_LOG_DIRECTORY": str(folder)}

    with timed_cluster(report, size, variables) as cluster:
        without = measure_requests_per_second(report, cluster, size)
    report.note("without MPS", f"{without:.3g} requests/s", requests_per_s=without)

    with _daemon(folder, variables), timed_cluster(report, size, variables) as cluster:
        # CUDA goes on without MPS, and says nothing, when it cannot connect.
        servers = _ask("get_server_list", variables).split()
        clients = [pid for server in servers for pid in _ask(f"get_client_list {server}", variables).split()]
        if len(clients) < 2:
            raise RuntimeError(f"{len(clients)} of the 2 workers became clients of MPS")
        shared = measure_requests_per_second(report, cluster, size)
    report.measure("with MPS", f"{shared:.3g} requests/s, against {without:.3g} without", shared / without)


@contextmanager
def _daemon(folder: Path, variables: dict[str, str]) -> Iterator[None]:
    # In the foreground it stays in this part's process group, and so ends with the part even if that is killed.
    daemon = subprocess.Popen([_CONTROL, "-f"], stdin=subprocess.DEVNULL, env=os.environ | variables)
    try:
        deadline = time.monotonic() + _PATIENCE_S
        while not (folder / "control").exists():
            if daemon.poll() is not None or time.monotonic() > deadline:
                raise Skipped("the MPS daemon did not start")
            time.sleep(0.1)
        yield
    finally:
        with suppress(subprocess.SubprocessError):
            _ask("quit", variables)
            daemon.wait(_PATIENCE_S)
        daemon.kill()


def _ask(command: str, variables: dict[str, str]) -> str:
    return subprocess.check_output(
        [_CONTROL], input=command + "\n", env=os.environ | variables, text=True, timeout=_PATIENCE_S
    )
