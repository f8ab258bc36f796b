"""`docker kill`, `pause` and `network disconnect` of each service, under traffic, against docs/failures.md."""

import time
from contextlib import contextmanager

import pytest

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
    eventually(lambda: not any(each["running"] or each["kv_blocks_in_use"] for each in compose.members()))
