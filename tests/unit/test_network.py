import socket
from contextlib import suppress

import pytest

from foretype.client import Client
from foretype.stack.processes import ProcessGroup
from foretype.startup.network import listen, reserved_port, stop_listening
from support.programs import foretype


def can_be_taken(port):
    """By a socket that does not ask to share it, as one that connects does not."""
    with socket.socket() as other, suppress(OSError):
        other.bind(("127.0.0.1", port))
        return True
    return False


def test_a_reserved_port_is_kept_for_its_server_across_a_restart():
    with reserved_port() as port:
        for _ in range(2):
            assert not can_be_taken(port)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
            with listen("127.0.0.1", port, "--port"):
                socket.create_connection(("127.0.0.1", port)).close()


def test_groups_that_start_together_share_no_port():
    with ProcessGroup() as one, ProcessGroup() as other:
        ports = [group.reserve_port() for group in (one, other) for _ in range(200)]
        assert len(set(ports)) == len(ports) and not any(map(can_be_taken, ports))


def test_a_server_that_stops_listening_keeps_its_connections_and_its_neighbours():
    with listen("127.0.0.1", 0, "--port") as server, listen("127.0.0.1", 0, "--port") as neighbour:
        address = server.getsockname()
        with socket.create_connection(address) as client, server.accept()[0] as accepted:
            stop_listening(address[1])
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)
            socket.create_connection(neighbour.getsockname()).close()
            accepted.sendall(b"?")
            assert client.recv(1) == b"?"
            client.sendall(b"!")
            assert accepted.recv(1) == b"!"


def test_an_empty_ca_is_refused_and_does_not_turn_tls_off(tmp_path, reserve_port):
    address, empty = f"127.0.0.1:{reserve_port()}", tmp_path / "ca.pem"
    empty.touch()
    assert "holds no PEM certificate" in foretype("complete", "x", "--address", address, "--tls-ca", empty).stderr
    with pytest.raises(ValueError, match="tls is empty"):
        Client(address, tls=b"")
