"""The editing stream, through the Python client, bare gRPC and the Java example."""

import asyncio
import itertools
import json
import os
import queue
import random
import signal
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import grpc
import pytest

from foretype.bench.invented_edits import invent_recording
from foretype.bench.plugins import PLUGINS
from foretype.bench.recordings import play
from foretype.client import AsyncClient, Client, ForetypeError
from foretype.keys.editing import create_key, revoke_keys
from foretype.v1 import completion_pb2 as pb
from foretype.v1.completion_pb2_grpc import CompletionStub
from support.cluster import eventually
from support.deployment import ROOT
from support.programs import foretype, needs
from support.relay import relay_to
from support.streams import slow_cluster

SOURCE = (ROOT / "LICENSE").read_text() * 2
SHORT = {"max_tokens": 3, "ignore_eos": True, "workspace": False}  # so that Complete gives the same answer
ENDLESS = SHORT | {"max_tokens": 2000}


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.toml"
    secret = create_key(path, "team", "laptop", {})
    with slow_cluster(tiny, decode=1, api_keys=path, lease_s=10) as cluster:
        cluster.use_key(secret)
        yield cluster


@contextmanager
def bare_stream(cluster, address=None):
    """Gives a function that sends a message, or None for the end, and the call."""
    outgoing = queue.SimpleQueue()
    with grpc.insecure_channel(address or cluster.address) as channel:
        metadata = [("authorization", f"Bearer {cluster.api_key}")]
        call = CompletionStub(channel).Edit(iter(outgoing.get, None), metadata=metadata)
        yield lambda **fields: outgoing.put(pb.EditRequest(**fields) if fields else None), call
        outgoing.put(None)


def failure_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        list(call)
    return ForetypeError(failure.value)


def test_a_replay_sends_little_computes_no_more_than_anchored_windows_and_answers_as_complete_does(cluster):
    moments = list(itertools.islice(play(invent_recording(SOURCE, 120, random.Random(1))), 120))
    for typed in "a\nb\nc":  # lines that follow the middle marker
        text, cursor = moments[-1].text, moments[-1].cursor
        moments.append(replace(moments[-1], text=text[:cursor] + typed + text[cursor:], cursor=cursor + 1))
    sent, streamed, anchored, middles = [], 0, 0, set()
    with (
        relay_to([cluster.settings.grpc_port]) as relay,
        Client(f"127.0.0.1:{relay.port}", cluster.api_key) as client,
        client.open_document(moments[0].text, characters_before=1500, characters_after=400, **SHORT) as document,
    ):
        for number, moment in enumerate(moments):
            text, cursor, before = moment.text, moment.cursor, relay.bytes_sent
            document.set_text(text)
            answer = document.complete(cursor)
            sent.append(relay.bytes_sent - before)
            streamed += answer.usage.prompt_tokens - answer.usage.cached_tokens

            window = answer.window
            middles.add(window.middle_lines)
            fields = {"suffix": text[cursor : window.end], "middle_lines": window.middle_lines, "anchoring": False}
            same = cluster.client.complete(text[window.start : cursor], cache_salt="same", **fields, **SHORT)
            assert (same.text, same.usage.prompt_tokens) == (answer.text, answer.usage.prompt_tokens), number

            prefix, suffix = PLUGINS["chars"].window(moment)
            usage = cluster.client.complete(prefix[-1500:], suffix=suffix[:500], cache_salt="anchored", **SHORT).usage
            anchored += usage.prompt_tokens - usage.cached_tokens
    assert sent[0] > len(moments[0].text) and statistics.median(sent) < 200
    assert streamed <= anchored and len(middles) > 1


@pytest.mark.parametrize(
    ("unit", "encoding"), [("utf-16", "utf-16-le"), ("utf-8", "utf-8"), ("code-points", "utf-32-le")]
)
async def test_emoji_and_crlf_in_each_unit(cluster, unit, encoding):
    def length(text):
        return len(text.encode(encoding)) // len("a".encode(encoding))

    chance, text = random.Random(unit), "é = '😀'\r\nprint(é)\r\n"
    async with cluster.async_client() as client, client.open_document(text, unit, path="a.py", **SHORT) as document:
        for _ in range(8):
            start = chance.randrange(len(text))
            end, typed = min(start + chance.randrange(3), len(text)), chance.choice(["👩‍💻", "\r\n", "漢字", "x = 1"])
            document.edit(length(text[:start]), length(text[start:end]), typed)
            prefix, suffix = text[:start] + typed, text[end:]
            text = prefix + suffix
            answer = await document.complete(length(prefix))
            fields = {"suffix": suffix, "middle_lines": answer.window.middle_lines, "anchoring": False, "path": "a.py"}
            assert answer.text == (await client.complete(prefix, cache_salt="other", **fields, **SHORT)).text
            assert (answer.window.start, answer.window.end) == (0, length(text))


