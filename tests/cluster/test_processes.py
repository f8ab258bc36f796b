"""A gateway of several processes."""

import json
import shutil
import signal
import ssl
import sys
import urllib.request
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from foretype.client import Client
from support.cluster import HEALTHY, eventually, running_cluster
from support.programs import self_signed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

ANSWERED = 'foretype_requests_total{outcome="ok",protocol="http"}'
ONE_MISSING = ["only 1 of this gateway's 2 processes can serve"]


@pytest.fixture(scope="module")
def cluster(tiny):
    with running_cluster(model=f"tiny={tiny}", prefill=0, processes=2) as cluster:
        yield cluster


def processes_of(gateway):
    return psutil.Process(gateway.process.pid).children()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def get(connection, path):
    connection.request("GET", path)
    return connection.getresponse().read().decode()


def connection_to(process, port):
    """The kernel chooses the process, so this connects until it has chosen that one."""

    def connect():
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        get(connection, "/health")
        if any(each.raddr == connection.sock.getsockname() for each in process.net_connections()):
            return connection
        connection.close()

    return closing(eventually(connect))


def counts(exposition):
    families = list(text_string_to_metric_families(exposition))
    assert len({family.name for family in families}) == len(families)
    samples = [sample for family in families if family.type != "gauge" for sample in family.samples]
    by_series = {(each.name, *sorted(each.labels.items())): each.value for each in samples}
    assert len(by_series) == len(samples)
    return by_series


@pytest.fixture
def spawn(cluster):
    """Starts another gateway of two processes, on ports of its own."""
    with ExitStack() as cleanup:

        def spawn(**settings):
            ports = {"http_port": cluster.reserve_port(), "grpc_port": cluster.reserve_port()}
            gateway = cluster.stack.spawn("gateway", **ports | settings)
            cleanup.callback(cluster.stop, gateway)
            eventually(lambda: gateway not in cluster.stack.absent())
            return gateway, ports["http_port"], ports["grpc_port"]

        yield spawn


def complete(connection, prompt):
    connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, "max_tokens": 4}))
    return json.load(connection.getresponse())["choices"][0]["text"]


def metric(connection, name):
    lines = get(connection, "/metrics").splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))


def test_an_editor_keeps_its_suggestions_among_the_processes_without_redis(cluster):
    first, second = processes_of(*cluster.stack.children("gateway"))
    with connection_to(first, cluster.settings.http_port) as one, connection_to(second, one.port) as other:
        for number, (here, there) in enumerate([(one, other), (other, one)] * 2):
            assert complete(here, f"x{number} =") == complete(there, f"x{number} =")
        eventually(lambda: metric(one, "foretype_typed_through_total") == 4)
        assert metric(other, "foretype_active_editors") == 4
    with cluster.redis() as redis:
        assert not redis.keys("*editors*")


def test_a_process_that_dies_is_replaced_and_no_count_goes_back(cluster, spawn):
    gateway, port, _ = spawn(lease_s=2)
    doomed, survivor = processes_of(gateway)
    with connection_to(doomed, port) as lost, connection_to(survivor, port) as kept:
        for connection in (lost, lost, kept):
            complete(connection, "y =")
        eventually(lambda: metric(kept, ANSWERED) == 3)
        earlier = counts(get(lost, "/metrics"))
        doomed.kill()
        [replacement] = eventually(lambda: set(processes_of(gateway)) - {doomed, survivor})
        with connection_to(replacement, port) as new:
            later = counts(get(new, "/metrics"))
            assert all(later[series] >= count for series, count in earlier.items())
            assert complete(new, "y =") == complete(kept, "y =")
        eventually(lambda: metric(kept, ANSWERED) == 5)
    assert f"process {doomed.pid} was killed by SIGKILL" in cluster.log()


def test_the_processes_share_a_metrics_port_that_no_other_gateway_can_take(cluster, spawn, tiny):
    metrics_port = cluster.reserve_port()
    gateway, port, _ = spawn(metrics_port=metrics_port)
    for process in processes_of(gateway):
        with connection_to(process, port) as connection:
            complete(connection, "y =")
    for process in processes_of(gateway):
        with connection_to(process, metrics_port) as connection:
            eventually(lambda: metric(connection, ANSWERED) == 2)
    free = "--http-port", cluster.reserve_port(), "--grpc-port", cluster.reserve_port()
    result = cluster.command("gateway", "--model", tiny, "--processes", 2, *free, "--metrics-port", metrics_port)
    assert result.returncode == 1 and "choose another with --metrics-port" in result.stderr


