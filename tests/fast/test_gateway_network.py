"""The gateway's state machines, over a network that loses, repeats and reorders messages, and whose members die."""

import asyncio
import logging
import random
import time
from collections import Counter

import grpc
import pytest

from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import Placed
from foretype.protocol.open_requests import Stage
from foretype.startup.settings import GatewaySettings
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.dispatch.attempt import Attempt, AttemptState
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.request import CompletionRequest, StopOptions
from foretype_gateway.response.completion import Completion
from foretype_gateway.rpc.editing import EditingStream
from support import tokenizing
from support.gateway_network import Network
from support.messages import make_request

WEIGHTS = {
    "advance": 30,
    "deliver": 30,
    "heartbeat": 6,
    "deliver_out_of_order": 3,
    "repeat": 3,
    "lose": 1,
    "kill_worker": 1,
    "kill_scheduler": 1,
}


@pytest.fixture(scope="module")
def new_network(tmp_path_factory, byte_tokenizer):
    settings = GatewaySettings(
        model=f"tiny={tokenizing.save_tokenizer_only(tmp_path_factory.mktemp('m'), byte_tokenizer)}"
    )
    catalog = Catalog(settings)
    return lambda seed: Network(settings, catalog, random.Random(seed))


@pytest.fixture(autouse=True)
def nothing_goes_wrong_inside(caplog):
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


async def misbehave(network, events):
    for name in network.chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=events):
        getattr(network, name)()
        await asyncio.sleep(0)


async def ask(network, prompt, length, n=1, opened=None):
    gateway = network.gateway
    request = CompletionRequest([prompt], n=n, ending=StopOptions(max_tokens=length, ignore_eos=True))
    with gateway.gate.open_completion(gateway.gate.new_call("grpc", "", {})) as open_call:
        if opened is not None:
            opened.append(open_call)
        chunks = await gateway.pipeline.complete(request, open_call, time.monotonic(), Completion.whole)
    return [[token.id for token in chunk.tokens] for chunk in chunks]


def assert_nothing_is_left(network):
    gateway = network.gateway
    [partition] = gateway.dispatcher._partitions
    assert not (gateway.dispatcher.running or gateway.dispatcher._parked or gateway._slots.in_use)
    assert not (partition.in_flight or partition.queued or partition.unconfirmed or gateway._open_calls._by_key)


async def test_every_answer_arrives_whole_and_once(new_network):
    later_attempts = 0
    for seed in range(150):
        network = new_network(seed)
        chance, asked = network.chance, {}
        for _ in range(6):
            prompt, length, n = [5, chance.randrange(6, 9)], chance.randint(1, 12), chance.choice([1, 1, 3])
            asked[asyncio.create_task(ask(network, prompt, length, n))] = [network.answer(prompt, length)] * n
            await misbehave(network, 25)
        await network.settle(asked)
        assert [task.result() for task in asked] == list(asked.values()), seed
        assert len(set(network.submitted)) == len(network.submitted), seed
        assert_nothing_is_left(network)
        later_attempts += sum(not attempt.endswith(".1") for attempt in network.submitted)
    assert later_attempts > 300


async def test_the_cluster_stops_working_for_a_client_that_hangs_up_at_any_moment(new_network):
    interrupted = 0
    for seed in range(150):
        network = new_network(seed)
        tasks = [asyncio.create_task(ask(network, [5, token], 200)) for token in range(6, 9)]
        for task in tasks:
            await misbehave(network, network.chance.randrange(30))
            interrupted += bool(network.work)
            task.cancel()
        await network.settle(tasks)
        assert not network.work, seed
        assert_nothing_is_left(network)
    assert interrupted > 300


async def test_a_request_is_listed_at_each_stage_that_it_reaches(new_network):
    network, opened, stages = new_network(0), [], []
    task = asyncio.create_task(ask(network, [5, 6], 20, opened=opened))
    await asyncio.sleep(0)
    for event in ("heartbeat", "deliver", "advance", "deliver", "advance", "deliver", "kill_worker", "kill_worker"):
        getattr(network, event)()
        stages.append(opened[0].summary("").stage)
    assert list(dict.fromkeys(stages)) == [Stage.WAITING, Stage.QUEUED, Stage.PREFILL, Stage.DECODE]
    network.workers.clear()
    network.heartbeat()
    assert opened[0].summary("").stage is Stage.WAITING and not task.done()
    task.cancel()


