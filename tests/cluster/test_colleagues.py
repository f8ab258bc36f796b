"""What one key does to another of the same tenant: nothing that it can read, and nothing that shuts it out."""

import asyncio
import json
import random
import socket
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from foretype.client import Client, ForetypeError
from foretype.keys.editing import revoke_keys
from foretype.v1 import completion_pb2 as pb
from foretype.v1.completion_pb2_grpc import CompletionStub
from support.cluster import eventually, running_cluster
from support.deployment import ROOT

SOURCE = (ROOT / "LICENSE").read_text()
SLOTS, DOCUMENTS = 16, 32
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


@contextmanager
def serving(tiny, folder, **settings):
    tenants = {"alice": "team", "bob": "team", "carol": "open", "dave": "open", "erin": "also open"}
    tables = [f'[[key]]\nname = "{name}"\nsecret = "{name}"\ntenant = "{of}"\n' for name, of in tenants.items()]
    tables += [f'[[tenant]]\nname = "{name}"\nshare_cache = true\n' for name in ("open", "also open")]
    (folder / "keys.toml").write_text("\n".join(tables))
    with running_cluster(model=f"tiny={tiny}", api_keys=folder / "keys.toml", prefill=0, **settings) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    limits = {"max_open_requests": SLOTS, "max_documents": DOCUMENTS}
    with serving(tiny, tmp_path_factory.mktemp("keys"), **limits) as cluster:
        yield cluster


def overlapping_requests(seed, keys):
    """Who sends what, by which route. All type in the same few places, with the same few sessions and salts."""
    chance = random.Random(seed)
    cursors = [chance.randrange(1500, 9000) for _ in range(2)]
    for _ in range(40):
        cursor = chance.choice(cursors) + chance.choice([0, 0, 1, 2, 3, 30, 90])
        options = {"max_tokens": chance.choice([2, 6]), "seed": 1, "temperature": chance.choice([0, 0, 1])}
        options |= {
            "session": chance.choice(["", "", "main"]),
            "cache_salt": chance.choice([f"{seed}", f"{seed}", "a"]),
        }
        route = chance.choice(["plain", "infill", "http", "document"])
        yield chance.choice(keys), route, SOURCE[cursor - 1200 : cursor], SOURCE[cursor : cursor + 300], options


def answers_to(cluster, keys, requests):
    """Of each of these keys: the text and the usage of every request."""
    answers = {key: [] for key in keys}
    for key, route, prefix, suffix, options in requests:
        if key not in keys:
            continue
        if route == "http":
            reply = cluster.post(prefix, key, suffix=suffix, **options)
            answers[key].append((reply.text, reply.json["usage"]))
            continue
        with Client(cluster.address, key) as client:
            if route == "document":
                # A mixture stops its worker from afar, so how much that leaves cached depends on the timing.
                with client.open_document(prefix + suffix, workspace=False, **options) as document:
                    answer = document.complete(len(prefix))
            else:
                answer = client.complete(prefix, suffix=suffix if route == "infill" else None, **options)
        answers[key].append((answer.text, answer.usage))
    return answers


def test_each_key_gets_the_text_and_usage_that_it_gets_alone_on_a_fresh_server(cluster, tiny, tmp_path):
    requests = [each for seed in range(3) for each in overlapping_requests(seed, ["alice", "bob"])]
    requests += overlapping_requests(3, ["carol", "dave"])
    together = answers_to(cluster, ["alice", "bob", "carol", "dave"], requests)
    for private, sharing in (("alice", "carol"), ("bob", "dave")):
        with serving(tiny, tmp_path) as fresh:
            alone = answers_to(fresh, [private], requests) | answers_to(fresh, [sharing], requests)
        assert together[private] == alone[private]
        assert together[sharing] != alone[sharing]  # so these requests would show a shared cache


def test_a_secret_cannot_be_guessed_through_either_workers_cache_unless_its_tenant_shares(cluster):
    def cached(key, **options):
        with Client(cluster.address, key) as client:
            return client.complete(f'{SOURCE[:1500]}DB_PIN = "24430003"\n', max_tokens=2, **options).usage.cached_tokens

    prefiller = cluster.stack.spawn("prefill-worker", kv_cache_tokens=16384)
    cluster.wait_until_ready()
    assert [cached(key) > 0 for key in ("alice", "bob", "alice")] == [False, False, True]
    assert [cached(key) > 0 for key in ("carol", "dave", "erin")] == [False, True, False]
    assert cached("dave", cache_salt="private") == 0 and cluster.counter("prefill", "prefilled")
    cluster.stop(prefiller)
    eventually(lambda: not cluster.statuses("prefill"))


