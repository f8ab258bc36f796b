"""The proxy in front of two gateways."""

import json
import socket
import urllib.error

import grpc
import pytest

from foretype.client import Client, ForetypeError
from support import tokenizing
from support.cluster import eventually, fetch
from support.traffic import steady_traffic

pytestmark = pytest.mark.containers


def connections_from(gateway, port):
    """The other ends of the open connections to that port."""
    rows = [line.split() for line in gateway.exec_run("cat /proc/net/tcp /proc/net/tcp6").output.decode().splitlines()]
    return {row[2] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "01"}


def test_it_keeps_its_connections_to_a_gateway(compose):
    compose.up()
    [gateway] = compose.containers("gateway")
    seen = {8000: [], 50051: []}
    for _ in range(12):  # each from a new connection of the client's
        fetch(f"{compose.url}/v1/completions", {"prompt": "x", "max_tokens": 1})
        with Client(compose.address) as client:
            client.complete("x", max_tokens=1)
        for port, connections in seen.items():
            connections.append(connections_from(gateway, port))
    for connections in seen.values():
        assert set.intersection(*connections[2:8]) or set.intersection(*connections[6:])


def test_a_client_that_hangs_up_cancels_its_request(compose):
    compose.up()
    [gateway], [decoder] = compose.containers("gateway"), compose.containers("decode-worker")
    before = compose.metric(gateway, "foretype_requests_total", outcome="cancelled")
    body = json.dumps({"prompt": "never seen before", "max_tokens": 2000, "ignore_eos": True, "n": 8, "temperature": 1})
    host, port = compose.url.removeprefix("http://").split(":")
    with socket.create_connection((host, port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: compose.metric(decoder, "foretype_sequences"))
    eventually(lambda: not compose.metric(gateway, "foretype_open_requests"))
    assert compose.metric(gateway, "foretype_requests_total", outcome="cancelled") == before + 1


def test_it_passes_on_why_a_large_request_is_refused(compose):
    compose.up()
    with Client(compose.address) as client:
        with pytest.raises(ForetypeError, match="4194304") as refusal:
            client.complete("a" * 6_000_000)
        assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert client.complete("a" * 900_000, suffix="b", max_tokens=2, ignore_eos=True).token_ids
    with pytest.raises(urllib.error.HTTPError) as refusal:
        fetch(f"{compose.url}/v1/completions", {"prompt": "a" * 4_200_000})
    assert refusal.value.status == 413 and b"4194304" in refusal.value.read()


def test_it_says_so_when_no_gateway_is_running(compose):
    compose.up()
    compose.run("stop", "gateway")
    with pytest.raises(urllib.error.HTTPError) as refusal:
        fetch(f"{compose.url}/v1/completions", {"prompt": "x"})
    assert refusal.value.status == 503 and json.load(refusal.value)["error"]["message"] == "no gateway is running"
    with Client(compose.address) as client, pytest.raises(ForetypeError, match="no gateway is running") as refusal:
        client.complete("x")
    assert refusal.value.code == grpc.StatusCode.UNAVAILABLE


def test_gateways_that_stop_at_full_load_lose_no_call(compose, answers):
    compose.up(replicas=2)
    short = [(prompt, answer[:2]) for prompt, answer in answers[:8]]
    with steady_traffic(compose.address, compose.url, short) as traffic:
        for gateway in compose.containers("gateway"):
            gateway.stop(timeout=35)
            assert gateway.wait()["StatusCode"] == 0
            gateway.start()
            compose.wait_until_ready()
    assert not traffic.errors


def test_an_editor_keeps_its_anchor_and_type_through_between_gateways(compose):
    compose.up(replicas=2)
    text = tokenizing.source("argparse")

    def answered():
        return [compose.metric(each, "foretype_requests_total") for each in compose.containers("gateway")]

    def ask(cursor):
        body = {"prompt": text[cursor - 1000 : cursor], "suffix": text[-300:], "max_tokens": 2, "ignore_eos": True}
        usage = json.loads(fetch(f"{compose.url}/v1/completions", body))["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    before = answered()
    computed = [(ask(cursor), ask(cursor)) for cursor in range(9000, 9030)]
    # Not all 28: on a stalled machine, a gateway may give up waiting for the other. With no roaming it is none.
    assert sum(new < 12 and again == 0 for new, again in computed[2:]) >= 20, computed
    assert all(now >= then + 15 for then, now in zip(before, answered(), strict=True))