def test_each_change_supersedes_the_last_and_every_one_is_answered_in_order(cluster):
    with bare_stream(cluster) as (send, call):
        send(open={"text": "x = 1", "version": 7, "options": ENDLESS})
        send(change={"version": 8, "cursor": 5})
        responses = [next(call)]
        for version in range(9, 60):
            send(change={"version": version, "edits": [{"position": 0, "text": "y"}], "cursor": 3})
        send(change={"version": 60, "cursor": 2, "options": SHORT})
        send()
        responses += call
    assert responses[0].window.end == 5 and dict(call.initial_metadata())["x-request-id"]
    versions = [response.version for response in responses]
    endings = [(each.version, each.suggestion.finish_reason) for each in responses if each.suggestion.HasField("usage")]
    cancelled = [(version, pb.FINISH_REASON_CANCELLED) for version in range(8, 60)]
    assert versions == sorted(versions) and endings == [*cancelled, (60, pb.FINISH_REASON_LENGTH)]


def test_a_half_close_after_a_change_with_no_cursor_ends_the_call_well(cluster):
    with bare_stream(cluster) as (send, call):
        send(open={"text": "x = 1", "options": ENDLESS})
        send(change={"version": 1, "cursor": 5})
        send(change={"version": 2})
        send()
        *_, last = call
    assert call.code() is grpc.StatusCode.OK and last.suggestion.finish_reason == pb.FINISH_REASON_CANCELLED


async def test_the_client_supersedes_and_cancels_even_at_a_limit_of_one_open_request(cluster):
    cluster_key = cluster.api_key
    cluster.use_key(cluster.new_key("narrow", max_concurrent=1))
    try:
        async with cluster.async_client() as client, client.open_document("x = 1", **ENDLESS) as document:
            first = asyncio.create_task(document.complete(5))
            await asyncio.to_thread(eventually, lambda: cluster.statuses("decode")[0].running)
            second = document.stream(4)
            assert (await anext(second)).token_ids and (await first).finish_reason == "cancelled"
            await second.aclose()
            await asyncio.to_thread(eventually, lambda: not cluster.metric("foretype_open_requests"), 20)
            document.set_options(max_tokens=2)
            assert (await document.complete(3)).usage.completion_tokens == 2
    finally:
        cluster.use_key(cluster_key)


def test_reports_come_on_the_stream_and_count_under_the_key(cluster):
    with (
        Client(cluster.address, cluster.new_key("reporter")) as client,
        client.open_document("x", **SHORT) as document,
    ):
        answer = document.complete(1)
        assert cluster.metric("foretype_open_documents") == 1
        document.report(answer.request_id, "accepted", characters=1)
    assert cluster.metric('foretype_usage_suggestions_total{key="reporter",outcome="accepted"') == 1
    assert cluster.metric('foretype_usage_accepted_characters_total{key="reporter"') == 1
    eventually(lambda: cluster.metric("foretype_open_documents") == cluster.metric("foretype_document_bytes") == 0)


def test_a_refused_suggestion_leaves_the_document_open_and_a_revoked_key_closes_it(cluster):
    secret = cluster.new_key("slow", requests_per_second=0.001, burst=1)
    with Client(cluster.address, secret) as client, client.open_document("x", **SHORT) as document:
        document.complete(1)
        for _ in range(2):
            with pytest.raises(ForetypeError) as failure:
                document.complete(0)
            assert failure.value.reason == "rate_limited" and failure.value.retry_after_s > 100
        assert len(cluster.logged(message="opened a document", key="slow")) == 1
        revoke_keys(cluster.settings.api_keys, "slow", None, False)
        eventually(lambda: cluster.request("/v1/models", key=secret).status == 401)
        with pytest.raises(ForetypeError, match="revoked"):
            document.complete(0)


@pytest.mark.parametrize(
    ("messages", "reason", "named"),
    [
        ([{"change": {"version": 1}}], "invalid_request", "must be an Open"),
        ([{"open": {"options": {"model": "other"}}}], "model_not_found", "tiny"),
        ([{"open": {"options": {"model": "m" * 4_000_000 + "/tiny"}}}], "invalid_request", "model"),
        ([{"open": {"options": {"temperature": -1}}}], "invalid_request", "temperature"),
        ([{"open": {"characters_before": 10**6}}], "invalid_request", "characters_before"),
        ([{"open": {"text": "x" * 1_000_001}}], "too_large", "1000000"),
        ([{"open": {"text": "a"}}, {"change": {"version": 2}}], "out_of_step", "version 2 does not follow 0"),
        ([{"open": {"text": "a"}}, {"change": {"version": 1, "cursor": 2}}], "out_of_step", "position 2"),
        ([{"open": {}}, {"report": {"request_id": "?", "outcome": 1}}], "invalid_request", "id of a completion"),
    ],
    ids=lambda value: "",
)
def test_a_bad_message_ends_the_call_by_name(cluster, messages, reason, named):
    with bare_stream(cluster) as (send, call):
        for message in messages:
            send(**message)
        error = failure_of(call)
    assert error.reason == reason and named in str(error)
    assert cluster.logged(request_id=error.request_id, key="laptop", cause=str(error))


