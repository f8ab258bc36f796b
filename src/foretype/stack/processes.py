"""Child processes that cannot outlive their parent, however it dies."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Self

from foretype.stack.forking import ForkedProcess
from foretype.startup.network import reserved_port

# This shell leads the children's process group. Its input ends when the parent dies, even by SIGKILL. It then removes
# the group's folder and kills the group.
_REAPER = 'read -r _; command -p rm -rf "$0"; kill -s KILL 0'


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    if name == "SIGKILL":
        return "was killed by SIGKILL, perhaps for lack of memory"
    return f"was killed by {name}"


def parent_of(pid: int) -> int | None:
    """On Linux. None if the process has gone."""
    try:
        _name, _, fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
    except OSError:
        return None
    return int(fields.split()[1])


class Child:
    process: subprocess.Popen[bytes] | ForkedProcess

    def __init__(
        self, name: str, command: list[str], variables: dict[str, str], group: "ProcessGroup", fork: bool
    ) -> None:
        self.name = name
        self.command = command
        self.variables = variables
        self._group = group
        self.has_joined = False  # whether it ever has; a death before that is a failure to start
        if fork:
            self.started = time.monotonic()
            self.process = ForkedProcess(name, variables, group.id, group.lifeline)
        else:
            self.start()

    def start(self) -> None:
        """Runs the command. A restart is never a fork, as the parent has threads by then."""
        output = self._group.output
        self.started = time.monotonic()
        self.process = subprocess.Popen(
            self.command,
            env=os.environ | self.variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=self._group.id,
        )

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    @property
    def how_it_ended(self) -> str:
        return describe_exit(self.process.wait())

    def signal(self, number: signal.Signals) -> None:
        self.process.send_signal(number)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(seconds, 0))


class ProcessGroup:
    """Being a group of their own also keeps a terminal's Ctrl-C from the children, so they can be stopped in order."""

    def __init__(self, output: IO[bytes] | None = None) -> None:
        self.output = output
        self.folder = Path(tempfile.mkdtemp(prefix="foretype-"))  # removed with the group
        self.children: list[Child] = []
        self._ports = ExitStack()
        command = ["/bin/sh", "-c", _REAPER, str(self.folder)]
        self._reaper = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self.id = self._reaper.pid
        assert self._reaper.stdin
        self.lifeline = self._reaper.stdin  # only the parent may hold it open

    def spawn(
        self, name: str, command: list[str], variables: dict[str, str] | None = None, fork: bool = False
    ) -> Child:
        """With `fork`, `name` is a service, which first runs in a copy of this process and writes to its output."""
        self.children.append(Child(name, command, variables or {}, self, fork))
        return self.children[-1]

    def reserve_port(self) -> int:
        """Kept for the children until the group closes."""
        return self._ports.enter_context(reserved_port())

    def close(self) -> None:
        for child in reversed(self.children):  # Redis last, or the others would complain
            child.kill()
        self._reaper.communicate()
        self._ports.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
