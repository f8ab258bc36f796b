"""The dispatcher, choices and editing streams of a gateway that runs in this process, and so can be told anything."""

import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import grpc
import msgspec
import pytest

from foretype.client import AsyncClient, ForetypeError
from foretype.protocol.errors import RequestError
from foretype.protocol.messages import EditorFound, FindEditor, Placed, Purged, Tokens
from foretype.startup.service import until
from foretype.startup.settings import GatewaySettings
from foretype.v1 import completion_pb2 as pb
from foretype_gateway import metrics
from foretype_gateway.main import Gateway
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.rpc.documents import OpenDocuments
from foretype_gateway.rpc.editing import EditingStream
from foretype_gateway.rpc.pacing import Pacer
from support.cluster import running_cluster

SHORT = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(tiny):
    with running_cluster(model=f"tiny={tiny}", prefill=0, partitions=2) as cluster:
        yield cluster


@pytest.fixture
async def gateway(cluster, tiny, reserve_port):
    """With `client`, and `tamper`, which changes or drops each message before the gateway sees it."""
    settings = GatewaySettings(
        model=f"tiny={tiny}",
        redis_url=cluster.settings.redis_url,
        lease_s=cluster.settings.lease_s,
        partitions=2,
        type_through_mb=0,
        grpc_port=reserve_port(),
        http_port=reserve_port(),
    )
    gateway = Gateway(settings, Catalog(settings))
    gateway.tamper, gateway.deliver = lambda message: message, gateway.on_message
    gateway.on_message = lambda message, at: (seen := gateway.tamper(message)) and gateway.deliver(seen, at)
    running = asyncio.create_task(gateway.run())
    await until(lambda: all(link.connected for link in gateway.links) and not gateway.availability.problem())
    async with AsyncClient(f"127.0.0.1:{settings.grpc_port}") as gateway.client:
        yield gateway
    assert not running.done()
    running.cancel()
    with suppress(asyncio.CancelledError):
        await running


def once(kind, change):
    """Tampers with the first message of this kind."""
    changed = []

    def tamper(message):
        if changed or not isinstance(message, kind):
            return message
        changed.append(message)
        return change(message)

    return tamper


def count(counter, label):
    return counter.labels(label)._value.get()


async def test_tokens_whose_placed_was_lost_make_another_attempt(gateway):
    expected = await gateway.client.complete("lost", **SHORT)
    before = count(metrics.ATTEMPTS_LOST, "gap")
    gateway.tamper = once(Placed, lambda _: None)
    assert (await gateway.client.complete("lost", **SHORT)).token_ids == expected.token_ids
    assert count(metrics.ATTEMPTS_LOST, "gap") == before + 1


async def test_a_handler_that_fails_makes_the_gateway_join_again_and_loses_no_request(gateway, caplog):
    expected = await gateway.client.complete("fault", **SHORT)
    ids = {link.id for link in gateway.links}
    gateway.tamper = once(Tokens, lambda _: 1 / 0)
    assert (await gateway.client.complete("fault", **SHORT)).token_ids == expected.token_ids
    await until(lambda: all(link.connected for link in gateway.links))
    assert len({link.id for link in gateway.links} - ids) == 1 and "ZeroDivisionError" in caplog.text


async def test_output_that_cannot_be_used_fails_only_its_own_request(gateway):
    def spoil(message):
        message.outputs[0].tokens = [10**9]
        return message

    gateway.tamper = once(Tokens, spoil)
    asked = (gateway.client.complete(f"x{number}", **SHORT) for number in range(4))
    answers = await asyncio.gather(*asked, return_exceptions=True)
    assert [answer.reason for answer in answers if isinstance(answer, ForetypeError)] == ["internal"]


async def test_an_answer_ends_when_its_worker_ends_it_sooner_than_the_gateway_would(gateway):
    def end_it(message):
        message.outputs[0].done = True
        return message

    gateway.tamper = once(Tokens, end_it)
    answer = await asyncio.wait_for(gateway.client.complete([5, 6], max_tokens=200, ignore_eos=True), 60)
    assert answer.finish_reason == "stop" and answer.usage.completion_tokens < 200


@pytest.mark.parametrize("was_placed", [True, False])
async def test_a_missing_entry_counts_as_purged_only_if_no_placed_comes_before_a_later_heartbeat(gateway, was_placed):
    held = []
    gateway.tamper = held.append
    asking = asyncio.create_task(gateway.client.complete("purge", **SHORT))
    await until(lambda: any(isinstance(message, Purged) for message in held))
    assert not asking.done() and isinstance(held[0], Placed)
    partition = int(held[0].decode_worker.partition("@")[2])
    for message in sorted(held, key=lambda message: not isinstance(message, Purged)):
        if was_placed or isinstance(message, Purged):
            gateway.deliver(message, partition)
    if was_placed:
        gateway.tamper = lambda message: message
        assert (await asking).usage.completion_tokens == 6
    else:
        with pytest.raises(ForetypeError, match="operator removed"):
            await asking


