"""A wrong set-up is named by status, by /health and in the client's error."""

import json
import shutil
import signal
from urllib.error import HTTPError

import pytest

from foretype.client import ForetypeError
from support.cluster import HEALTHY, eventually, fetch, running_cluster
from support.programs import foretype

LONG = list(range(3, 400))


def warnings(cluster):
    return " ".join(json.loads(cluster.command("status", "--json").stdout)["warnings"])


def error_of(cluster, prompt="x", **options):
    with pytest.raises(ForetypeError) as failure:
        cluster.client.complete(prompt, **options)
    return str(failure.value)


def assert_named_everywhere(cluster, *words, prompt="x", **options):
    eventually(lambda: all(word in cluster.request("/health").raw.decode() for word in words))
    for text in (cluster.command("status").stdout, error_of(cluster, prompt, **options)):
        assert all(word in text for word in words), text


def wait_for_members(cluster, count):
    eventually(lambda: len(cluster.stack.snapshot().cluster.members) == count, 300)


def test_a_service_that_is_alone_names_its_redis_and_db(tiny):
    with running_cluster(own_redis=True, start=False, model=f"tiny={tiny}", lease_s=2, recovery_s=0) as cluster:
        url = cluster.settings.redis_url
        address = "redis://" + url.rpartition("@")[2].removeprefix("redis://")
        assert f"no service has joined Redis at {address}, db 0" in warnings(cluster)
        cluster.stack.spawn("gateway")
        port = cluster.reserve_port()
        cluster.stack.spawn("decode-worker", redis_url=f"{url}/3", metrics_port=port)
        eventually(lambda: f"alone in Redis at {address}, db 3" in cluster.log(), 300)
        wait_for_members(cluster, 1)
        assert_named_everywhere(cluster, f"is alone in Redis at {address}, db 0")
        assert f"{address}, db 3" in json.loads(fetch(f"http://127.0.0.1:{port}/health"))["warnings"][0]
        assert f"{address}, db 3" in foretype("requests", "--redis-url", f"{url}/3").stderr

        cluster.stack.spawn("scheduler")
        assert_named_everywhere(cluster, f"no worker at all has joined Redis at {address}, db 0")


def test_a_model_that_is_served_under_another_name(tiny):
    with running_cluster(start=False, model=f"coder={tiny}", recovery_s=0) as cluster:
        cluster.stack.spawn("gateway")
        cluster.stack.spawn("scheduler")
        wait_for_members(cluster, 2)
        page = f"http://{cluster.statuses('scheduler')[0].metrics}/metrics"
        eventually(lambda: 'foretype_workers{model="coder",role="decode"} 0.0' in fetch(page))  # what the alert reads

        mistyped = cluster.stack.spawn("decode-worker", model=f"codr={tiny}")
        wait_for_members(cluster, 3)
        assert_named_everywhere(cluster, "no decode worker serves coder, while workers serve codr")
        assert "has workers, but this gateway's --model does not name it" in error_of(cluster, model="codr")
        assert "no decode worker" in cluster.client.models()[0].problem
        [status] = cluster.statuses("decode")
        shown = cluster.command("status").stdout
        assert f"Workers of codr at {status.revision}" in shown and status.host in shown and '"codr"' in fetch(page)

        mistyped.signal(signal.SIGTERM)
        right = cluster.stack.spawn("decode-worker", lease_s=2)
        eventually(lambda: "codr" not in fetch(page) and cluster.request("/health").json == HEALTHY, 300)
        assert not warnings(cluster)
        cluster.stop(right)
        eventually(lambda: cluster.logged(message="a worker left without draining", model="coder", level="warning"))
        events = [line["message"] for line in cluster.logged(service="scheduler", model="codr", host=status.host)]
        assert events == ["a worker joined", "a worker is draining", "a worker left"]


def test_a_prefill_worker_that_cannot_hand_off_and_hand_offs_that_fail(tiny):
    with running_cluster(start=False, model=f"tiny={tiny}", disaggregation="always", recovery_s=0) as cluster:
        for service in ("gateway", "scheduler", "decode-worker"):
            cluster.stack.spawn(service)
        quantized = cluster.stack.spawn("prefill-worker", quantize="int8")
        wait_for_members(cluster, 4)
        revisions = [status.revision for status in cluster.statuses("prefill", "decode")]
        assert_named_everywhere(cluster, "cannot hand off to any decode worker", "--quantize", *revisions)

        quantized.signal(signal.SIGTERM)
        wait_for_members(cluster, 3)
        stranger = cluster.stack.spawn("prefill-worker", cluster_secret="another")
        eventually(lambda: cluster.request("/health").json == HEALTHY, 300)
        assert cluster.client.complete(LONG, max_tokens=4, ignore_eos=True).usage.completion_tokens == 4
        late = {"prompt": LONG[::-1], "max_tokens": 2000, "ignore_eos": True, "deadline_ms": 1}
        assert_named_everywhere(cluster, "hand-offs from prefill-", "secret", **late)
        assert cluster.request("/health").status == 200 and " failed" in cluster.command("status").stdout

        stranger.signal(signal.SIGTERM)
        wait_for_members(cluster, 3)
        eventually(lambda: not warnings(cluster))


def with_tokenizer(model, folder, **changes):
    shutil.copytree(model, folder)
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((model / "tokenizer.json").read_text()) | changes))
    return f"tiny={folder}"


def test_new_workers_serve_only_if_their_tokenizer_gives_the_gateways_tokens(tiny, tmp_path):
    with running_cluster(model=f"tiny={tiny}", prefill=0, recovery_s=0) as cluster:
        [old], expected = cluster.stack.children("decode-worker"), cluster.client.complete("x = 1", max_tokens=4)
        page, port = f"http://{cluster.statuses('scheduler')[0].metrics}/metrics", cluster.reserve_port()
        other = with_tokenizer(tiny, tmp_path / "other", normalizer={"type": "NFKD"})
        cluster.stack.spawn("decode-worker", model=other, metrics_port=port)
        lack = "no gateway has the tokenizer of tiny"
        eventually(lambda: lack in cluster.request("/health").raw.decode(), 300)
        for service in ("scheduler", "decode"):
            eventually(lambda service=service: lack in str(cluster.logged(service=service, level="warning")))
        assert cluster.request("/health").status == 200
        assert all(words in cluster.command("status").stdout for words in (lack, "(unused)"))
        with pytest.raises(HTTPError) as unready:
            fetch(f"http://127.0.0.1:{port}/health")
        with unready.value as reply:
            assert reply.status == 503 and lack in json.load(reply)["reason"]

        old.signal(signal.SIGTERM)
        eventually(lambda: 'foretype_workers{model="tiny",role="decode"} 0.0' in fetch(page))
        assert_named_everywhere(cluster, "tokenizer", "--model, under the same name")

        cluster.stack.spawn("decode-worker", model=with_tokenizer(tiny, tmp_path / "rewritten"))
        eventually(lambda: 'foretype_workers{model="tiny",role="decode"} 1.0' in fetch(page), 300)
        eventually(lambda: cluster.request("/health").status == 200)
        answer = cluster.client.complete("x = 1", max_tokens=4)
        assert answer.text == expected.text and answer.revision != expected.revision
