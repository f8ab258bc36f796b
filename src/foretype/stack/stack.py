"""Starts Redis and every service, and stops them in order."""

import asyncio
import secrets
import signal
import sys
import time
from typing import IO, Any, Self

from pydantic import SecretStr

from foretype.broker.connection import check_reachable
from foretype.broker.snapshot import Snapshot, take_snapshot
from foretype.errors import StartupError
from foretype.network import free_port, listen
from foretype.settings import StackSettings
from foretype.stack.processes import Child, ProcessGroup
from foretype.stack.redis_server import redis_command

_REDIS_START_S = 10.0
_STOP_ORDER = (("gateway",), ("prefill-worker", "decode-worker", "scheduler"), ("redis",))


class Stack:
    def __init__(self, settings: StackSettings, output: IO[bytes] | None = None) -> None:
        self.settings = settings.model_copy()
        self.group = ProcessGroup(output)
        if "run_dir" not in settings.model_fields_set:
            self.settings.run_dir = self.group.folder
            self.settings.cluster_secret = settings.cluster_secret or SecretStr(secrets.token_hex(32))

    def start_redis(self) -> None:
        """A private one, unless the settings name another."""
        settings = self.settings
        if "redis_url" in settings.model_fields_set:
            asyncio.run(check_reachable(settings))
            return
        port = settings.redis_port or free_port()
        listen("127.0.0.1", port, "--redis-port").close()
        password = settings.redis_password.get_secret_value() if settings.redis_password else None
        redis = self.group.spawn("redis", redis_command(self.group.folder, port, password))
        settings.redis_url = f"redis://127.0.0.1:{port}"
        while True:
            try:
                return asyncio.run(check_reachable(settings))
            except StartupError:
                if not redis.is_running or time.monotonic() > redis.started + _REDIS_START_S:
                    raise StartupError(f"redis-server did not start; run {redis.command[0]} to see why") from None
                time.sleep(0.02)

    def start_services(self) -> None:
        self.spawn("gateway")
        self.spawn("scheduler")
        for model in filter(str.strip, self.settings.model.split(",")):
            for service, count in (("prefill-worker", self.settings.prefill), ("decode-worker", self.settings.decode)):
                for _ in range(count):
                    self.spawn(service, model=model)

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
        return self.group.spawn(service, command, variables | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})

    def children(self, service: str) -> list[Child]:
        return [child for child in self.group.children if child.name == service]

    def snapshot(self) -> Snapshot:
        return asyncio.run(take_snapshot(self.settings))

    def absent(self) -> list[Child]:
        """The services that have not joined the cluster."""
        joined = {card.pid for card in self.snapshot().cluster.members.values()}
        return [child for child in self.group.children if child.name != "redis" and child.process.pid not in joined]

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
