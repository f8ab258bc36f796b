"""The Compose services, from their own commands and variables, behind the real proxy and a real Prometheus."""

import asyncio
import json
import operator
import random
import re
import signal
import socket
import threading
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import pytest
import yaml

from foretype.broker.snapshot import take_snapshot
from foretype.client import Client, ForetypeError
from foretype.stack.processes import ProcessGroup
from foretype.startup.settings import ServiceSettings
from foretype.v1 import completion_pb2 as pb
from foretype.v1.completion_pb2_grpc import CompletionStub
from support import checkpoints
from support.cluster import eventually
from support.deployment import ROOT, LocalCompose, kustomize
from support.engines import generate, make_engine, make_request
from support.programs import needs

pytestmark = needs("docker-compose", "nginx")
SERVICES = ("gateway", "scheduler", "prefill-worker", "decode-worker")


def fetch(url, body=None):
    with urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=120) as reply:
        return reply.read().decode()


def start(compose, names):
    for name, address in [(name, compose.start(name)) for name in names]:
        eventually(lambda name=name, address=address: compose.is_healthy(name, address), 300)


@contextmanager
def plain_caller(compose):
    """Calls through the proxy. Unlike the Python client, it sends nothing again."""
    request = pb.CompleteRequest(token_ids=[5, 6, 7], max_tokens=2, ignore_eos=True)
    with grpc.insecure_channel(f"127.0.0.1:{compose.ports[50051]}") as channel:
        yield lambda: [token for each in CompletionStub(channel).Complete(request) for token in each.token_ids]


@pytest.fixture(scope="module")
def compose(tiny):
    with ProcessGroup() as group:
        compose = LocalCompose(group, FORETYPE_MODEL=f"tiny={tiny}")
        compose.start("redis"), compose.start("proxy")
        start(compose, SERVICES)
        yield compose


@needs("prometheus", "kubectl")
def test_prometheus_scrapes_every_service_and_every_query_finds_its_metrics(compose, tmp_path, reserve_port):
    config = yaml.safe_load((ROOT / "deploy/monitoring/prometheus.yml").read_text())
    [job] = config["scrape_configs"]
    targets = [
        f"{address}:{compose.ports[lookup['port']]}"
        for lookup in job.pop("dns_sd_configs")
        for name in lookup["names"]
        for address in compose.replicas[name]
    ]
    job |= {"static_configs": [{"targets": targets}], "scrape_interval": "500ms"}
    config["rule_files"] = [str(ROOT / "deploy/monitoring" / name) for name in config["rule_files"]]
    (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{reserve_port()}"

    def query(text):
        text = text.replace("$__rate_interval", "1m").replace("$model", ".*")
        return json.loads(fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(text)}"))["data"]["result"]

    def scraped_often():
        for _ in range(2):  # the second is typed through
            client.complete(random.Random(str(seeds[-1])).choices(range(3, 690), k=150), max_tokens=20, ignore_eos=True)
        seeds.append(len(seeds))
        with suppress(OSError):
            return len(query("sum_over_time(up[1m]) >= 3")) == len(SERVICES)

    flags = [
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address={address}",
    ]
    with ProcessGroup() as group, Client(f"127.0.0.1:{compose.ports[50051]}") as client:
        group.spawn("prometheus", ["prometheus", "--log.level=warn", *flags])
        seeds = [0]
        eventually(scraped_often)

        dashboard = json.loads((ROOT / "deploy/monitoring/grafana/dashboard.json").read_text())
        panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        groups = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yml").read_text())["groups"]
        alerts = [rule["expr"] for each in groups for rule in each["rules"]]
        scalers = [
            trigger["metadata"]["query"]
            for each in kustomize("autoscaled")["ScaledObject"]
            for trigger in each["spec"]["triggers"]
        ]
        declared = set(re.findall(r"# TYPE (\w+)", "".join(fetch(f"http://{target}/metrics") for target in targets)))
        for text in panels + alerts + scalers:
            query(text)
            names = {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"foretype_\w+", text)}
            assert names and names <= declared, text
        assert all(query(text) for text in panels if not re.search("gpu|refusals|attempts_lost", text))
        assert all(len(result := query(text)) == 1 and float(result[0]["value"][1]) >= 0 for text in scalers)
        assert query('foretype_request_seconds_bucket{le="0.375"}') and query(
            'foretype_handoff_bytes_total{transport="shm"} > 0'
        )
    documented = (ROOT / "docs/monitoring.md").read_text()
    assert not [name for name in declared if name.startswith("foretype_") and f"`{name}`" not in documented]


