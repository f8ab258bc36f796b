"""Traces, logs, metrics and the live view."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pynvml
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import REGISTRY

from foretype.worker.metrics import WorkerMetrics
from support.cluster import eventually, running_cluster
from support.engines import make_engine

PROMPT = "a private thought " * 40


@pytest.fixture(scope="module")
def collector():
    spans = []

    class Collect(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for each in export.resource_spans:
                [service] = (pair.value.string_value for pair in each.resource.attributes if pair.key == "service.name")
                spans.extend((service, span) for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collect) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tiny, collector):
    with running_cluster(model=f"tiny={tiny}", otlp_endpoint=collector[0], log_level="debug") as cluster:
        yield cluster


def test_one_trace_and_one_id_follow_a_request_through_all_four_services(cluster, collector):
    trace_id, clients_span = "ab" * 16, "cd" * 8
    body, headers = {"prompt": PROMPT, "ignore_eos": True}, {"traceparent": f"00-{trace_id}-{clients_span}-01"}
    headers["X-Request-Id"] = "the-clients-own"
    request_id = cluster.request("/v1/completions", body, headers=headers).headers["X-Request-Id"]

    def traced():
        return {(service, span.name): span for service, span in collector[1] if span.trace_id.hex() == trace_id}

    eventually(lambda: len(traced()) == 5)
    stages = traced()
    root = stages.pop(("foretype-gateway", "complete"))
    assert root.parent_span_id.hex() == clients_span and request_id in str(root) and "the-clients-own" in str(root)
    assert stages.keys() == {
        ("foretype-scheduler", "queue"),
        ("foretype-prefill", "prefill"),
        ("foretype-decode", "handoff"),
        ("foretype-decode", "decode"),
    }
    assert all(span.parent_span_id == root.span_id for span in stages.values())

    lines = [json.loads(line) for line in cluster.log().splitlines()]
    assert {line["service"] for line in lines if line.get("request_id") == request_id} == {
        "gateway",
        "scheduler",
        "prefill",
        "decode",
    }
    assert "private" not in str(collector[1]) + cluster.log()


def test_labels_take_nothing_from_a_request(cluster):
    def series():
        return {line.rpartition(" ")[0] for line in cluster.request("/metrics").raw.decode().splitlines()}

    def ask(name):
        cluster.post(name, session=name, user=name), cluster.post("x", model=name), cluster.request(f"/{name}")

    ask("first"), ask("first")
    before = series()
    ask("second")
    assert series() == before


def test_status_watch_shows_latency_as_it_changes(cluster):
    command = [sys.executable, "-m", "foretype", "status", "--watch", "--redis-url", cluster.settings.redis_url]
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as watch:
        watch.stdout.readline()
        cluster.post("x")
        recent = eventually(lambda: json.loads(watch.stdout.readline())["gateways"][0]["recent"])
        assert recent["total_p95_ms"] >= recent["first_token_p50_ms"] > 0
        watch.terminate()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        views = ""
        while views.count("Schedulers: 1 leading") < 2:
            assert watch.poll() is None
            views += watch.stdout.readline()
        watch.terminate()
        assert watch.wait() == 0 and all(word in views for word in ("Queued", "decode-", "KV in use", "Total p95"))


def test_gpu_metrics_from_a_stand_in_for_nvml(tiny, monkeypatch):
    def utilization(handle):
        if handle == "slice":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=40)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(used=3, total=8))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", utilization)
    metrics = WorkerMetrics(make_engine(tiny), "m", "decode", ["card", "slice"], False)
    try:
        values = [
            REGISTRY.get_sample_value(f"foretype_gpu_{name}", {"model": "m", "role": "decode", "gpu": gpu})
            for gpu in ("card", "slice")
            for name in ("utilization_ratio", "memory_used_bytes")
        ]
    finally:
        REGISTRY.unregister(metrics)
    assert values == [0.4, 3, None, 3]
