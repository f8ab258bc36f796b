"""Keys, tenants, limits and TLS."""

import hashlib
import json
import shutil
import ssl
import subprocess
import sys
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from foretype.client import Client, ForetypeError
from foretype.stack.redis_server import find_redis_server
from support.cluster import eventually, running_cluster
from support.programs import foretype, self_signed

KEYS = f"""
[[key]]
tenant = "red"
secret = "red-key"
[[key]]
tenant = "red"
sha256 = "{hashlib.sha256(b"hashed-key").hexdigest()}"
[[key]]
tenant = "blue"
secret = "blue-key"
[[key]]
tenant = "bulk"
secret = "bulk-key"
max_priority = "batch"
[[key]]
tenant = "slow"
secret = "slow-key"
requests_per_second = 0.001
burst = 3
[[key]]
tenant = "narrow"
secret = "narrow-key"
max_concurrent = 1
[[key]]
tenant = "shared"
secret = "shared-1"
requests_per_second = 0.001
burst = 1
[[key]]
tenant = "shared"
secret = "shared-2"
[[tenant]]
name = "shared"
requests_per_second = 0.001
burst = 4
max_concurrent = 1
"""
ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "temperature": 1.0}


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.toml"
    path.write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def cluster(tiny, keys_file):
    with running_cluster(model=f"tiny={tiny}", api_keys=keys_file, max_output_tokens=4000, speculate=False) as cluster:
        port = cluster.reserve_port()
        cluster.stack.spawn("gateway", grpc_port=port, http_port=cluster.reserve_port(), max_open_requests=2)
        cluster.other_address = f"127.0.0.1:{port}"
        cluster.wait_until_ready()
        cluster.use_key("red-key")
        yield cluster


def refusal(address, key, **options):
    with Client(address, key) as client:
        try:
            client.complete("x", max_tokens=1, **options)
        except ForetypeError as error:
            return error
    return None


def test_every_route_needs_a_key_but_health_metrics_and_the_page(cluster):
    for headers in ({"Accept": "*/*"}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic red-key"}):
        for path in (
            "/v1/completions",
            "/v1/chat/completions",
            "/completion",
            "/completions",
            "/infill",
            "/tokenize",
            "/detokenize",
        ):
            assert cluster.request(path, {"prompt": "x"}, headers=headers).status == 401
        statuses = [
            cluster.request(path, headers=headers).status
            for path in ("/v1/models", "//models/tiny", "/props", "/health", "/metrics", "/")
        ]
        assert statuses == [401, 401, 401, 200, 200, 200]
    assert [refusal(cluster.address, key).code.name for key in (None, "wrong")] == ["UNAUTHENTICATED"] * 2
    assert [refusal(cluster.address, key) for key in ("red-key", "hashed-key")] == [None, None]
    with grpc.insecure_channel(cluster.address) as channel:
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
            == health_pb2.HealthCheckResponse.SERVING
        )
        with pytest.raises(grpc.RpcError, match="API key"):
            ProtoReflectionDescriptorDatabase(channel).get_services()


def test_keys_share_no_cache_suggestion_or_session(cluster):
    def cached(key):
        return cluster.post(list(range(100, 300)), key, max_tokens=3, session="s").json["usage"][
            "prompt_tokens_details"
        ]["cached_tokens"]

    assert [cached(key) for key in ("red-key", "blue-key", "hashed-key", "red-key")] == [0, 0, 0, 200]
    running = cluster.client.stream("x", session="s", **ENDLESS)
    next(running)
    cached("blue-key")
    cluster.post("y")  # nor does a key's newer request cancel its older ones
    assert list(running)[-1].usage.completion_tokens == 4000


def test_a_key_has_a_highest_priority(cluster):
    assert refusal(cluster.address, "bulk-key", priority="standard").code.name == "PERMISSION_DENIED"
    assert cluster.post("x", "bulk-key", priority="interactive").status == 403
    assert cluster.post("x", "bulk-key").status == 200
    assert cluster.metric('foretype_request_seconds_count{model="tiny",priority="batch"}') == 1


def test_the_rate_limit_holds_across_gateways(cluster):
    refusals = [refusal(address, "slow-key") for address in (cluster.address, cluster.other_address) * 2]
    assert (
        refusals[:3] == [None] * 3 and refusals[3].code.name == "RESOURCE_EXHAUSTED" and refusals[3].retry_after_s > 100
    )
    reply = cluster.post("x", "slow-key")
    assert reply.status == 429 and int(reply.headers["Retry-After"]) > 100


def test_the_concurrency_limit_holds_across_gateways_and_frees_on_cancel(cluster):
    with Client(cluster.address, "narrow-key") as client:
        running = client.stream("x", **ENDLESS)
        next(running)
        assert "limit of 1 requests open" in str(refusal(cluster.other_address, "narrow-key"))
        running.close()
    eventually(lambda: refusal(cluster.other_address, "narrow-key") is None)


def test_a_tenants_limits_hold_over_its_keys_and_a_refused_request_is_charged_to_neither(cluster):
    with Client(cluster.address, "shared-2") as client:
        running = client.stream("x", session="s", **ENDLESS)
        next(running)
        assert "tenant already has its limit of 1" in str(refusal(cluster.other_address, "shared-1"))
        assert refusal(cluster.other_address, "shared-2", session="s") is None
    cluster.assert_clean()
    assert refusal(cluster.other_address, "shared-1") is None
    cluster.assert_clean()
    assert "this key is limited" in str(refusal(cluster.address, "shared-1"))
    assert refusal(cluster.address, "shared-2") is None
    cluster.assert_clean()
    assert "tenant is limited to 0.001" in str(refusal(cluster.other_address, "shared-2"))


