"""A TCP relay on loopback, which stands in for a name in DNS or for a load balancer."""

import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass


@dataclass
class Relay:
    port: int
    bytes_sent: int = 0  # by its clients
    connections: int = 0


@contextmanager
def relay_to(ports):
    """Leads new connections to whichever port is first in the list by then, and leaves open ones where they are."""

    def pump(source, target, is_client):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                relay.bytes_sent += len(data) * is_client
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()

    def accept():
        with suppress(OSError):
            while True:
                client = listener.accept()[0]
                try:
                    server = socket.create_connection(("127.0.0.1", ports[0]))
                except ConnectionRefusedError:
                    client.close()
                    continue
                relay.connections += 1
                for source, target in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=pump, args=(source, target, source is client), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = Relay(listener.getsockname()[1])
        threading.Thread(target=accept, daemon=True).start()
        yield relay
