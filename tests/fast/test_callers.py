"""Who counts as one caller on a gateway without keys."""

import os
import socket

import pytest
from multidict import CIMultiDict

from foretype.startup.network import join_address
from foretype.startup.settings import GatewaySettings
from foretype_gateway.access.call import Call
from foretype_gateway.access.callers import Callers


def name(peer, *forwarded, **settings):
    headers = CIMultiDict(("X-Forwarded-For", each) for each in forwarded)
    return Callers(GatewaySettings(**settings)).name(Call("id", "http", peer, headers))


def test_a_caller_is_its_host_on_any_port():
    assert name("192.0.2.1:5000") == name("192.0.2.1:5001") == name("[::ffff:192.0.2.1]:5002") != name("192.0.2.2:5000")


def test_only_the_nearest_proxy_is_believed_and_only_about_its_own_clients():
    proxy, client = "192.0.2.9:5000", "192.0.2.1"
    assert name(proxy, client) == name(proxy, f"{client}:6000") == name(proxy, "forged", f"forged, {client}")
    assert name(proxy, client) not in (name(proxy, client, "192.0.2.2"), name("192.0.2.2:5000", client))
    assert name(proxy, client) != name(f"{client}:5000")


def test_a_key_is_the_same_from_anywhere(tmp_path):
    (keys := tmp_path / "keys.toml").write_text("key = []")
    assert name("192.0.2.1:5000", api_keys=keys) == name("192.0.2.2:5000", "192.0.2.3", api_keys=keys)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_on_loopback_a_caller_is_its_account_while_it_is_connected(host):
    with socket.create_server((host, 0)) as server:
        settings = {"host": host, "http_port": server.getsockname()[1]}
        with socket.create_connection(server.getsockname()) as client:
            peer = join_address(*client.getsockname())
            assert name(peer, **settings).split() == [str(os.geteuid())]
        assert name(peer, **settings).split() == [peer.partition(":")[0]]