def test_a_gateway_limits_its_open_requests(cluster):
    with Client(cluster.other_address, "red-key") as client:
        streams = [client.stream("x", **ENDLESS) for _ in range(2)]
        assert all(next(stream) for stream in streams)
        assert "limit of 2 requests open" in str(refusal(cluster.other_address, "blue-key"))


def test_keys_reload_and_a_broken_file_changes_nothing(cluster, keys_file):
    keys_file.write_text(KEYS.replace("blue-key", "green-key"))
    eventually(lambda: cluster.post("x", "green-key", max_tokens=1).status == 200)
    assert cluster.post("x", "blue-key").status == 401
    keys_file.write_text("[[key]]\ntenant = ")
    eventually(lambda: "keeping the previous keys" in cluster.log())
    assert cluster.post("x", "green-key", max_tokens=1).status == 200
    eventually(lambda: all(status.keys_problem for status in cluster.statuses("gateway")))
    assert "earlier keys" in foretype("status", "--redis-url", cluster.settings.redis_url).stdout
    assert (
        cluster.metric("foretype_keys_stale") == 1
        and "not valid TOML" in foretype("keys", "check", "--api-keys", keys_file).stderr
    )
    keys_file.write_text(KEYS)
    eventually(lambda: cluster.post("x", "blue-key", max_tokens=1).status == 200)
    assert (
        cluster.metric("foretype_keys_stale") == 0
        and "Keys: 8" in foretype("keys", "check", "--api-keys", keys_file).stdout
    )


def test_a_reader_that_stalls_holds_up_nobody(cluster):
    before = cluster.counter("decode", "generated_tokens")
    with cluster.open_socket(prompt="x", stream=True, logprobs=20, n=2, **ENDLESS):
        eventually(lambda: cluster.statuses("decode")[0].counters["generated_tokens"] >= before + 8000)
        assert cluster.post("y", max_tokens=2).status == 200


def test_only_the_metrics_port_names_tenants_and_keys(cluster):
    assert cluster.post("x", "blue-key").status == 200
    eventually(lambda: 'tenant="blue"' in cluster.all_metrics())
    for headers in ({"A": "b"}, {"Authorization": "Bearer red-key"}):
        page = cluster.request("/metrics", headers=headers).raw.decode()
        assert "blue" not in page and "key=" not in page and 'foretype_requests_total{outcome="ok"' in page


def test_no_prompt_or_secret_reaches_a_log_a_metric_or_stays_in_redis(cluster):
    cluster.post("confidential " * 40, stop=["confidential stop"], session="confidential")
    cluster.post("confidential", temperature=-1)
    cluster.assert_clean()
    with cluster.redis() as client:
        client.config_set("rdbcompression", "no")
        stored = b"".join(key + (client.dump(key) or b"") for key in client.scan_iter())
    for place in (stored, cluster.log().encode(), cluster.all_metrics().encode()):
        assert b"confidential" not in place and b"red-key" not in place


def test_listening_beyond_loopback_needs_keys_or_a_flag(tiny):
    command = [sys.executable, "-m", "foretype", "gateway", "--host", "0.0.0.0", "--model", str(tiny)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "--allow-anonymous" in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_everywhere_and_a_redis_password(tiny, tmp_path, reserve_port):
    cert, key = self_signed(tmp_path / "server", "IP:127.0.0.1")
    port = reserve_port()
    with running_cluster(
        own_redis=True, start=False, model=f"tiny={tiny}", tls_cert=cert, tls_key=key, prefill=0
    ) as cluster:
        tls = [
            "--port",
            0,
            "--tls-port",
            port,
            "--tls-cert-file",
            cert,
            "--tls-key-file",
            key,
            "--tls-auth-clients",
            "no",
        ]
        options = [*tls, "--bind", "127.0.0.1", "--save", "", "--requirepass", "hunter2"]
        cluster.stack.group.spawn("redis", [find_redis_server(), *map(str, options)])
        secured = {"redis_url": f"rediss://127.0.0.1:{port}", "redis_ca": cert}
        (tmp_path / "password").write_text("hunter2\r\n")
        cluster.stack.spawn("gateway", redis_password_file=tmp_path / "password", **secured)
        for service in ("scheduler", "decode-worker"):
            cluster.stack.spawn(service, redis_password="hunter2", **secured)
        cluster.stack.spawn("scheduler", redis_password="wrong", **secured)

        def over_grpc():
            with Client(cluster.address, tls=cert.read_bytes()) as client:
                try:
                    return client.complete("x = 1", max_tokens=8).text
                except ForetypeError:
                    return None

        text = eventually(over_grpc, 120)
        request = urllib.request.Request(
            cluster.url.replace("http", "https") + "/v1/completions", b'{"prompt": "x = 1", "max_tokens": 8}'
        )
        with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=cert)) as response:
            assert json.load(response)["choices"][0]["text"] == text
        assert refusal(cluster.address, None).code.name == "UNAVAILABLE"
        other_name = cluster.address.replace("127.0.0.1", "localhost")
        assert "is not trusted" in foretype("complete", "x", "--address", cluster.address, "--tls").stderr
        assert "for another name" in foretype("complete", "x", "--address", other_name, "--tls-ca", cert).stderr
        eventually(lambda: "refused the password" in cluster.log())
        assert "hunter2" not in cluster.log()


def test_a_password_file_that_cannot_be_read_is_named(tmp_path):
    result = foretype("status", "--redis-password-file", tmp_path / "missing")
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "--redis-password-file" in result.stderr and "No such file" in result.stderr
