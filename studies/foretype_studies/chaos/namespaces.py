"""Separate hosts on one Linux machine: network namespaces on a private bridge. Needs root and iproute2."""

import secrets
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from foretype.protocol.errors import StartupError

_FORWARDING = "3"  # states of a bridge's port
_DISABLED = "0"


def _run(*command: str) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", str(error)).strip()
        raise StartupError(f"--namespaces needs Linux, root and iproute2 ({' '.join(command)}: {reason})") from None


@dataclass(frozen=True)
class Host:
    name: str  # of its namespace, and of its port on the bridge
    address: str

    @property
    def wrapper(self) -> tuple[str, ...]:
        return "ip", "netns", "exec", self.name

    def set_connected(self, connected: bool) -> None:
        """A disconnected host's packets are dropped, and its connections are not reset."""
        _run("bridge", "link", "set", "dev", self.name, "state", _FORWARDING if connected else _DISABLED)

    def set_isolated(self, isolated: bool) -> None:
        """Isolated hosts reach Redis, and not each other."""
        _run("bridge", "link", "set", "dev", self.name, "isolated", "on" if isolated else "off")


@contextmanager
def private_network(hosts: int) -> Iterator[tuple[str, list[Host]]]:
    """This machine's address on it, and the hosts. The range is the one that RFC 2544 sets aside for tests."""
    bridge = f"ft{secrets.token_hex(3)}"
    subnet = f"198.18.{secrets.randbelow(256)}"
    made = [Host(f"{bridge}-{number}", f"{subnet}.{number}") for number in range(2, hosts + 2)]
    with ExitStack() as cleanup:
        _run("ip", "link", "add", bridge, "up", "type", "bridge")
        cleanup.callback(_run, "ip", "link", "delete", bridge)
        _run("ip", "address", "add", f"{subnet}.1/24", "dev", bridge)
        for host in made:
            _run("ip", "netns", "add", host.name)
            cleanup.callback(_run, "ip", "netns", "delete", host.name)
            _run("ip", "link", "add", host.name, "type", "veth", "peer", "name", "eth0", "netns", host.name)
            cleanup.callback(_run, "ip", "link", "delete", host.name)
            _run("ip", "link", "set", host.name, "master", bridge, "up")
            _run("ip", "-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                _run("ip", "-n", host.name, "link", "set", device, "up")
        yield f"{subnet}.1", made
