"""A private stack on the CUDA back end, with one worker of each kind."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from foretype.broker.link import BEAT_S
from foretype.protocol.names import Role
from foretype.protocol.status import DecodeStatus, WorkerStatus
from foretype.stack.stack import Stack
from foretype_studies.private_stack import key_of, private_stack
from gpu_check.machine import GPUS
from gpu_check.report import Report
from gpu_check.sizes import Size

API_KEY = key_of(0)
LOCAL_TRANSPORT = "cuda-ipc" if GPUS else "tcp"


class Placement(NamedTuple):
    device: int = 0
    variables: Mapping[str, str] = {}


ON_THE_FIRST_CARD = Placement()


class Cluster:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.address = f"127.0.0.1:{stack.settings.grpc_port}"

    def spawn(self, service: str, placement: Placement) -> None:
        assignments = [f"{name}={value}" for name, value in placement.variables.items()]
        self.stack.spawn(service, ("env", *assignments), device=placement.device)

    def status(self, role: Role) -> WorkerStatus:
        """By a heartbeat that was sent after this call."""
        time.sleep(3 * BEAT_S)
        children = self.stack.children(f"{role}-worker")
        running = [child.process.pid for child in children if child.is_running]
        for status in self.stack.snapshot().cluster.statuses(WorkerStatus).values():
            if status.pid in running:
                return status
        raise RuntimeError(f"the {role} worker is gone")

    def decode_counters(self) -> Counter[str]:
        return Counter(self.status(Role.DECODE).counters)

    def decode_transports(self) -> dict[str, str]:
        status = self.status(Role.DECODE)
        assert isinstance(status, DecodeStatus)
        return status.transports

    def check_back_ends(self, report: Report) -> None:
        """A worker that fails its self-check serves all the same, on another back end."""
        names = {self.status(role).backend for role in (Role.PREFILL, Role.DECODE)}
        report.check("self-check", names == {"cuda"}, f"the workers run on {' and '.join(sorted(names))}")


@contextmanager
def running_cluster(
    model: Path,
    size: Size,
    prefill: Placement = ON_THE_FIRST_CARD,
    decode: Placement = ON_THE_FIRST_CARD,
    **settings: Any,
) -> Iterator[Cluster]:
    common: dict[str, Any] = {
        "model": f"generated={model}",
        "backend": "cuda",
        "disaggregation": "always",
        "log_level": "info",
        # Neither a busy machine nor the first compilation of a kernel may pass for a death.
        "lease_s": 10,
        "hang_s": 60,
    }
    with private_stack(**common | size.worker_settings | settings) as stack:
        cluster = Cluster(stack)
        stack.spawn("gateway")
        stack.spawn("scheduler")
        cluster.spawn("prefill-worker", prefill)
        cluster.spawn("decode-worker", decode)
        stack.wait_until_joined()
        yield cluster
