"""Starts a service as a copy of this process, so that modules are imported, and kept in memory, once for all."""

import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from typing import IO

from setproctitle import setproctitle

from foretype.startup.service import freeze_heap

_SHARED_MODULES = ("foretype.worker.worker", "foretype.runner.cpu")  # these bring what the other services use too


def import_what_services_share() -> None:
    gc.disable()  # imports leave almost no garbage to find
    for name in _SHARED_MODULES:
        importlib.import_module(name)
    freeze_heap()  # a collection writes to every object that it visits, which would copy its page
    gc.enable()


class ForkedProcess:
    """Runs `foretype SERVICE`, and has the part of Popen's interface that a stack uses."""

    def __init__(self, service: str, variables: dict[str, str], group: int, lifeline: IO[bytes]) -> None:
        arguments = (service, variables, group, lifeline)
        self._process = multiprocessing.get_context("fork").Process(target=_run, name=service, args=arguments)
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout or 0)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.returncode is None:  # or its id may be another process's by now
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def _run(service: str, variables: dict[str, str], group: int, lifeline: IO[bytes]) -> None:
    os.setpgid(0, group)
    lifeline.close()  # only now, or the group might be killed before this process is in it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.argv = ["foretype", service]
    setproctitle(" ".join(sys.argv))  # or `ps` would list it as another `foretype up`
    os.environ.update(variables)
    runpy.run_module("foretype", run_name="__main__")
