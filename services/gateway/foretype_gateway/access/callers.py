"""Tells the callers of a gateway without keys apart, so that none can probe another's cache or cancel their session."""

import ipaddress
import os
import socket
import struct
from functools import cache, lru_cache

from foretype.startup.settings import GatewaySettings
from foretype_gateway.access.call import Call

# From sock_diag(7), by which `ss` finds a socket's owner. It takes microseconds, and /proc/net/tcp milliseconds.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_LISTEN, _ANY = 4, 20, 1, 10, 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")
_REPLY = struct.Struct("=4xH10xxB62xII")  # the message's type; the socket's state, user and inode


class Callers:
    def __init__(self, settings: GatewaySettings) -> None:
        self._has_keys = settings.api_keys is not None
        self._host = settings.host
        self._ports = {"http": settings.http_port, "grpc": settings.grpc_port}

    def name(self, call: Call) -> str:
        """The caller's account on this machine or else its address, and the address that it forwards for.

        Any client can claim to be a proxy, so a forwarded address only divides what its peer has. With keys the name
        is empty: the key says who calls, from whichever address.
        """
        if self._has_keys or not call.peer:
            return ""
        host, question = _peer(call.peer, self._host, self._ports[call.protocol])
        user = _owner(question) if question else None
        return f"{host if user is None else user} {_forwarded_host(call)}"


def _forwarded_host(call: Call) -> str:
    """The nearest proxy writes the last entry. Earlier ones are the client's own word."""
    if "x-forwarded-for" not in call.headers:
        return ""
    get_all = getattr(call.headers, "getall", None)  # HTTP's may repeat; of gRPC's, only the last is kept
    header = get_all("x-forwarded-for")[-1] if get_all else call.headers["x-forwarded-for"]
    entry = str(header)[-128:].rpartition(",")[2].strip()
    has_port = entry.count(":") == 1 or "]:" in entry  # which changes with each connection
    return entry.rpartition(":")[0] if has_port else entry


@lru_cache(maxsize=4096)
def _peer(peer: str, own_host: str, own_port: int) -> tuple[str, bytes]:
    """Its host, and on loopback the message that asks the kernel about its end of the connection."""
    host, _, port = peer.rpartition(":")
    address = ipaddress.ip_address(host.strip("[]"))
    address = getattr(address, "ipv4_mapped", None) or address
    if not address.is_loopback:
        return str(address), b""
    if address.version == 6:
        family, target = socket.AF_INET6, address.packed
    else:
        family, target = socket.AF_INET, socket.inet_aton(own_host if own_host.startswith("127.") else "127.0.0.1")
    body = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY)
    body += struct.pack("!HH16s16sIII", int(port), own_port, address.packed, target, 0, _ANY, _ANY)
    return str(address), _HEADER.pack(_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + body


def _owner(question: bytes) -> int | None:
    """The user id. The answer is never kept, as another user may get the same port next."""
    if not (kernel := _netlink(os.getpid())):
        return None
    try:
        kernel.send(question)  # which the kernel answers before it returns
        kind, state, user, inode = _REPLY.unpack_from(kernel.recv(1024))
    except (OSError, struct.error):
        return None
    # A socket that its process has closed has no inode, and may be shown as root's.
    return int(user) if kind == _SOCK_DIAG_BY_FAMILY and state != _TCP_LISTEN and inode else None


@cache
def _netlink(_process: int) -> socket.socket | None:
    """None except on Linux, and where a sandbox forbids it."""
    try:
        return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG)
    except (AttributeError, OSError):
        return None
