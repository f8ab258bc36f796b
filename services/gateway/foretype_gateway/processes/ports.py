"""Keeps the gateway's ports for its own processes."""

import socket

from foretype.startup.network import listen


def hold_port(host: str, port: int, flag: str) -> socket.socket:
    """A socket that takes no connections, and beside which only sockets with SO_REUSEPORT can be bound.

    The gateway's processes have that option, and the first socket of another gateway has not. So another gateway is
    refused even while none of our processes listens.
    """
    holder = listen(host, port, flag)  # without SO_REUSEPORT, so of two gateways that start at once only one succeeds
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # or a socket that does not listen keeps nobody out
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.shutdown(socket.SHUT_RD)  # it stops listening, and stays bound
    return holder
