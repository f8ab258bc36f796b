"""What gRPC's users expect: ids in the metadata, details on errors, pushback, keepalive and deadlines."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from foretype.client import Client, ForetypeError
from foretype.v1 import completion_pb2 as pb
from foretype.v1.completion_pb2_grpc import CompletionStub
from support.cluster import eventually
from support.programs import needs
from support.relay import relay_to
from support.streams import slow_cluster

KEYS = """
key = [
    {tenant = "team", name = "laptop", secret = "laptop-key"},
    {tenant = "team", name = "slow", secret = "slow-key", requests_per_second = 0.001, burst = 1},
    {tenant = "team", name = "paced", secret = "paced-key", requests_per_second = 0.5, burst = 1},
    {tenant = "team", name = "old", secret = "old-key", expires = 2020-01-01},
]
"""
ENDLESS = {"prompt": "x", "max_tokens": 2000, "ignore_eos": True, "temperature": 1}
STOCK_RETRIES = {
    "maxAttempts": 4,
    "initialBackoff": "0.02s",
    "maxBackoff": "0.1s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["RESOURCE_EXHAUSTED", "UNAVAILABLE"],
}


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.toml"
    path.write_text(KEYS)
    settings = {"api_keys": path, "max_running": 1, "max_queue": 1, "lease_s": 10, "log_level": "debug"}
    with slow_cluster(tiny, decode=1, prefill=0, **settings) as cluster:
        cluster.use_key("laptop-key")
        yield cluster


@pytest.fixture
def complete(cluster):
    """Starts a call on a channel that retries as gRPC's documentation suggests."""
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": STOCK_RETRIES}]})
    with (
        grpc.insecure_channel(cluster.address) as plain,
        grpc.insecure_channel(cluster.address, [("grpc.service_config", config)]) as retrying,
    ):

        def start(key="laptop-key", retries=False, own_id=None, timeout=None, **fields):
            metadata = [("authorization", f"Bearer {key}"), *[("x-request-id", own_id)] * bool(own_id)]
            stub = CompletionStub(retrying if retries else plain)
            return stub.Complete(pb.CompleteRequest(**fields), metadata=metadata, timeout=timeout)

        yield start


@contextmanager
def busy_worker(complete):
    running = complete(**ENDLESS)
    next(running)
    yield
    running.cancel()


def details_of(call):
    with pytest.raises(grpc.RpcError):
        list(call)
    status = status_pb2.Status.FromString(dict(call.trailing_metadata())["grpc-status-details-bin"])
    assert (status.code, status.message) == (call.code().value[0], call.details())
    names = (detail.TypeName().removeprefix("google.rpc.") for detail in status.details)
    return {
        name: getattr(error_details_pb2, name).FromString(detail.value)
        for name, detail in zip(names, status.details, strict=True)
    }


def test_the_id_comes_first_also_for_a_call_that_is_queued(cluster, complete):
    with busy_worker(complete):
        queued = complete(prompt="y", max_tokens=1, own_id="mine-1")
        request_id = dict(queued.initial_metadata())["x-request-id"]
        [listed] = json.loads(cluster.command("requests", "mine-1", "--json").stdout)["requests"]
        assert (listed["id"], listed["stage"]) == (request_id, "queued")
    assert {response.request_id for response in queued} == {request_id}
    assert eventually(lambda: cluster.logged(request_id=request_id, client_request_id="mine-1", outcome="ok"))


def test_too_large_rate_limited_and_overloaded_differ_and_each_is_logged_with_its_caller(cluster, complete):
    list(complete("slow-key", prompt="x", max_tokens=1))
    with busy_worker(complete):
        queued = complete(**ENDLESS)
        queued.initial_metadata()
        calls = {
            ("TOO_LARGE", "laptop"): complete(prompt="x" * (5 << 20)),
            ("RATE_LIMITED", "slow"): complete("slow-key", prompt="x"),
            ("OVERLOADED", "laptop"): complete(prompt="z"),
        }
        for (reason, key), call in calls.items():
            details, trailers = details_of(call), dict(call.trailing_metadata())
            assert call.code().name == "RESOURCE_EXHAUSTED" and details["ErrorInfo"].reason == reason
            request_id = details["RequestInfo"].request_id
            assert (dict(call.initial_metadata()) or trailers)["x-request-id"] == request_id
            if reason == "TOO_LARGE":
                assert "RetryInfo" not in details and call.initial_metadata()
            else:
                wait_ms = str(details["RetryInfo"].retry_delay.ToMilliseconds())
                assert trailers["grpc-retry-pushback-ms"] == trailers["retry-after-ms"] == wait_ms
            [line] = cluster.logged(request_id=request_id, service="gateway")
            assert (line["cause"], line["tenant"], line["key"]) == (call.details(), "team", key)
            assert line["peer"].startswith("127.0.0.1:")
        assert cluster.logged(service="scheduler", cause="queue_full", tenant="team", key="laptop", peer=line["peer"])
        queued.cancel()