def test_an_attempt_never_goes_back():
    attempt = Attempt(make_request([5]), 0)
    attempt.place(Placed(attempt.id, "decode"))
    with pytest.raises(RuntimeError, match="from placed to queued"):
        attempt.move_to(AttemptState.QUEUED)
    attempt.move_to(AttemptState.ENDED)
    for state in AttemptState:
        with pytest.raises(RuntimeError):
            attempt.move_to(state)


class Editor:
    """Stands in for gRPC on both sides of an editing stream. A write takes some turns, and none may overlap another."""

    def __init__(self, network):
        gateway, self._chance = network.gateway, network.chance
        self.responses, self._incoming, self._is_writing = [], asyncio.Queue(), False
        self.stream = EditingStream(gateway._service._editing, gateway.gate.new_call("grpc", "", {}), self)
        self.serving = asyncio.create_task(self.stream.serve(self._incoming.get))

    def send(self, **fields):
        self._incoming.put_nowait(pb.EditRequest(**fields).SerializeToString() if fields else grpc.aio.EOF)

    async def send_headers(self):
        pass

    async def write(self, response):
        assert not self._is_writing
        self._is_writing = True  # if it is cancelled, this stays set, and the next write fails
        for _ in range(self._chance.choice([0, 1, 12])):
            await asyncio.sleep(0)
        self._is_writing = False
        self.responses.append(response)


OPTIONS = {"max_tokens": 5, "ignore_eos": True, "token_healing": False}
REPEATED = "".join(f"\nx = 1{digit}, b" for digit in range(9))  # so that counts often win, and runs follow each other


async def edit_at_random(network, editor):
    """Returns the versions that asked for a suggestion."""
    chance, asked = network.chance, []
    editor.send(open={"text": "x = 1" + REPEATED, "options": OPTIONS})
    for version in range(1, chance.randrange(2, 8)):
        kind = chance.choice(["cursor", "cursor", "cursor", "none", "open"])
        if kind == "open":
            editor.send(open={"text": "y = 2", "version": version, "options": OPTIONS})
        else:
            edits = [{"position": 5, "text": str(version)}]
            editor.send(change={"version": version, "edits": edits, "cursor": 6 if kind == "cursor" else None})
        asked += [version] * (kind == "cursor")
        await misbehave(network, chance.choice([0, 1, 10, 25, 60]))
    return asked


async def test_each_cursor_of_an_editing_stream_is_answered_once_and_in_order(new_network):
    endings = Counter()
    for seed in range(150):
        network = new_network(seed)
        editor = Editor(network)
        asked = await edit_at_random(network, editor)
        editor.send()
        await network.settle([editor.serving])
        editor.serving.result()
        versions = [each.version for each in editor.responses]
        last_messages = [each for each in editor.responses if each.suggestion.HasField("usage")]
        assert [each.version for each in last_messages] == asked and versions == sorted(versions), seed
        assert [each.version for each in editor.responses if each.HasField("window")] == asked, seed
        assert network.gateway._service.documents.count == network.gateway._service.documents.size_bytes == 0
        assert_nothing_is_left(network)
        endings.update(each.suggestion.finish_reason for each in last_messages)
    assert min(endings[pb.FINISH_REASON_LENGTH], endings[pb.FINISH_REASON_CANCELLED]) > 50


async def test_a_stream_that_is_closed_at_any_moment_ends_with_that_error(new_network):
    for seed in range(150):
        network = new_network(seed)
        editor = Editor(network)
        await edit_at_random(network, editor)
        error = RequestError(Fault.DOCUMENT_CLOSED, "closed")
        editor.stream.close(error)
        await network.settle([editor.serving])
        assert editor.serving.exception() is error and not editor._is_writing, seed
        assert network.gateway._service.documents.count == 0
        assert_nothing_is_left(network)