async def test_a_heartbeat_looks_only_at_the_requests_that_its_news_may_concern(gateway, monkeypatch):
    dispatcher, checked = gateway.dispatcher, []
    gateway.tamper = lambda message: None if isinstance(message, Tokens) else message
    asked = [asyncio.create_task(gateway.client.complete("x", session=str(each), **SHORT)) for each in range(40)]
    await until(lambda: sum(attempt.is_on_workers for attempt, _ in dispatcher._in_flight.values()) == 40)
    monkeypatch.setattr(dispatcher, "_check_placement", lambda attempt, *_: checked.append(attempt.partition))
    view = dispatcher._partitions[1].view
    dispatcher.on_cluster(replace(view, as_of=time.monotonic()))
    assert not checked
    dispatcher.on_cluster(replace(view, members=dict(view.members)))
    assert set(checked) == {1} and len(checked) < 40
    for task in asked:
        task.cancel()


async def test_a_worker_that_no_heartbeat_has_listed_is_lost_at_the_next_one(gateway):
    before = count(metrics.ATTEMPTS_LOST, "worker")
    gateway.tamper = once(Placed, lambda placed: msgspec.structs.replace(placed, prefill_worker="prefill-gone"))
    dispatcher = gateway.dispatcher
    on_output, dispatcher._on_output = dispatcher._on_output, lambda *_: None
    asking = asyncio.create_task(gateway.client.complete("unlisted", **SHORT))
    lose = dispatcher._lose
    dispatcher._lose = lambda *loss: (setattr(dispatcher, "_on_output", on_output), lose(*loss))
    assert (await asking).usage.completion_tokens == 6 and count(metrics.ATTEMPTS_LOST, "worker") == before + 1


class MovingEditor:
    """Asks the gateway in this process (`here`) or the cluster's (`there`). `seen` has the kinds of message to here."""

    def __init__(self, gateway, cluster):
        self._gateway, self._cluster, self._session = gateway, cluster, secrets.token_hex()
        self.seen = []
        gateway.tamper = lambda message: self.seen.append(type(message)) or message

    async def here(self):
        return await self._gateway.client.complete(self._session, session=self._session, **SHORT)

    async def there(self):
        return await asyncio.to_thread(self._cluster.client.complete, self._session, session=self._session, **SHORT)


@pytest.fixture
async def editor(gateway, cluster):
    """A new one, once the other gateway has learned of this one."""
    probe = MovingEditor(gateway, cluster)
    async with asyncio.timeout(60):
        while FindEditor not in probe.seen:
            await probe.here()
            await probe.there()
    return MovingEditor(gateway, cluster)


async def test_a_failed_hand_over_of_an_editor_is_counted_and_the_editor_is_served(gateway, editor):
    before = count(metrics.HANDOVERS_FAILED, "unreadable")
    await editor.there()
    gateway.tamper = once(EditorFound, lambda found: EditorFound(found.question, b"?"))
    assert (await editor.here()).usage.completion_tokens == 6
    assert count(metrics.HANDOVERS_FAILED, "unreadable") == before + 1


async def test_an_editor_that_comes_back_before_the_directory_shows_its_move_is_fetched(gateway, editor):
    await editor.there()
    with patch.object(gateway.editor_sync, "claim"):  # as if it were still on its way to Redis
        await editor.here()
    await editor.there()
    assert editor.seen.count(FindEditor) == 1
    await editor.there()
    assert editor.seen.count(FindEditor) == 1


async def test_a_gateway_that_could_not_look_an_editor_up_fetches_it_the_next_time(gateway, editor):
    await editor.there()
    with patch.object(gateway.editor_sync._directory, "look_up", side_effect=TimeoutError):
        await editor.here()
    await editor.here()
    assert editor.seen.count(EditorFound) == 1


class Client:
    """Stands in for gRPC on both sides of an editing stream."""

    def __init__(self, gateway, documents=None, pacer=None):
        self.documents = documents or OpenDocuments(10, 1 << 30)
        self.responses, self._incoming = [], asyncio.Queue()
        shared = gateway._service._editing._replace(documents=self.documents, pacers={b"": pacer or Pacer()})
        self.stream = EditingStream(shared, gateway.gate.new_call("grpc", "", {}), self)
        self.serving = asyncio.create_task(self.stream.serve(self._incoming.get))

    def send(self, **fields):
        self._incoming.put_nowait(pb.EditRequest(**fields).SerializeToString() if fields else grpc.aio.EOF)

    async def send_headers(self):
        pass

    async def write(self, response):
        await asyncio.sleep(0.001)
        self.responses.append(response)


async def test_a_key_that_sends_too_much_waits_and_its_waiting_message_is_counted(gateway):
    client = Client(gateway, pacer=Pacer(bytes_per_s=1, burst_bytes=2 << 20))
    client.send(open={"text": "x"})
    edits = [{"text": "y"}] * 1024
    for version in range(1, 4):
        client.send(change={"version": version, "edits": edits, "cursor": 0 if version == 3 else None})
    waiting = pb.EditRequest(change={"version": 3, "edits": edits, "cursor": 0}).ByteSize()
    await until(lambda: client.documents.size_bytes >= 4 * 2049 + waiting)
    assert client.stream._document.version == 2 and not client.responses
    client.stream.close(RequestError(None, "revoked"))
    with pytest.raises(RequestError, match="revoked"):
        await client.serving
