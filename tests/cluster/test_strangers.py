"""Callers of a gateway without keys cannot find out what the others have sent."""

import http.client
import json
import os
import socket
from contextlib import closing

import pytest

from support.cluster import running_cluster
from support.deployment import ROOT

SOURCE = (ROOT / "LICENSE").read_text()


@pytest.fixture(scope="module")
def cluster(tiny):
    with running_cluster(model=f"tiny={tiny}", prefill=0) as cluster:
        yield cluster


def is_cached(cluster, prompt, headers=(), user=None):
    with closing(http.client.HTTPConnection("127.0.0.1")) as connection:
        connection.sock = socket.socket()
        if user is not None:
            os.fchown(connection.sock.fileno(), user, -1)
        connection.sock.connect(("127.0.0.1", cluster.settings.http_port))
        connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, "max_tokens": 2}), dict(headers))
        return json.load(connection.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_clients_of_a_proxy_have_a_cache_each(cluster):
    clients = "192.0.2.1", "192.0.2.2", "192.0.2.1"
    assert [is_cached(cluster, SOURCE[:900], {"X-Forwarded-For": each}) for each in clients] == [False, False, True]


def test_an_account_has_one_cache_on_both_protocols(cluster):
    cluster.client.complete(SOURCE[1000:1900], max_tokens=2)
    assert is_cached(cluster, SOURCE[1000:1900])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket to another account")
def test_accounts_on_the_gateways_machine_have_a_cache_each(cluster):
    assert [is_cached(cluster, SOURCE[2000:2900], user=user) for user in (1001, 1002, 1001)] == [False, False, True]
