"""Slips in redis-cli, and a Redis that is full, demoted or unfit."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import redis

from foretype.broker.streams import READS_AHEAD
from foretype.client import ForetypeError
from foretype.stack.redis_server import redis_command
from support.cluster import eventually, running_cluster
from support.deployment import ROOT
from support.engines import make_engine
from support.programs import foretype, needs
from support.relay import relay_to
from support.streams import Stream, leader, slow_cluster

QUEUE = "foretype:queue:tiny:interactive"


@pytest.fixture(scope="module")
def cluster(tiny):
    with slow_cluster(tiny, decode=1, schedulers=2, lease_s=30, type_through_mb=0) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny)


@pytest.fixture
def client(cluster):
    with cluster.redis() as client:
        yield client


@pytest.mark.parametrize(
    "pattern",
    [
        "inbox:gateway-*",
        "inbox:scheduler-*",
        "inbox:decode-*",
        "inbox:prefill-*",
        "members",
        "leases",
        "leader",
        "changed",
        "sends",
        "queue:*",
    ],
)
def test_a_deleted_key_loses_no_request(cluster, engine, client, pattern):
    running = Stream(cluster.client, engine).read(2)
    assert client.delete(*client.keys(f"foretype:{pattern}"))
    Stream(cluster.client, engine, max_tokens=5).assert_undisturbed()
    running.assert_undisturbed()


@pytest.mark.parametrize("stream", ["queue", "inbox"])
def test_trimmed_unread_entries_end_by_name_in_a_queue_and_are_sent_again_in_an_inbox(cluster, engine, client, stream):
    [worker] = cluster.stack.children("decode-worker")
    reader, key = (leader(cluster), QUEUE) if stream == "queue" else (worker, client.keys("foretype:inbox:decode-*")[0])
    with ThreadPoolExecutor(READS_AHEAD + 2) as pool:
        reader.signal(signal.SIGSTOP)
        try:
            answers = []
            for count in range(1, READS_AHEAD + 3):  # one by one, as the first may meet reads that were already waiting
                answers.append(pool.submit(Stream(cluster.client, engine, 5, 5).assert_undisturbed))
                eventually(lambda count=count: client.xlen(key) >= count)
            client.xtrim(key, 0, approximate=False)
            if stream == "queue":
                assert [answer.exception(60).reason for answer in answers] == ["cancelled_by_operator"] * count
                return
        finally:
            reader.signal(signal.SIGCONT)
        for answer in answers:
            answer.result()


def test_messages_that_redis_drops_without_a_word_are_noticed(cluster, engine, client):
    running = Stream(cluster.client, engine).read(2)
    client.script_flush()
    running.assert_undisturbed()
    assert "a message that it sent was lost" in cluster.log()


def test_foreign_values_are_skipped_and_logged_once(cluster, engine, client):
    client.hset("foretype:members", mapping={"note": "hello", b"\xff": b"\xff", "ghost": '{"role": "decode"}'})
    client.zadd("foretype:leases", {b"\xfe": 1e15})
    client.set("foretype:inbox:note", "hello")
    try:
        eventually(lambda: cluster.log().count("'note'") == 3)  # the gateway, and each scheduler
        Stream(cluster.client, engine).assert_undisturbed()
        assert foretype("status", "--redis-url", cluster.settings.redis_url).returncode == 0
        assert cluster.log().count("'note'") == 3
    finally:
        client.hdel("foretype:members", "note", b"\xff", "ghost")
        client.zrem("foretype:leases", b"\xfe")
        client.delete("foretype:inbox:note")


def test_a_queue_of_the_wrong_type_is_named_and_disturbs_no_other(cluster, engine, client):
    queue = QUEUE.replace("interactive", "batch")
    client.set(queue, "oops")
    try:
        with pytest.raises(ForetypeError, match=f"WRONGTYPE.*{queue}"):
            cluster.client.complete([5], priority="batch")
        eventually(lambda: f"{queue} is not a stream" in cluster.log())
        Stream(cluster.client, engine).assert_undisturbed()
    finally:
        client.delete(queue)
    Stream(cluster.client, engine, max_tokens=5, priority="batch").assert_undisturbed()


def test_another_key_of_the_wrong_type_is_named_by_health(cluster, client):
    client.set("foretype:members", "oops")
    try:
        eventually(lambda: b"foretype:members is a string" in cluster.request("/health").raw)
    finally:
        client.delete("foretype:members")
    cluster.wait_until_ready()


def test_a_full_redis_refuses_new_work_and_finishes_what_is_running(cluster, engine, client):
    members, running = cluster.stack.snapshot().cluster.members.keys(), Stream(cluster.client, engine, max_tokens=100)
    running.read(2)
    client.config_set("maxmemory", 1)
    try:
        with pytest.raises(ForetypeError, match="maxmemory") as failure:
            cluster.client.complete([5])
        assert failure.value.code.name == "RESOURCE_EXHAUSTED" and cluster.post([5]).status == 429
        running.assert_undisturbed()
    finally:
        client.config_set("maxmemory", "1gb")
    assert cluster.stack.snapshot().cluster.members.keys() == members


def is_up(port):
    with redis.Redis.from_url(f"redis://127.0.0.1:{port}") as client, suppress(redis.ConnectionError):
        return client.ping()


def start_redis(group, *options, program=None):
    port = group.reserve_port()
    command = redis_command(group.folder, port)
    group.spawn("redis", [program or command[0], command[1], *options])
    eventually(lambda: is_up(port))
    return port


def test_services_follow_the_address_when_the_old_primary_becomes_a_replica(tiny):
    with running_cluster(own_redis=True, start=False, model=f"tiny={tiny}", prefill=0) as cluster:
        ports = [start_redis(cluster.stack.group) for _ in range(2)]
        with relay_to(ports) as relay:
            cluster.settings.redis_url = f"redis://127.0.0.1:{relay.port}"
            cluster.stack.start_services()
            cluster.wait_until_ready()
            old = ports.pop(0)
            redis.Redis("127.0.0.1", old).replicaof("127.0.0.1", cluster.reserve_port())
            assert cluster.client.complete([5], max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


def test_the_documented_acl_is_enough_and_a_missing_command_is_named(tiny, tmp_path, engine):
    rules = re.search(r"ACL SETUSER (.*?)```", (ROOT / "docs/queues.md").read_text(), re.DOTALL)[1].split()
    (tmp_path / "keys.toml").write_text('[[key]]\ntenant="a"\nsecret="k"\nmax_concurrent=5\nrequests_per_second=99')
    with running_cluster(own_redis=True, start=False, model=f"tiny={tiny}", api_keys=tmp_path / "keys.toml") as cluster:
        port = start_redis(cluster.stack.group)
        admin = redis.Redis("127.0.0.1", port, protocol=2)
        admin.execute_command("ACL", "SETUSER", *rules)
        url = cluster.settings.redis_url = f"redis://{rules[0]}:PASSWORD@127.0.0.1:{port}"
        cluster.stack.start_services()
        cluster.stack.spawn("gateway", grpc_port=cluster.reserve_port(), http_port=cluster.reserve_port())
        cluster.wait_until_ready()
        cluster.use_key("k")
        Stream(cluster.client, engine, session="s").assert_undisturbed()
        assert not admin.acl_log()
        admin.execute_command("ACL", "SETUSER", rules[0], "-client|reply")  # as on some hosted servers
        admin.client_kill_filter(user=rules[0])
        eventually(admin.acl_log)
        cluster.wait_until_ready()
        Stream(cluster.client, engine, session="s").assert_undisturbed()
        for rule, named in (("-xdel", "XDEL"), ("-evalsha", "evalsha")):
            admin.execute_command("ACL", "SETUSER", rules[0], rule)
            result = foretype("scheduler", "--redis-url", url, timeout=120)
            assert result.returncode == 1 and result.stderr.count("\n") == 1 and named in result.stderr


@pytest.mark.parametrize("persistence", [("--save", "3600 1"), ("--appendonly", "yes")])
def test_a_redis_that_writes_prompts_to_disk_is_refused_unless_allowed(persistence):
    with running_cluster(own_redis=True, start=False) as cluster:
        url = cluster.settings.redis_url = f"redis://127.0.0.1:{start_redis(cluster.stack.group, *persistence)}"
        result = foretype("scheduler", "--redis-url", url, timeout=120)
        [line] = result.stderr.splitlines()
        assert result.returncode == 1 and "writes to disk" in line
        cluster.stack.spawn("scheduler", allow_redis_disk=True)
        cluster.stack.wait_until_joined()
        assert cluster.statuses("scheduler")


@needs("redis-server-6")
def test_an_old_redis_is_refused_at_the_start_in_one_line():
    with running_cluster(own_redis=True, start=False) as cluster:
        port = start_redis(cluster.stack.group, program="redis-server-6")
        result = foretype("scheduler", "--redis-url", f"127.0.0.1:{port}", timeout=120)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "Redis 6." in line