def test_a_hung_process_holds_up_no_scrape_and_is_replaced(spawn):
    gateway, port, _ = spawn(lease_s=1)
    hung, other = processes_of(gateway)
    with connection_to(other, port) as connection:
        hung.suspend()
        assert "foretype_open_requests 0.0" in get(connection, "/metrics")
        eventually(lambda: json.loads(get(connection, "/health")) == HEALTHY | {"warnings": ONE_MISSING})
        eventually(lambda: json.loads(get(connection, "/health")) == HEALTHY)
    assert not hung.is_running() and len(processes_of(gateway)) == 2


def test_a_second_gateway_is_refused_even_while_no_process_listens(cluster, spawn, tiny):
    gateway, http_port, grpc_port = spawn(lease_s=1)
    gateway.signal(signal.SIGSTOP)  # so that it replaces none
    for process in processes_of(gateway):
        process.kill()
    eventually(lambda: not any(map(is_alive, processes_of(gateway))))
    for processes, flag, port in [(2, "--http-port", http_port), (1, "--grpc-port", grpc_port)]:
        free = "--http-port", cluster.reserve_port(), "--grpc-port", cluster.reserve_port()
        result = cluster.command("gateway", "--model", tiny, "--processes", processes, *free, flag, port)
        assert result.returncode == 1 and result.stderr.count("\n") == 1
        assert f"port {port} is taken" in result.stderr and flag in result.stderr


@pytest.mark.parametrize("signals", [1, 2])
def test_a_drain_finishes_every_processs_requests_unless_a_second_signal_comes(cluster, spawn, signals):
    gateway, port, _ = spawn(lease_s=2)
    processes = processes_of(gateway)
    [worker] = cluster.stack.children("decode-worker")
    with ExitStack() as cleanup:
        connections = [cleanup.enter_context(connection_to(each, port)) for each in processes]
        eventually(lambda: all(json.loads(get(each, "/health"))["status"] == "ok" for each in connections))
        watcher = cleanup.enter_context(connection_to(processes[0], port))
        worker.signal(signal.SIGSTOP)
        cleanup.callback(worker.signal, signal.SIGCONT)
        for number, connection in enumerate(connections):
            connection.request("POST", "/v1/completions", json.dumps({"prompt": f"z{number}", "max_tokens": 5}))
        eventually(lambda: "foretype_open_requests 2.0" in get(watcher, "/metrics"))
        for each in (psutil.Process(gateway.process.pid), *processes):  # as a terminal does
            each.send_signal(signal.SIGINT)
        eventually(lambda: "shutting down" in get(watcher, "/health"))
        if signals == 2:
            gateway.signal(signal.SIGTERM)  # a second SIGINT would merge with the first, if that is still pending
            with pytest.raises(ConnectionError):
                connections[0].getresponse()
        else:
            worker.signal(signal.SIGCONT)
            assert [each.getresponse().status for each in connections] == [200, 200]
        assert gateway.process.wait(60) == 0
    assert not any(each.is_running() for each in processes)


def test_a_process_that_keeps_dying_ends_the_gateway(cluster, spawn):
    gateway, *_ = spawn(lease_s=2)
    survivor, _ = processes_of(gateway)

    def kill_the_other():
        with suppress(psutil.NoSuchProcess):
            for process in set(processes_of(gateway)) - {survivor}:
                process.kill()
        return not gateway.is_running

    eventually(kill_the_other)
    assert gateway.process.returncode == 1 and "died 5 times in 60 s" in cluster.log()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_and_that_no_process_outlives_a_killed_supervisor(spawn, tmp_path):
    cert, key = self_signed(tmp_path / "server", "IP:127.0.0.1")
    gateway, http_port, grpc_port = spawn(tls_cert=cert, tls_key=key, lease_s=2)
    with Client(f"127.0.0.1:{grpc_port}", tls=cert.read_bytes()) as client:
        assert client.complete("x", max_tokens=2).finish_reason
    trusting = ssl.create_default_context(cafile=cert)
    with urllib.request.urlopen(f"https://127.0.0.1:{http_port}/metrics", context=trusting) as reply:
        assert b"foretype_requests_total" in reply.read()
    processes = processes_of(gateway)
    gateway.kill()
    eventually(lambda: not any(map(is_alive, processes)))


def test_a_process_that_cannot_start_ends_the_gateway_with_its_reason(cluster, tiny, tmp_path):
    free = "--http-port", cluster.reserve_port(), "--grpc-port", cluster.reserve_port()
    flags = "--processes", 2, "--tls-cert", tmp_path / "cert.pem", "--log-level", "warning"
    result = cluster.command("gateway", "--model", f"tiny={tiny}", *free, *flags)
    assert (result.returncode, result.stderr) == (1, "foretype: --tls-cert and --tls-key go together; give both\n")
