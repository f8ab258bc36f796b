"""The servers that are measured: a new `foretype up` for each run, and the peers at their addresses."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from foretype.bench.targets import Target
from foretype.protocol.errors import StartupError
from foretype.startup.network import reserved_port

FORETYPE = "Foretype"
LLAMA_SERVER = "llama-server"
COMPARED_PARTS = ("editors", "edits", "synthetic", "larger", "larger-edits")

_PEER_TIMEOUT_S = 30


class Peer(NamedTuple):
    part: str
    name: str
    url: str

    @classmethod
    def parse(cls, text: str) -> "Peer":
        match = re.fullmatch(r"([\w-]+):([\w. -]+)=(https?://\S+?)/?", text)
        if not match or match[1] not in COMPARED_PARTS or match[2] == FORETYPE:
            raise StartupError(f"--peer {text} must be PART:NAME=URL, with a PART of: {', '.join(COMPARED_PARTS)}")
        return cls(*match.groups())

    def prepare(self) -> None:
        """Checks that it answers. Empties llama-server's slots, as what earlier runs left in them slows it down."""
        self._ask("GET", "/v1/models")
        if self.name == LLAMA_SERVER:
            for slot in self._ask("GET", "/slots"):
                self._ask("POST", f"/slots/{slot['id']}?action=erase")

    def _ask(self, method: str, path: str) -> Any:
        request = urllib.request.Request(self.url + path, method=method)
        try:
            with urllib.request.urlopen(request, timeout=_PEER_TIMEOUT_S) as reply:
                return json.load(reply)
        except (OSError, ValueError) as error:
            advice = "; start it with --slot-save-path" if "erase" in path else ""
            raise StartupError(f"{self.name} did not answer {method} {self.url}{path}: {error}{advice}") from None


class Foretype(NamedTuple):
    pid: int
    http_url: str
    grpc_address: str

    def memory_mb(self) -> float:
        """The proportional set size of all its processes, so that what they share counts once."""
        root = psutil.Process(self.pid)
        return float(sum(each.memory_full_info().pss for each in (root, *root.children(recursive=True))) / 1e6)


@dataclass(frozen=True)
class Setup:
    """What the command was given."""

    folder: Path
    model: str
    larger_model: str
    recording: Path
    held_out_recording: Path
    sources: list[Path]
    peers: list[Peer]
    scale: float

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 1)

    @contextmanager
    def foretype(self, *flags: str, model: str = "") -> Iterator[Foretype]:
        """As a user starts it, with the default of every setting that `flags` leave out."""
        log = self.folder / "up.log"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FORETYPE_")}
        with reserved_port() as http_port, reserved_port() as grpc_port, log.open("wb") as output:
            command = [sys.executable, "-P", "-m", "foretype", "up", "--model", model or self.model, *flags]
            command += ["--http-port", str(http_port), "--grpc-port", str(grpc_port)]
            up = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
            try:
                while b"is ready" not in log.read_bytes():
                    if up.poll() is not None:
                        raise StartupError(f"foretype up did not start; see {log}")
                    time.sleep(0.1)
                yield Foretype(up.pid, f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}")
            finally:
                up.terminate()
                up.wait()

    def peers_of(self, part: str) -> list[Peer]:
        return [peer for peer in self.peers if peer.part == part]

    @contextmanager
    def fresh(self, peer: Peer | None, model: str = "") -> Iterator[Target]:
        """The peer, or else Foretype, with nothing cached. Both are asked over HTTP."""
        if peer:
            peer.prepare()
            yield Target(peer.name, peer.url)
        else:
            with self.foretype(model=model) as server:
                yield Target(FORETYPE, server.http_url)
