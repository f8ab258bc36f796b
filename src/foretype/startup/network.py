"""Addresses and listening sockets."""

import errno
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from foretype.protocol.errors import StartupError


def listen(host: str, port: int, flag: str, shared: bool = False) -> socket.socket:
    """`flag` is the setting to name if that fails. The kernel spreads connections over `shared` sockets of one port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(
            (host, port), family=family, backlog=2048, reuse_port=shared, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} is taken; stop what listens there, or choose another with {flag}"
            ) from None
        raise StartupError(f"cannot listen on {host} port {port} ({flag}): {error.strerror}") from None


def stop_listening(port: int) -> None:
    """Refuses new connections to a server in this process that does not give out its sockets. Open ones go on."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # most are no sockets, and some have been closed since
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as found:
                    listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if listens and found.family in (socket.AF_INET, socket.AF_INET6) and found.getsockname()[1] == port:
                        found.shutdown(socket.SHUT_RD)


@contextmanager
def reserved_port() -> Iterator[int]:
    """For a process that will listen on it later, and again after a restart.

    A port that is only found free can be gone by then. This one stays bound, so the kernel picks it for no other
    socket. Nothing listens on it, and so a server can still bind it, with the usual SO_REUSEADDR.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))  # on every address, as the server's is not known here
        yield holder.getsockname()[1]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def is_this_host(address: str) -> bool:
    """For HOST:PORT or a URL. No proxy can reach such an address for us."""
    try:
        host = urlsplit("//" + address.rpartition("://")[2].lstrip("/")).hostname or ""
    except ValueError:
        return False
    return is_loopback(host) or host in ("0.0.0.0", "::")


def read_ca(path: Path, setting: str) -> bytes:
    """The certificates that a client is to trust. `setting` is named if there are none."""
    try:
        certificates = path.expanduser().read_bytes()
    except OSError as error:
        raise StartupError(f"{setting}: cannot read {path}: {error.strerror}") from None
    if b"CERTIFICATE-----" not in certificates:
        raise StartupError(f"{setting}: {path} holds no PEM certificate")
    return certificates


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_towards(url: str) -> str:
    """This host's address on its route to the first host of a URL. Nothing is sent."""
    host = urlsplit("//" + url.partition("://")[2].rpartition("@")[2].split(",")[0]).hostname or "127.0.0.1"
    try:
        family, _, _, _, peer = socket.getaddrinfo(host, 6379, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(peer)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise StartupError(
            f"--handoff-host auto finds no route to {host} ({error.strerror}); give an address"
        ) from None