def test_refusals_outside_completions_are_logged_with_their_caller_too(cluster):
    old = {"Authorization": "Bearer old-key", "X-Forwarded-For": "192.0.2.7"}
    for path, body, headers, cause in (
        ("/v1/models", None, old, "expired"),
        ("/tokenize", {}, old, "expired"),
        ("/v1/completions", {}, old, "expired"),
        ("/v1/completions", {}, old | {"Origin": "https://example.com"}, "--allow-origins"),
        ("/nowhere", None, old, "no such route"),
    ):
        [line] = cluster.logged(request_id=cluster.request(path, body, headers=headers).headers["X-Request-Id"])
        assert (line["tenant"], line["key"], line["forwarded_for"]) == ("team", "old", "192.0.2.7")
        assert cause in line["cause"] and line["peer"].startswith("127.0.0.1:")
    with Client(cluster.address, "wrong") as client, pytest.raises(ForetypeError) as failure:
        client.models()
    assert cluster.logged(request_id=failure.value.request_id, method="ListModels", key="", outcome="invalid_api_key")


def test_a_stock_clients_retry_waits_for_the_pushback_and_succeeds(cluster, complete):
    for own_id in ("first", "second"):
        assert list(complete("paced-key", retries=True, own_id=own_id, prompt="x", max_tokens=1))
    eventually(lambda: cluster.logged(client_request_id="second", outcome="ok"))
    assert len(cluster.logged(client_request_id="second")) <= 3  # without the pushback, all four would be refused


def test_an_expired_deadline_is_no_cancelled_keystroke(cluster, complete):
    def counts():
        outcomes = ("deadline_exceeded", "cancelled")
        return [cluster.metric(f'foretype_requests_total{{outcome="{each}",protocol="grpc"') for each in outcomes]

    expired, cancelled = counts()
    for timeout in (0.3, 0.35, 0.4, 0.45, 1.234):
        with pytest.raises(grpc.RpcError):
            list(complete(timeout=timeout, **ENDLESS))
        cluster.assert_clean()
    call = complete(timeout=3000, **ENDLESS)
    next(call)
    call.cancel()
    cluster.assert_clean()
    assert counts() == [expired + 5, cancelled + 1]


def test_an_idle_clients_pings_are_welcome(cluster):
    """Every 1.5 s in place of 10, so that the fourth, which gRPC's default would not take, comes sooner."""
    options = {"keepalive_time_ms": 1500, "keepalive_permit_without_calls": 1, "http2.max_pings_without_data": 0}
    with (
        relay_to([cluster.settings.grpc_port]) as relay,
        grpc.insecure_channel(f"127.0.0.1:{relay.port}", [(f"grpc.{k}", v) for k, v in options.items()]) as channel,
    ):

        def ask():
            CompletionStub(channel).ListModels(pb.ListModelsRequest(), metadata=[("x-api-key", "laptop-key")])

        channel.subscribe(lambda _: None)  # or nothing would read the connection
        ask()
        time.sleep(0.5)
        before, ping_bytes = relay.bytes_sent, 17
        eventually(lambda: relay.bytes_sent >= before + 5 * ping_bytes, 30)
        ask()
        assert relay.connections == 1


def test_models_token_counts_and_logit_bias(cluster):
    client = cluster.client
    [model], [listed] = client.models(), cluster.request("/v1/models").json["data"]
    assert (model.name, model.context, model.revisions) == ("tiny", listed["max_model_len"], listed["revisions"])
    assert model.fill_in_the_middle and not model.problem
    texts = ["def f():\r\n    return '😀'", "a<|fim_middle|>b"]
    assert client.count_tokens(texts) == [client.complete(text, max_tokens=1).usage.prompt_tokens for text in texts]
    assert client.complete([5], max_tokens=3, logit_bias={77: 100}).token_ids == [77] * 3
    for refused, named in (
        (lambda: client.count_tokens("x" * 200_000), "131072"),
        (lambda: client.count_tokens("x", model="other"), "choose from: tiny"),
        (lambda: client.complete([5], logit_bias={77: 101}), "logit_bias"),
    ):
        with pytest.raises(ForetypeError, match=named):
            refused()


@needs("grpcurl")
def test_another_implementation_reads_the_details(cluster):
    command = ["grpcurl", "-plaintext", "-H", "x-api-key: laptop-key", "-d", '{"prompt": "x", "model": "other"}']
    result = subprocess.run([*command, cluster.address, "foretype.v1.Completion/Complete"], capture_output=True)
    assert b'"reason": "MODEL_NOT_FOUND"' in result.stderr


def test_the_python_client_repeats_a_queued_call_whose_gateway_is_killed(cluster, complete):
    ports = [cluster.reserve_port(), cluster.settings.grpc_port]
    gateway = cluster.stack.spawn("gateway", grpc_port=ports[0], http_port=cluster.reserve_port(), lease_s=2)
    cluster.wait_until_ready()
    with (
        relay_to(ports) as relay,
        Client(f"127.0.0.1:{relay.port}", "laptop-key") as client,
        ThreadPoolExecutor() as pool,
    ):
        with busy_worker(complete):
            answer = pool.submit(client.complete, "queued", max_tokens=2, ignore_eos=True)
            eventually(lambda: any(cluster.stack.snapshot().queues.values()))
            time.sleep(1)  # by when it has had its headers
            ports.pop(0)
            gateway.signal(signal.SIGSTOP)
            eventually(lambda: not any(cluster.stack.snapshot().queues.values()))  # the queue has room for only one
            cluster.stop(gateway)
        assert answer.result().usage.completion_tokens == 2