def test_adding_and_removing_every_service_under_load_loses_no_request(compose, tiny):
    prompts = [random.Random(seed).choices(range(3, 690), k=(20, 150)[seed % 2]) for seed in range(24)]
    answers = generate(make_engine(tiny), *(make_request(prompt, 30) for prompt in prompts))
    options, over = {"max_tokens": 30, "ignore_eos": True, "logprobs": 0}, threading.Event()

    def keep_asking(protocol):
        count = 0
        with Client(f"127.0.0.1:{compose.ports[50051]}") as client:
            while not over.wait(0.03):
                prompt, answer = prompts[count % 24], answers[count % 24]
                if protocol == "grpc":
                    assert client.complete(prompt, **options).token_ids == answer
                else:
                    reply = json.loads(
                        fetch(f"http://127.0.0.1:{compose.ports[8000]}/v1/completions", {"prompt": prompt, **options})
                    )
                    assert reply["usage"]["completion_tokens"] == 30
                count += 1
        return count

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(keep_asking, protocol) for protocol in ("grpc", "http") * 2]
        try:
            old = [child for name in SERVICES for child in compose.replicas[name].values()]
            start(compose, SERVICES)
            time.sleep(3)  # until the proxy has looked the gateways up again
            for child in old:
                child.signal(signal.SIGTERM)
                assert child.process.wait(60) == 0
            time.sleep(1)
        finally:
            over.set()
        assert all(load.result() > 10 for load in loads)
    snapshot = asyncio.run(take_snapshot(ServiceSettings(redis_url=f"redis://127.0.0.1:{compose.ports[6379]}")))
    assert len(snapshot.cluster.members) == len(SERVICES)


@pytest.mark.parametrize("way", ["proxy", "direct"])
def test_a_gateway_that_stops_at_full_load_loses_no_call(compose, way):
    [(address, old)] = [each for each in compose.replicas["gateway"].items() if each[1].is_running]
    start(compose, ["gateway"])
    both = ",".join(f"{each}:{compose.ports[50051]}" for each in (address, list(compose.replicas["gateway"])[-1]))
    over = threading.Event()

    def keep_calling():
        answers = []
        while not over.is_set():
            answers.append(call() if way == "proxy" else client.complete([5, 6, 7], **options).token_ids)
        return answers

    with plain_caller(compose) as call, Client(f"ipv4:{both}") as client, ThreadPoolExecutor(16) as pool:
        expected, options = call(), {"max_tokens": 2, "ignore_eos": True}
        loads = [pool.submit(keep_calling) for _ in range(16)]
        try:
            time.sleep(3)  # until the proxy has looked the gateways up again
            old.signal(signal.SIGTERM)
            assert old.process.wait(60) == 0
        finally:
            over.set()
        assert len(expected) == 2
        assert {tuple(answer) for load in loads for answer in load.result()} == {tuple(expected)}


def test_the_proxy_sends_a_call_again_when_a_gateway_hangs_up_on_it(compose):
    hung_up_on = []

    def hang_up(server):
        with suppress(OSError):
            while True:
                with server.accept()[0] as connection:
                    hung_up_on.append(connection.recv(4096))

    with (
        compose.stand_in("gateway") as address,
        socket.create_server((address, compose.ports[50051])) as server,
        plain_caller(compose) as call,
    ):
        threading.Thread(target=hang_up, args=[server], daemon=True).start()
        eventually(lambda: len(call()) == 2 and len(hung_up_on) > 3)
        server.shutdown(socket.SHUT_RD)  # ends the thread


def test_an_editor_keeps_its_anchor_and_type_through_behind_the_proxy(compose):
    start(compose, ["gateway"])
    text, url = checkpoints.source("argparse"), f"http://127.0.0.1:{compose.ports[8000]}/v1/completions"
    metrics = [
        f"http://{address}:{compose.ports[8000]}/metrics"
        for address, child in compose.replicas["gateway"].items()
        if child.is_running
    ]

    def answered():
        return [
            re.findall(r'foretype_requests_total{outcome="ok",protocol="http"} (\S+)', fetch(each)) for each in metrics
        ]

    def ask(cursor):
        body = {"prompt": text[cursor - 1000 : cursor], "suffix": text[-300:], "max_tokens": 2, "ignore_eos": True}
        usage = json.loads(fetch(url, body))["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    before = answered()
    eventually(lambda: fetch(url, {"prompt": "x", "max_tokens": 1}) and all(map(operator.ne, before, answered())))
    before = answered()
    computed = [(ask(cursor), ask(cursor)) for cursor in range(9000, 9030)]
    # Not all 28: on a stalled machine, a gateway may give up waiting for the other. With no roaming it is none.
    assert sum(new < 12 and again == 0 for new, again in computed[2:]) >= 20
    assert len(before) == 2 and all(map(operator.ne, before, answered()))


def test_the_proxy_says_why_it_refuses_a_large_call(compose):
    with Client(f"127.0.0.1:{compose.ports[50051]}") as client:
        with pytest.raises(ForetypeError, match="limit of 4 MiB") as refusal:
            client.complete("a" * 6_000_000)
        assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert len(client.complete([5, 6, 7], max_tokens=2, ignore_eos=True).token_ids) == 2
