"""Forks the gateway's processes, replaces those that die or hang, and merges their metrics.

It has no thread and never starts gRPC, so that it can fork at any time. No request passes through it.
"""

import logging
import math
import multiprocessing
import os
import signal
import socket
import struct
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from prometheus_client import REGISTRY, generate_latest
from setproctitle import setproctitle

from foretype.protocol.errors import StartupError
from foretype.stack.processes import describe_exit
from foretype.startup.service import STOP_SIGNALS
from foretype.startup.settings import GatewaySettings
from foretype_gateway.processes.child import Build, Inheritance, run_child
from foretype_gateway.processes.exchange import EditorExchange
from foretype_gateway.processes.merging import MergedMetrics
from foretype_gateway.processes.roster import new_roster

log = logging.getLogger("foretype.gateway")

_CHECK_S = 0.5
_RESTART_PAUSE_S = 1.0  # from a process's last start
_MOST_CRASHES = 5  # in one place of the roster, within _CRASH_WINDOW_S
_CRASH_WINDOW_S = 60
_HUNG_AFTER_LEASES = 5
_SNAPSHOT_S = 1.0  # for the processes to send their metrics; a late one is shown as it last was
_TRANSFER_S = 2  # for a pipe to move again in the middle of a message
_EXIT_S = 1.5  # after --drain-s


@dataclass
class _Process:
    handle: BaseProcess
    pid: int
    reports: Connection
    scrapes: Connection
    is_replacement: bool
    owes_snapshot: bool = False
    last_alive_at: float = 0
    silent_checks: int = 0


