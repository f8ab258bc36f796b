"""Starts Redis and every service, and stops them in order."""

import asyncio
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Self, TypeVar

from pydantic import SecretStr

from foretype.broker.link import BEAT_S
from foretype.broker.requirements import check_redis
from foretype.broker.snapshot import Snapshot, take_snapshot
from foretype.model.spec import split_models
from foretype.protocol.errors import StartupError
from foretype.stack.processes import Child, ProcessGroup
from foretype.stack.redis_server import OWNER, redis_command
from foretype.startup.gpus import count_gpus, spread
from foretype.startup.network import listen
from foretype.startup.settings import StackSettings

_Result = TypeVar("_Result")

_REDIS_START_S = 10.0
_STOP_ORDER = (("gateway",), ("prefill-worker", "decode-worker", "scheduler"), ("redis",))


class Stack:
    def __init__(self, settings: StackSettings, output: IO[bytes] | None = None) -> None:
        self.settings = settings.model_copy()
        self.group = ProcessGroup(output)
        if "run_dir" not in settings.model_fields_set:
            self.settings.run_dir = self.group.folder
            self.settings.cluster_secret = settings.cluster_secret or SecretStr(secrets.token_hex(32))

    def start_redis(self, host: str = "127.0.0.1") -> None:
        """A private one, unless the settings name another."""
        settings = self.settings
        if "redis_url" in settings.model_fields_set:
            _run(check_redis(settings))
            return
        port = settings.redis_port or self.group.reserve_port()
        listen(host, port, "--redis-port").close()
        password = settings.redis_password.get_secret_value() if settings.redis_password else None
        # Loopback is open to every user of the machine. Children get the address in a variable, which is private.
        own = None if password else secrets.token_hex(24)
        redis = self.group.spawn("redis", redis_command(self.group.folder, port, password, host, own))
        redis.has_joined = True
        settings.redis_url = f"redis://{OWNER}:{own}@{host}:{port}" if own else f"redis://{host}:{port}"
        while True:
            try:
                return _run(check_redis(settings))
            except StartupError:
                if not redis.is_running or time.monotonic() > redis.started + _REDIS_START_S:
                    raise StartupError(f"redis-server did not start; run {redis.command[0]} to see why") from None
                time.sleep(0.02)

    def start_services(self) -> None:
        settings = self.settings
        workers = [
            (service, model)
            for model in split_models(settings.model)
            for service in ["decode-worker"] * settings.decode + ["prefill-worker"] * settings.prefill
        ]
        places: list[dict[str, Any]] = [{}] * len(workers)
        if settings.backend != "cpu" and (gpus := count_gpus()):
            cards, ranks = range(settings.device, gpus), settings.tensor_parallel
            places = [each._asdict() for each in spread(len(workers), cards, ranks, settings.gpu_memory_fraction)]
        if not settings.workers_only:
            self.spawn("gateway")
            self.spawn("scheduler")
        schedulers = 0 if settings.workers_only else 1  # it has the first metrics port
        for number, ((service, model), place) in enumerate(zip(workers, places, strict=True)):
            ports = {
                "metrics_port": settings.metrics_port and settings.metrics_port + schedulers + number,
                "handoff_port": settings.handoff_port and settings.handoff_port + number * settings.tensor_parallel,
            }
            self.spawn(service, (), model=model, **ports | place)

    def spawn(self, service: str, wrapper: tuple[str, ...] = (), **overrides: Any) -> Child:
        """`wrapper` is a command to run it under."""
        given = {name: getattr(self.settings, name) for name in self.settings.model_fields_set} | overrides
        variables = {
            f"FORETYPE_{name.upper()}": value.get_secret_value() if isinstance(value, SecretStr) else str(value)
            for name, value in given.items()
            if value is not None
        }
        # -P keeps the working directory out of the import path.
        command = [*wrapper, sys.executable, "-P", "-m", "foretype", service]
        return self.group.spawn(service, command, variables)

    def children(self, service: str) -> list[Child]:
        return [child for child in self.group.children if child.name == service]

    def snapshot(self, patience_s: float | None = None) -> Snapshot:
        """Waits for Redis as long as a request would: services that start together can keep a small machine busy."""
        deadline = time.monotonic() + (self.settings.recovery_s if patience_s is None else patience_s)
        while True:
            try:
                return _run(take_snapshot(self.settings))
            except StartupError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(BEAT_S)

    def absent(self) -> list[Child]:
        """The services that have not joined the cluster."""
        joined = {
            status.pid for status in self.snapshot().cluster.members.values() if status.host == socket.gethostname()
        }
        for child in self.group.children:
            child.has_joined |= child.process.pid in joined
        return [child for child in self.group.children if child.name != "redis" and child.process.pid not in joined]

    def wait_until_joined(
        self, on_waiting: Callable[[list[Child]], None] = lambda _: None, is_supervised: bool = False
    ) -> None:
        """`is_supervised` if a service that has once joined is started again when it dies."""
        while absent := self.absent():
            for child in absent:
                if not (child.is_running or (is_supervised and child.has_joined)):
                    reason = f"it {child.fate}" if child.process.returncode < 0 else "its reason is above"
                    raise StartupError(f"the {child.name} could not start; {reason}")
            on_waiting(absent)
            time.sleep(0.15)
        time.sleep(2 * BEAT_S)  # until the gateway and the scheduler have seen the last to join

    def drain(self) -> None:
        for services in _STOP_ORDER:
            deadline = time.monotonic() + self.settings.drain_s + 2
            children = [child for service in services for child in self.children(service)]
            for child in children:
                child.signal(signal.SIGTERM)
                child.signal(signal.SIGCONT)
            for child in children:
                child.wait(deadline - time.monotonic())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.group.close()


def _run(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """On a thread of its own, as the caller's may have an event loop already."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
