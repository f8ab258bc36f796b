"""The parts of a gateway of several processes: its ports, its limits, its metrics and its exchange of editors."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from foretype.protocol.errors import StartupError
from foretype.protocol.messages import EditorFound
from foretype.startup.network import listen
from foretype.startup.settings import GatewaySettings
from foretype_gateway.processes.exchange import EditorExchange
from foretype_gateway.processes.launch import share_of_one_process
from foretype_gateway.processes.merging import MergedMetrics
from foretype_gateway.processes.ports import hold_port
from foretype_gateway.processes.roster import new_roster

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@on_linux
def test_a_held_port_admits_only_the_gateways_own_processes(reserve_port):
    address = "127.0.0.1", reserve_port()

    def assert_others_are_refused():
        for another_gateway in (hold_port, listen):
            with pytest.raises(StartupError, match="is taken"):
                another_gateway(*address, "--port")

    with hold_port(*address, "--port"):
        assert_others_are_refused()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with listen(*address, "--port", shared=True), listen(*address, "--port", shared=True):
            assert_others_are_refused()
        assert_others_are_refused()
    with listen(*address, "--port"):
        assert_others_are_refused()


@on_linux
@pytest.mark.parametrize("rival", [hold_port, listen])
def test_two_gateways_that_start_at_once_never_both_get_a_port(reserve_port, rival):
    together = threading.Barrier(2)

    def take(take_port, port):
        together.wait()
        try:
            return take_port("127.0.0.1", port, "--port")
        except StartupError:
            return None

    with ThreadPoolExecutor(2) as threads:
        for _ in range(50):
            winners = list(filter(None, threads.map(take, (hold_port, rival), [reserve_port()] * 2)))
            for each in winners:
                each.close()
            assert len(winners) <= 1


def test_the_processes_divide_the_gateways_limits():
    share = share_of_one_process(GatewaySettings(processes=3, max_open_requests=100, type_through_mb=0))
    assert (share.max_open_requests, share.type_through_mb, share.editor_memory_mb) == (33, 0, 42)
    with pytest.raises(StartupError, match="--max-documents 2 is too small to divide among --processes 3"):
        share_of_one_process(GatewaySettings(processes=3, max_documents=2))


class Process:
    def __init__(self):
        self.registry = CollectorRegistry()
        self.requests = Counter("requests", "", ["outcome"], registry=self.registry)
        self.seconds = Histogram("seconds", "", buckets=[1], registry=self.registry)
        self.open = Gauge("open", "", registry=self.registry)
        self.stale = Gauge("foretype_keys_stale", "", registry=self.registry)


def values(merged):
    return {(each.name, *each.labels.values()): each.value for family in merged.collect() for each in family.samples}


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["ok", "failed", "dies"]), st.floats(0, 2)), max_size=12))
def test_merged_counts_never_fall_and_gauges_are_of_the_living(events):
    merged, processes, earlier = MergedMetrics(), {}, {}
    for pid, event, seconds in events:
        if event == "dies":
            merged.retire(pid)
            processes.pop(pid, None)
        else:
            process = processes[pid] = processes.get(pid) or Process()
            process.requests.labels(event).inc()
            process.seconds.observe(seconds)
            process.open.set(1)
            process.stale.set(1)
            merged.update(pid, list(process.registry.collect()))
        now = values(merged)
        assert now.pop(("open",), 0) == len(processes) and now.pop(("foretype_keys_stale",), 0) == bool(processes)
        assert all(now[series] >= count for series, count in earlier.items() if "created" not in series[0])
        earlier = now
    observed = [seconds for _, event, seconds in events if event != "dies"]
    assert earlier.get(("requests_total", "ok"), 0) == sum(event == "ok" for _, event, _ in events)
    assert earlier.get(("seconds_bucket", "1.0"), 0) == sum(each <= 1 for each in observed)
    assert earlier.get(("seconds_sum",), 0) == pytest.approx(sum(observed), abs=1e-4)


@pytest.fixture
def exchange():
    """One object plays each process in turn."""
    exchange = EditorExchange(new_roster(2))
    for number, name in enumerate(["gateway-a", "gateway-b"]):
        exchange.become(number)
        exchange.join(name, print)
    yield exchange
    exchange.close()


def test_the_exchange_names_the_process_that_had_most_of_a_window(exchange):
    exchange.claim([b"1", b"2", b"3"])
    assert not exchange.note_window(b"window") and not exchange.other_holder([b"1"])
    exchange.become(0)
    exchange.claim([b"3"])
    assert exchange.note_window(b"window") and not exchange.note_window(b"another")
    assert exchange.other_holder([b"3", b"2", b"1"]) == "gateway-b" and not exchange.other_holder([b"3"])
    assert exchange.includes(["gateway-b"]) and not exchange.includes(["gateway-c"])


@on_linux
def test_what_the_exchange_cannot_take_is_left_to_redis(exchange):
    message = EditorFound("question", bytes(50_000))
    assert not exchange.send("gateway-c", message)
    assert not exchange.send("gateway-a", EditorFound("question", bytes(200_000)))
    taken = [exchange.send("gateway-a", message) for _ in range(200)]
    assert taken[0] and not taken[-1]