def test_idle_and_surplus_documents_are_closed_and_the_client_opens_them_again(cluster):
    with cluster.another_gateway(max_documents=1, document_idle_s=2) as (_, port):
        with bare_stream(cluster, f"127.0.0.1:{port}") as (send, call):
            send(open={"text": "x"})
            error = failure_of(call)
            assert (error.code.name, error.reason) == ("ABORTED", "document_closed") and "2 s" in str(error)
        with Client(f"127.0.0.1:{port}", cluster.api_key) as client:
            documents = [client.open_document(text, **SHORT) for text in ("one", "two")]
            for document in documents * 3:
                document.edit(0, 0, "x")
                text = document.text
                assert document.complete(len(text)).text == client.complete(text, suffix="", **SHORT).text
        assert any("--max-documents" in line["cause"] for line in cluster.logged(outcome="document_closed"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
@pytest.mark.parametrize("kind", ["threads", "asyncio"])
async def test_after_a_lost_gateway_the_client_opens_the_document_again(cluster, how, kind):
    options = SHORT | {"max_tokens": 80}
    texts = [f"{kind} {how} x", f"{kind} {how} y"]
    expected = [cluster.client.complete(text, suffix="", cache_salt="other", **options).text for text in texts]
    cluster.assert_clean()
    with cluster.another_gateway() as (gateway, port):
        ports = [port, cluster.settings.grpc_port]

        def lose_the_gateway():
            eventually(lambda: cluster.statuses("decode")[0].running)
            ports.pop(0)
            gateway.signal(how)

        with relay_to(ports) as relay, ThreadPoolExecutor() as pool:
            address, end, losing = f"127.0.0.1:{relay.port}", len(texts[0]), pool.submit(lose_the_gateway)
            if kind == "threads":
                with Client(address, cluster.api_key) as client, client.open_document(texts[0], **options) as document:
                    answers = [document.complete(end)]
                    document.edit(end - 1, 1, "y")
                    answers.append(document.complete(end))
            else:
                client = AsyncClient(address, cluster.api_key)
                async with client, client.open_document(texts[0], **options) as document:
                    answers = [await document.complete(end)]
                    document.edit(end - 1, 1, "y")
                    answers.append(await document.complete(end))
            losing.result()
        assert [answer.text for answer in answers] == expected and relay.connections == 2
        assert gateway.process.wait(20) == (0 if how == signal.SIGTERM else -how)  # sooner than its --drain-s


def test_the_benchmark_replays_over_the_stream(cluster, tiny, tmp_path):
    before = len(cluster.logged(message="opened a document"))
    flags = ["--model", tiny, "--api-key", cluster.api_key, "--editors", 2, "--edits", 5, "--output", tmp_path / "out"]
    result = foretype("bench", "edits", "--plugin", "stream", "--target", f"grpc://{cluster.address}", *flags)
    assert result.returncode == 0, result.stderr
    [point] = json.loads((tmp_path / "out").read_text())["series"][0]["points"]
    assert point["answered"] == 10 and len(cluster.logged(message="opened a document")) == before + 2


@needs("javac", "protoc", "grpc_java_plugin")
def test_the_java_example(cluster):
    def run(key):
        command = [ROOT / "examples/java/run", cluster.address, "s = '😀", "😁' "]
        variables = os.environ | {"FORETYPE_API_KEY": key, "LC_ALL": "C.UTF-8"}
        return subprocess.run(command, capture_output=True, env=variables, timeout=200)

    result = run(cluster.new_key("java"))
    assert result.returncode == 0, result.stderr
    prefixes = ["s = '😀😁", "s = '😀😁'", "s = '😀😁' "]
    answers = [cluster.client.complete(each, suffix="", max_tokens=12, stop="\n").text for each in prefixes]
    assert result.stdout.decode() == "".join(f"{typed}\t{text}\n" for typed, text in zip("😁' ", answers, strict=True))
    assert cluster.metric('foretype_usage_suggestions_total{key="java",outcome="shown"') == 3
    assert b"UNAUTHENTICATED: this API key is not valid" in run("wrong").stderr
