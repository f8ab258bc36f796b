"""One of a gateway's several processes: what it tells the supervisor, and what it learns of the others."""

import asyncio
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from prometheus_client import REGISTRY

from foretype.broker.link import BEAT_S
from foretype.protocol.errors import StartupError
from foretype.startup.service import STOP_SIGNALS, Service, run_service, until
from foretype.startup.settings import GatewaySettings
from foretype_gateway.processes.exchange import EditorExchange
from foretype_gateway.processes.roster import ProcessState
from foretype_gateway.processes.siblings import Siblings

Build = Callable[[Siblings], Service]

_PR_SET_PDEATHSIG = 1
_JOIN_S = 2.0  # after which a replacement listens anyway, so that it can tell clients what is wrong


@dataclass(frozen=True)
class Inheritance:
    """What a process gets from the supervisor."""

    settings: GatewaySettings
    number: int
    is_replacement: bool
    supervisor_pid: int
    roster: Sequence[ProcessState]
    exchange: EditorExchange
    reports: Connection  # answers each message with a snapshot of its metrics; also carries why it cannot start
    scrapes: Connection  # the supervisor answers each message with the body of /metrics


def run_child(inherited: Inheritance, build: Build) -> None:
    """Call it right after the fork, with STOP_SIGNALS blocked."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != inherited.supervisor_pid:  # it died before that call
        return
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    siblings = _ForkedSiblings(inherited)
    try:
        # Ctrl-C reaches this process twice, once through the supervisor. So only the supervisor counts signals.
        run_service("gateway", inherited.settings, lambda: _Child(build(siblings), siblings), second_signal_stops=False)
    except* StartupError as errors:
        siblings.report(str(errors.exceptions[0]))
        sys.exit(1)
    siblings.report_metrics()


class _ForkedSiblings(Siblings):
    share_ports = True
    exchange: EditorExchange
    _listen: Callable[[], Awaitable[None]]

    def __init__(self, inherited: Inheritance) -> None:
        self._inherited = inherited
        self._own = inherited.roster[inherited.number]
        self._reporting = threading.RLock()
        self._scraper = ThreadPoolExecutor(1, thread_name_prefix="scrape")  # one, so that answers cannot be mixed up
        self.is_draining = False
        self.exchange = inherited.exchange
        self.exchange.become(inherited.number)

    async def start(self, listen: Callable[[], Awaitable[None]]) -> None:
        self._listen = listen
        self.exchange.start_receiving()
        threading.Thread(target=self._answer_supervisor, name="metrics", daemon=True).start()
        if not self._inherited.is_replacement:
            await listen()

    async def run(self, can_serve: Callable[[], bool]) -> None:
        if self._inherited.is_replacement:  # the others take the new connections until it can serve them
            with suppress(TimeoutError):
                await asyncio.wait_for(until(can_serve), _JOIN_S)
            if self.is_draining:
                return
            await self._listen()
        while True:
            self._own.alive_at = time.monotonic()
            self._own.serving_at = self._own.alive_at if can_serve() else 0
            await asyncio.sleep(BEAT_S)

    async def metrics(self) -> bytes:
        def scrape() -> bytes:
            self._inherited.scrapes.send_bytes(b"")
            return self._inherited.scrapes.recv_bytes()

        return await asyncio.get_running_loop().run_in_executor(self._scraper, scrape)

    def warnings(self) -> list[str]:
        roster = self._inherited.roster
        lately = time.monotonic() - self._inherited.settings.lease_s
        serving = sum(each.serving_at > lately for each in roster)
        if self._own.serving_at and 0 < serving < len(roster):  # if this one cannot serve, /health says why
            return [f"only {serving} of this gateway's {len(roster)} processes can serve"]
        return []

    def report(self, message: object) -> None:
        with self._reporting:
            self._inherited.reports.send(message)

    def report_metrics(self) -> None:
        with self._reporting:  # while collecting too, so that no snapshot is sent after a newer one
            self.report(list(REGISTRY.collect()))

    def _answer_supervisor(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._inherited.reports.recv_bytes()
                self.report_metrics()


@dataclass(frozen=True)
class _Child:
    """The gateway's service, which also notes that it drains."""

    gateway: Service
    siblings: _ForkedSiblings

    async def run(self) -> None:
        await self.gateway.run()

    async def drain(self) -> None:
        self.siblings.is_draining = True
        await self.gateway.drain()
