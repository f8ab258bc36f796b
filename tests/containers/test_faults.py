"""`docker kill`, `pause` and `network disconnect` of each service, under traffic, against docs/failures.md."""

import json
import time
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import grpc
import pytest

from foretype.v1 import completion_pb2 as pb
from foretype.v1.completion_pb2_grpc import CompletionStub
from support.cluster import eventually
from support.compose import SERVICES, is_serving
from support.containers import engine
from support.traffic import steady_traffic

pytestmark = pytest.mark.containers
every_fault = pytest.mark.parametrize("fault", ["kill", "pause", "disconnect"])


@contextmanager
def suffering(container, fault):
    container.reload()
    [(name, place)] = container.attrs["NetworkSettings"]["Networks"].items()
    network = engine().networks.get(name)
    start, end = {
        "kill": (container.kill, lambda: (container.wait(), container.start())),
        "pause": (container.pause, container.unpause),
        "disconnect": (
            lambda: network.disconnect(container),
            lambda: network.connect(container, aliases=place["Aliases"]),
        ),
    }[fault]
    start()
    try:
        yield
    finally:
        end()


def is_member(compose, container):
    return container.id[:12] in [each["host"] for each in compose.members()]


def open_requests(compose):
    return sum(compose.metric(each, "foretype_open_requests") for each in compose.containers("gateway"))


def attempts_lost(compose, **labels):
    return sum(compose.metric(each, "foretype_attempts_lost_total", **labels) for each in compose.containers("gateway"))


@every_fault
@pytest.mark.parametrize("service", ["decode-worker", "prefill-worker"])
def test_a_worker(compose, answers, service, fault):
    """Each of the two in turn, so that one of them has work in hand."""
    compose.up(replicas=2)
    before = attempts_lost(compose, cause="worker")
    with steady_traffic(compose.address, compose.url, answers) as traffic:
        for worker in compose.containers(service):
            with suffering(worker, fault):
                eventually(lambda worker=worker: not is_member(compose, worker))
                traffic.wait_for_answers()
            compose.wait_until_ready()
    assert not traffic.errors and attempts_lost(compose, cause="worker") > before


@every_fault
def test_the_leading_scheduler(compose, answers, fault):
    compose.up(replicas=2)
    leader, standby = sorted(
        compose.containers("scheduler"), key=lambda each: -compose.metric(each, "foretype_scheduler_leader")
    )
    with steady_traffic(compose.address, compose.url, answers) as traffic:
        with suffering(leader, fault):
            eventually(lambda: compose.metric(standby, "foretype_scheduler_leader"))
            traffic.wait_for_answers()
        compose.wait_until_ready()
    assert not traffic.errors


@every_fault
def test_redis(compose, answers, fault):
    """Requests that arrive meanwhile wait for it too."""
    compose.up(replicas=2)
    with steady_traffic(compose.address, compose.url, answers) as traffic:
        with suffering(compose.containers("redis")[0], fault):
            eventually(lambda: not any(map(is_serving, compose.containers("gateway"))))
            eventually(lambda: open_requests(compose) == len(traffic.exact))  # every client is waiting
        compose.wait_until_ready()
    assert not traffic.errors


def test_the_health_checks_tell_when_redis_is_gone(compose):
    def results():
        containers = [compose.containers(name)[0] for name in SERVICES]
        return {each.exec_run(each.attrs["Config"]["Healthcheck"]["Test"][1:]).exit_code for each in containers}

    compose.up(replicas=2)
    assert results() == {0}
    with suffering(compose.containers("redis")[0], "pause"):
        eventually(lambda: results() == {1})


@every_fault
def test_a_gateway(compose, answers, fault):
    """Only the requests that it holds may suffer, and new clients are served by the other."""
    compose.up(replicas=2)
    gateway = compose.containers("gateway")[0]
    with steady_traffic(compose.address, compose.url, answers) as traffic:
        with suffering(gateway, fault):
            eventually(lambda: not is_member(compose, gateway))
            eventually(lambda: compose.gateways_in_use() == 1)
            with steady_traffic(compose.address, compose.url, answers) as newcomers:
                pass
            if fault != "pause":  # a frozen gateway's own requests wait for it
                traffic.wait_for_answers()
        compose.wait_until_ready()
    assert not newcomers.errors and len(traffic.errors) <= (0 if fault == "pause" else len(traffic.exact))


def test_requests_sent_to_a_gateway_that_was_just_cut_off_go_to_the_other(compose):
    """TCP sends no keep-alive probes while data is unacknowledged. By itself, it would repeat the data for minutes."""
    compose.up(replicas=2)
    [proxy], gateway = compose.containers("proxy"), compose.containers("gateway")[0]
    request = {"prompt": "x", "max_tokens": 2, "ignore_eos": True}
    with grpc.insecure_channel(compose.address) as channel, ExitStack() as until_the_end:

        def send_over_grpc():
            call = CompletionStub(channel).Complete(pb.CompleteRequest(**request), timeout=60)
            return lambda: sum(len(each.token_ids) for each in call)

        def send_over_http():
            connection = until_the_end.enter_context(closing(HTTPConnection(urlsplit(compose.url).netloc, timeout=60)))
            connection.request("POST", "/v1/completions", json.dumps(request))
            return lambda: json.load(connection.getresponse())["usage"]["completion_tokens"]

        def send_several():
            return [send() for send in (send_over_grpc, send_over_http) * 4]

        for count_tokens in send_several():  # leaves the proxy with idle connections to both gateways
            count_tokens()
        with suffering(proxy, "pause"):  # so that it has the requests before it hears of the cut
            waiting = send_several()
            until_the_end.enter_context(suffering(gateway, "disconnect"))
        assert [count_tokens() for count_tokens in waiting] == [2] * 8
    compose.wait_until_ready()


@every_fault
def test_the_proxy(compose, answers, fault):
    """Its clients' connections may break. Nothing stays behind in the cluster, and it serves again once it is back."""
    compose.up(replicas=2)
    with steady_traffic(compose.address, compose.url, answers) as traffic:
        with suffering(compose.containers("proxy")[0], fault):
            eventually(lambda: not open_requests(compose))
            time.sleep(3)  # so that its checks of the gateways are overdue
        compose.wait_until_ready()
    assert fault != "pause" or not traffic.errors
    eventually(lambda: not any(each.get("running") or each.get("kv_blocks_in_use") for each in compose.members()))