class Supervisor:
    def __init__(self, settings: GatewaySettings, build: Build, held_ports: Sequence[socket.socket]) -> None:
        self._settings = settings
        self._build = build
        self._held_ports = held_ports
        self._roster = new_roster(settings.processes)
        self._exchange = EditorExchange(self._roster)
        self._metrics = MergedMetrics()
        self._running: dict[int, _Process] = {}  # by their number in the roster
        self._started_at: dict[int, float] = {}
        self._crashes = [deque[float](maxlen=_MOST_CRASHES) for _ in self._roster]
        self._kill_at = math.inf  # set when the drain begins
        self._failure = ""

    def run(self) -> None:
        """Until a signal has stopped the processes. Raises StartupError if they cannot be kept running."""
        signals, wakeup = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        signal.set_wakeup_fd(wakeup.fileno())
        for each in STOP_SIGNALS:
            signal.signal(each, lambda *_: None)  # it arrives as a byte on `signals`
        checked_at = time.monotonic()
        try:
            while self._running or not self._is_draining:
                self._start_missing()
                ends = [
                    end for each in self._running.values() for end in (each.handle.sentinel, each.reports, each.scrapes)
                ]
                if signals in wait([signals, *ends], _CHECK_S):
                    for _ in signals.recv(16):
                        self._on_signal()
                for number, process in list(self._running.items()):
                    self._attend(number, process)
                if time.monotonic() - checked_at >= _CHECK_S:
                    checked_at = time.monotonic()
                    self._kill_hung()
        finally:
            self._kill_all()
            self._exchange.close()
        if self._failure:
            raise StartupError(self._failure)

    @property
    def _is_draining(self) -> bool:
        return self._kill_at < math.inf

    def _start_missing(self) -> None:
        for number in range(len(self._roster)):
            is_due = time.monotonic() - self._started_at.get(number, -math.inf) >= _RESTART_PAUSE_S
            if number not in self._running and is_due and not self._is_draining:
                self._start(number)

    def _start(self, number: int) -> None:
        (reports, its_reports), (scrapes, its_scrapes) = _pipe(), _pipe()
        is_replacement = number in self._started_at
        inherited = Inheritance(
            self._settings, number, is_replacement, os.getpid(), self._roster, self._exchange, its_reports, its_scrapes
        )

        def run() -> None:
            for held in self._held_ports:
                held.close()
            setproctitle(f"foretype gateway: process {number + 1} of {len(self._roster)}")
            run_child(inherited, self._build)

        handle = multiprocessing.get_context("fork").Process(target=run)
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has dropped our handlers
        with its_reports, its_scrapes:
            handle.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        assert handle.pid
        self._running[number] = _Process(handle, handle.pid, reports, scrapes, is_replacement)
        self._started_at[number] = time.monotonic()

    def _attend(self, number: int, process: _Process) -> None:
        has_ended = process.handle.exitcode is not None  # first, so that its last report is read below
        self._read_reports(process)
        if has_ended:
            self._on_exit(number, process)
        elif process.scrapes.poll():
            try:
                process.scrapes.recv_bytes()
                process.scrapes.send_bytes(self._scrape())
            except (EOFError, OSError):
                self._end_unreachable(process)

    def _read_reports(self, process: _Process) -> None:
        try:
            while process.reports.poll():
                report = process.reports.recv()
                if isinstance(report, str):
                    self._fail(report)
                else:
                    self._metrics.update(process.pid, report)
                    process.owes_snapshot = False
        except (EOFError, OSError):
            self._end_unreachable(process)

    def _end_unreachable(self, process: _Process) -> None:
        """Its pipe has closed as it exits, or has stalled in the middle of a message and is of no more use."""
        process.owes_snapshot = False
        process.handle.join(_EXIT_S)
        process.handle.kill()
        process.handle.join()

    def _scrape(self) -> bytes:
        asked = [each for each in self._running.values() if not each.owes_snapshot]  # a hung one delays only one scrape
        for process in asked:
            process.owes_snapshot = True
            with suppress(OSError):  # it has died, which reading will show
                process.reports.send_bytes(b"")
        deadline = time.monotonic() + _SNAPSHOT_S
        while asked and wait([each.reports for each in asked], deadline - time.monotonic()):
            for process in asked:
                self._read_reports(process)
            asked = [each for each in asked if each.owes_snapshot]
        self._metrics.update(os.getpid(), list(REGISTRY.collect()))  # for its own share of process_*
        return generate_latest(self._metrics)

    def _on_exit(self, number: int, process: _Process) -> None:
        had_listened = bool(self._roster[number].alive_at)
        del self._running[number]
        self._roster[number].clear()
        self._metrics.retire(process.pid)
        process.reports.close()
        process.scrapes.close()
        status = process.handle.exitcode
        assert status is not None
        process.handle.close()
        if self._is_draining:
            return
        how, now, crashes = describe_exit(status), time.monotonic(), self._crashes[number]
        if status:
            crashes.append(now)
        if not had_listened and not process.is_replacement:
            self._fail(f"a process of the gateway could not start; it {how}")
        elif len(crashes) == _MOST_CRASHES and now - crashes[0] < _CRASH_WINDOW_S:
            self._fail(f"a process of the gateway died {_MOST_CRASHES} times in {_CRASH_WINDOW_S} s; at last it {how}")
        else:
            log.warning("process %d %s; starting another", process.pid, how)

    def _kill_hung(self) -> None:
        """The kernel goes on giving a hung process its share of the new connections.

        Checks are counted and not seconds, so that a pause of the whole gateway kills nothing.
        """
        if time.monotonic() > self._kill_at:
            self._kill_all()
        hung_s = _HUNG_AFTER_LEASES * self._settings.lease_s
        for number, process in self._running.items():
            alive_at = self._roster[number].alive_at
            process.silent_checks = process.silent_checks + 1 if 0 < alive_at == process.last_alive_at else 0
            process.last_alive_at = alive_at
            if process.silent_checks * _CHECK_S >= hung_s:
                log.error("process %d has not responded for %g s; killing it", process.pid, hung_s)
                process.handle.kill()

    def _on_signal(self) -> None:
        if self._is_draining:
            self._kill_all()  # a second signal does not wait
        else:
            self._drain()

    def _fail(self, reason: str) -> None:
        if not self._is_draining:
            self._failure = reason
            self._drain()

    def _drain(self) -> None:
        self._kill_at = time.monotonic() + self._settings.drain_s + _EXIT_S
        for process in self._running.values():
            process.handle.terminate()
        for held in self._held_ports:  # a successor can start during the drain, as it can with one process
            held.close()

    def _kill_all(self) -> None:
        for process in self._running.values():
            process.handle.kill()


def _pipe() -> tuple[Connection, Connection]:
    """The supervisor's end, which has time limits so that no process can block it, and the other."""
    ours, theirs = socket.socketpair()
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _TRANSFER_S, 0))
    return Connection(ours.detach()), Connection(theirs.detach())
