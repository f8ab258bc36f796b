"""Runs docker-compose.yml without Docker: each replica is a local process with a loopback address of its own."""

import itertools
import json
import os
import re
import socket
import struct
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import yaml

from foretype.stack.redis_server import find_redis_server

ROOT = Path(__file__).parents[2]


def compose_config(*overrides, **variables):
    files = [part for name in ("docker-compose.yml", *overrides) for part in ("-f", name)]
    command = ["docker-compose", *files, "--profile", "monitoring", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))


def kustomize(variant):
    """Its objects by kind."""
    objects = defaultdict(list)
    for each in yaml.safe_load_all(
        subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy/kubernetes" / variant])
    ):
        objects[each["kind"]].append(each)
    return objects


class LocalCompose:
    """Only addresses, ports and volumes' paths differ from what the file says."""

    def __init__(self, group, **variables):
        self._group, self.services = group, compose_config(**variables)["services"]
        self.ports = {port: group.reserve_port() for port in (6379, 8000, 50051, 9100)}
        self.replicas = defaultdict(dict)  # service: {address: child}
        self._addresses = (f"127.0.0.{number}" for number in itertools.count(2))
        self._dns = socket.socket(type=socket.SOCK_DGRAM)
        self._dns.bind(("127.0.0.1", 0))
        threading.Thread(target=self._answer_lookups, daemon=True).start()

    def start(self, name):
        service, address = self.services[name], "127.0.0.1" if name in ("redis", "proxy") else next(self._addresses)
        command = [self._localize(part, address) for part in service["command"] or ()]
        if name == "redis":
            command[0] = find_redis_server()
        elif name == "proxy":
            text = self._localize(Path(service["volumes"][0]["source"]).read_text(), address)
            (self._group.folder / "nginx.conf").write_text(text)
            command = [
                "nginx",
                "-e",
                "stderr",
                "-c",
                str(self._group.folder / "nginx.conf"),
                "-g",
                "daemon off; master_process off;",
            ]
        else:
            command = [sys.executable, "-m", "foretype", *command]
        variables = {key: self._localize(value, address) for key, value in service.get("environment", {}).items()}
        self.replicas[name][address] = self._group.spawn(name, command, variables)
        return address

    @contextmanager
    def stand_in(self, name):
        """An address that is looked up as one more replica. The caller serves it."""
        address = next(self._addresses)
        self.replicas[name][address] = SimpleNamespace(is_running=True)
        try:
            yield address
        finally:
            del self.replicas[name][address]

    def is_healthy(self, name, address):
        _, program, *arguments = self.services[name]["healthcheck"]["test"]
        assert program == "python" and self.replicas[name][address].is_running
        arguments = [self._localize(each.replace("127.0.0.1", address), address) for each in arguments]
        return subprocess.run([sys.executable, *arguments], capture_output=True).returncode == 0

    def _localize(self, text, address):
        changes = {
            "0.0.0.0": address,
            "//redis:": "//127.0.0.1:",
            "127.0.0.11:53": f"127.0.0.1:{self._dns.getsockname()[1]}",
            "/run/foretype": str(self._group.folder / "run"),
            " /tmp/": f" {self._group.folder}/",
        } | {str(port): str(local) for port, local in self.ports.items()}
        pattern = "|".join(rf"\b{each}\b" if each.isdigit() else re.escape(each) for each in changes)
        return re.sub(pattern, lambda found: changes[found[0]], text)

    def _answer_lookups(self):
        """As Docker's DNS does for the one name that the proxy asks for: with every running replica."""
        with suppress(OSError):
            while True:
                query, asker = self._dns.recvfrom(512)
                running = [address for address, child in list(self.replicas["gateway"].items()) if child.is_running]
                records = (b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 1, 4) + socket.inet_aton(each) for each in running)
                self._dns.sendto(
                    query[:2] + struct.pack(">5H", 0x8180, 1, len(running), 0, 0) + query[12:] + b"".join(records),
                    asker,
                )
