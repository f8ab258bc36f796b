"""Listening sockets."""

import errno
import ipaddress
import socket

from foretype.errors import StartupError


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`flag` is the setting to name if that fails."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} is taken; stop what listens there, or choose another with {flag}"
            ) from None
        raise StartupError(f"cannot listen on {host} port {port} ({flag}): {error.strerror}") from None


def free_port() -> int:
    with listen("127.0.0.1", 0, "") as probe:
        port: int = probe.getsockname()[1]
    return port


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