@pytest.mark.parametrize(
    ("first", "second", "salt", "cancels"),
    [("alice", "bob", "", False), ("carol", "dave", "", False), ("bob", "bob", "x", False), ("bob", "bob", "", True)],
)
def test_a_session_belongs_to_its_key_and_salt(cluster, first, second, salt, cancels):
    with Client(cluster.address, first) as one, Client(cluster.address, second) as other:
        running = one.stream(f"{second} {salt} {cancels}", session="main", **ENDLESS)
        next(running)
        for _ in range(2):  # the repeat is answered by the gateway, which then cancels by a message of its own
            other.complete("y", session="main", cache_salt=salt, max_tokens=1, temperature=0)
        *_, last = running
    assert last.finish_reason == (pb.FINISH_REASON_CANCELLED if cancels else pb.FINISH_REASON_LENGTH)


def listed(cluster, key):
    return json.loads(cluster.command("requests", "--json", "--key", key).stdout)["requests"]


def assert_others_are_served(cluster):
    for key in ("alice", "erin"):
        with Client(cluster.address, key) as client, client.open_document("x", max_tokens=1) as document:
            assert document.complete(1).usage.prompt_tokens
        assert cluster.post("x", key, max_tokens=1).status == 200


@pytest.mark.parametrize("ending", ["invalid_api_key", "cancelled_by_operator"])
async def test_silent_streams_take_nobodys_room_are_listed_and_end_with_their_key(cluster, ending):
    async def reason_for_the_end(call):
        with pytest.raises(grpc.RpcError) as failure:
            await call.read()
        return ForetypeError(failure.value).reason

    metadata = [("authorization", f"Bearer {cluster.new_key(ending, max_concurrent=1)}")]
    async with grpc.aio.insecure_channel(cluster.address) as channel:
        calls = [CompletionStub(channel).Edit(metadata=metadata) for _ in range(3 * DOCUMENTS)]
        await asyncio.gather(*(call.initial_metadata() for call in calls))
        assert [each["stage"] for each in await asyncio.to_thread(listed, cluster, ending)] == ["editing"] * DOCUMENTS
        await asyncio.to_thread(assert_others_are_served, cluster)
        if ending == "invalid_api_key":
            revoke_keys(cluster.settings.api_keys, ending, None, False)
        else:
            await asyncio.to_thread(cluster.command, "cancel", "--key", ending)
        reasons = await asyncio.gather(*map(reason_for_the_end, calls))
    assert set(reasons) == {"document_closed", ending} and reasons.count(ending) >= DOCUMENTS - 2
    assert cluster.metric("foretype_open_documents") == 0


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/reports", "/tokenize"])
def test_bodies_that_never_come_take_nobodys_room_are_listed_and_end_with_their_key(cluster, path):
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nX-Api-Key: {cluster.new_key(path)}\r\nContent-Length: 9\r\n\r\n"
    with ExitStack() as cleanup:
        address = "127.0.0.1", cluster.settings.http_port
        connections = [cleanup.enter_context(socket.create_connection(address, 20)) for _ in range(2 * SLOTS)]
        for connection in connections:
            connection.sendall(head.encode())
        share = SLOTS * 3 // 4
        eventually(lambda: len(cluster.logged(key=path, outcome="overloaded")) == 2 * SLOTS - share)
        assert [each["stage"] for each in listed(cluster, path)] == ["waiting"] * share
        with Client(cluster.address, "erin") as client:
            assert client.complete("x", max_tokens=1).usage.prompt_tokens
        assert cluster.post("x", "alice", max_tokens=1).status == 200
        revoke_keys(cluster.settings.api_keys, path, None, False)
        statuses = [connection.recv(12)[-3:] for connection in connections]
    assert sorted(statuses) == [b"401"] * share + [b"429"] * (2 * SLOTS - share)
    assert cluster.metric("foretype_open_requests") == 0
