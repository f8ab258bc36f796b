"""Starts Redis and every service, and stops them in order. Its methods block: on an event loop, use `to_thread`."""

import asyncio
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Self, TypeVar

from pydantic import SecretStr

from foretype.broker.link import BEAT_S
from foretype.broker.requirements import check_redis
from foretype.broker.snapshot import Snapshot, take_snapshot
from foretype.model.spec import parse_models, split_models
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.stack.forking import import_what_services_share
from foretype.stack.processes import Child, ProcessGroup, parent_of
from foretype.stack.redis_server import OWNER, redis_command
from foretype.startup.gpus import Placement, count_gpus, spread
from foretype.startup.network import listen
from foretype.startup.settings import StackSettings
from foretype.startup.slices import number_of, visible_gpus
from foretype.startup.variables import CONFIG_VARIABLE, PREFIX

_Result = TypeVar("_Result")

_REDIS_START_S = 10.0
_STATUS_READERS = (Role.GATEWAY, Role.SCHEDULER)
_STOP_ORDER = (("gateway",), ("prefill-worker", "decode-worker", "scheduler"), ("redis",))


def list_workers(settings: StackSettings) -> list[tuple[str, str]]:
    """Each one's service and model, in the order in which they are spread over the GPUs."""
    services = ["decode-worker"] * settings.decode + ["prefill-worker"] * settings.prefill
    return [(service, model) for model in split_models(settings.model) for service in services]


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
        # Every user of the machine can reach loopback, so there is always a password. Children get it in their
        # environment, which other users cannot read.
        owners_password = None if password else secrets.token_hex(24)
        redis = self.group.spawn("redis", redis_command(self.group.folder, port, password, host, owners_password))
        redis.has_joined = True
        credentials = f"{OWNER}:{owners_password}@" if owners_password else ""
        settings.redis_url = f"redis://{credentials}{host}:{port}"
        while True:
            try:
                return _run(check_redis(settings))
            except StartupError:
                if not redis.is_running or time.monotonic() > redis.started + _REDIS_START_S:
                    raise StartupError(f"redis-server did not start; run {redis.command[0]} to see why") from None
                time.sleep(0.02)

    def start_services(self, may_fork: bool = False, fractions: Sequence[float] = ()) -> None:
        """`may_fork` if this process has nothing else to do, so that the services can start as copies of it.

        `fractions` are the workers' shares of their cards. By default, those on one card have equal shares.
        """
        settings = self.settings
        workers = list_workers(settings)
        specs = dict(zip(split_models(settings.model), parse_models(settings.model, settings.adapter), strict=True))
        places: list[dict[str, Any]] = [{}] * len(workers)
        if settings.backend != "cpu" and (gpus := count_gpus()):
            devices = range(number_of(settings.device), gpus)
            shares = spread(len(workers), devices, settings.ranks, settings.gpu_memory_fraction)
            if fractions:
                shares = [Placement(share.device, own) for share, own in zip(shares, fractions, strict=True)]
            places = [share._asdict() for share in shares]
            if isinstance(settings.device, str):  # CUDA may number the cards in another order than NVML
                uuids = [gpu.uuid for gpu in visible_gpus()]
                places = [place | {"device": uuids[place["device"]]} for place in places]
            may_fork = False  # CUDA does not survive a fork
        if may_fork:
            import_what_services_share()
        if not settings.workers_only:
            after_the_workers = settings.metrics_port and settings.metrics_port + 1 + len(workers)
            self.spawn("gateway", fork=may_fork, metrics_port=after_the_workers)
            self.spawn("scheduler", fork=may_fork)
        schedulers = 0 if settings.workers_only else 1  # it has the first metrics port
        for number, ((service, model), place) in enumerate(zip(workers, places, strict=True)):
            ports = {  # 0 means any free port, and stays 0
                "metrics_port": settings.metrics_port and settings.metrics_port + schedulers + number,
                "handoff_port": settings.handoff_port and settings.handoff_port + number * settings.ranks,
            }
            adapter = specs[model].adapter and f"{specs[model].name}={specs[model].adapter}"
            self.spawn(service, (), may_fork, model=model, adapter=adapter, **ports | place)

    def spawn(self, service: str, wrapper: tuple[str, ...] = (), fork: bool = False, **overrides: Any) -> Child:
        """`wrapper` is a command to run it under."""
        given = {name: getattr(self.settings, name) for name in self.settings.model_fields_set} | overrides
        variables = {
            PREFIX + name.upper(): value.get_secret_value() if isinstance(value, SecretStr) else str(value)
            for name, value in given.items()
            if value is not None
        }
        # The config file's values are among those. A child that read it would get back what was left out for it.
        variables[CONFIG_VARIABLE] = ""
        # -P keeps the working directory out of the import path.
        command = [*wrapper, sys.executable, "-P", "-m", "foretype", service]
        return self.group.spawn(service, command, variables, fork)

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
        """The services that have not joined the cluster, with all their processes."""
        statuses = self.snapshot().cluster.members.values()
        pids = {status.pid for status in statuses if status.host == socket.gethostname()}
        absent = []
        for child in self.group.children:
            if _is_among(child, pids):
                child.has_joined = True
            elif child.name != "redis":
                absent.append(child)
        return absent

    def wait_until_joined(
        self, on_waiting: Callable[[list[Child]], None] = lambda _: None, is_supervised: bool = False
    ) -> None:
        """`is_supervised` if a service that has once joined is started again when it dies."""
        while absent := self.absent():
            for child in absent:
                will_be_restarted = is_supervised and child.has_joined
                if not child.is_running and not will_be_restarted:
                    was_killed = child.process.wait() < 0
                    reason = f"it {child.how_it_ended}" if was_killed else "its reason is above"
                    raise StartupError(f"the {child.name} could not start; {reason}")
            on_waiting(absent)
            time.sleep(BEAT_S / 2)
        self._wait_for_heartbeats()

    def _wait_for_heartbeats(self) -> None:
        """Gateways and schedulers learn who has joined from the reply to their next heartbeat."""
        latest = first = self.snapshot()
        readers = [member for member in first.leases if member.startswith(_STATUS_READERS)]
        while any(latest.leases.get(name) == first.leases[name] for name in readers):
            time.sleep(BEAT_S / 4)
            latest = self.snapshot()

    def drain(self) -> None:
        for services in _STOP_ORDER:
            deadline = time.monotonic() + self.settings.drain_s + 2
            children = [child for service in services for child in self.children(service)]
            for child in children:
                child.signal(signal.SIGTERM)
                child.signal(signal.SIGCONT)  # in case it is paused
            for child in children:
                child.wait(deadline - time.monotonic())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.group.close()


def _is_among(child: Child, pids: set[int]) -> bool:
    """Of a gateway with several processes, the members are those that its supervisor has forked."""
    processes = int((os.environ | child.variables).get("FORETYPE_PROCESSES") or 1) if child.name == "gateway" else 1
    if processes == 1:
        return child.process.pid in pids
    return sum(parent_of(pid) == child.process.pid for pid in pids) == processes


def _run(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """On a thread of its own, as the caller's may have an event loop already."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
