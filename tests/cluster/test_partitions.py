"""Several partitions in one Redis, with one worker of each kind and two schedulers."""

import asyncio
import json
import shlex
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from foretype.client import Client, ForetypeError
from foretype.protocol.names import Role, name_of
from foretype_studies.simulated_workers import SimulatedWorker
from support.cluster import eventually, running_cluster
from support.engines import make_engine
from support.streams import Stream, slow_cluster

PARTITIONS, MAX_RUNNING = 6, 4
KEYS = """
key = [
    {tenant = "a", secret = "free"},
    {tenant = "b", secret = "limited", max_concurrent = 3},
]
"""


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    keys = tmp_path_factory.mktemp("partitions") / "keys.toml"
    keys.write_text(KEYS)
    settings = {"partitions": PARTITIONS, "max_running": MAX_RUNNING, "api_keys": keys, "type_through_mb": 0}
    with slow_cluster(tiny, decode=1, schedulers=2, lease_s=4, **settings) as cluster:
        port = cluster.reserve_port()
        cluster.stack.spawn("gateway", grpc_port=port, http_port=cluster.reserve_port())
        cluster.wait_until_ready()
        cluster.use_key("free")
        cluster.other_gateway = f"127.0.0.1:{port}"
        eventually(lambda: leads(cluster) == [3, 3])
        yield cluster


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny)


def leads(cluster):
    leaders = [view.leader for view in cluster.stack.snapshot().partitions]
    return all(leaders) and list(Counter(map(name_of, leaders)).values())


def requests_by_partition(cluster):
    with cluster.redis() as client:
        queues = [each.key for each in cluster.stack.snapshot().queue_lengths if each.priority.label == "interactive"]
        return [client.xinfo_stream(queue)["entries-added"] for queue in queues]


@contextmanager
def monitored(cluster):
    """Every command that Redis runs meanwhile, and whether a script has run it."""
    commands = []
    with cluster.redis() as client, client.monitor() as monitor:

        def listen():
            while b"the end" not in (line := monitor.connection.read_response()):
                _, _, source, *words = shlex.split(line.decode())
                commands.append((source == "lua]", words))

        listener = threading.Thread(target=listen)
        listener.start()
        try:
            yield commands
        finally:
            client.echo("the end")
            listener.join()


def test_a_flood_through_all_partitions_is_answered_exactly_and_overfills_no_worker(cluster, engine):
    before, fullest = requests_by_partition(cluster), 0
    streams = [Stream(cluster.client, engine, (20, 150)[each % 2], 12, session=f"s{each}") for each in range(40)]
    with ThreadPoolExecutor(len(streams)) as pool:
        answers = [pool.submit(stream.assert_undisturbed) for stream in streams]
        while not all(answer.done() for answer in answers):
            fullest = max(fullest, *(each.running + each.waiting for each in cluster.statuses("prefill", "decode")))
    assert not any(answer.exception() for answer in answers)
    assert 1 < fullest <= MAX_RUNNING
    assert all(now > then for now, then in zip(requests_by_partition(cluster), before, strict=True))


@pytest.mark.parametrize("options", [{"session": "typist"}, {}], ids=["session", "inferred"])
def test_an_editor_stays_in_one_partition_at_any_gateway(cluster, options):
    before = requests_by_partition(cluster)
    text = "".join(f"def function_{number}(argument):\n    return argument + {number}\n" for number in range(12))
    with Client(cluster.other_gateway, "free") as other:
        clients = [cluster.client, other] * 4
        usages = [
            each.complete(text + "x" * count, max_tokens=2, **options).usage for count, each in enumerate(clients)
        ]
    added = [now - then for now, then in zip(requests_by_partition(cluster), before, strict=True)]
    assert sorted(added)[-2:] == [0, 8]
    assert all(usage.cached_tokens > usage.prompt_tokens / 2 for usage in usages[1:])


def test_a_keys_limit_holds_over_all_partitions_and_gateways_and_scripts_declare_their_keys(cluster):
    with (
        Client(cluster.address, "limited") as one,
        Client(cluster.other_gateway, "limited") as other,
        monitored(cluster) as commands,
    ):
        streams = [
            client.stream([5], max_tokens=2000, ignore_eos=True, session=f"s{number}")
            for number, client in enumerate([one, other, one])
        ]
        for stream in streams:
            next(stream)
        for number in range(PARTITIONS):
            with pytest.raises(ForetypeError, match="its limit of 3 requests"):
                other.complete([5], session=f"further {number}")
        assert len(json.loads(cluster.command("cancel", "--tenant", "b", "--json").stdout)["requests"]) == 3
        eventually(lambda: any(is_in_script and ":seats:" in str(words) for is_in_script, words in list(commands)))

    touched = set()
    for is_in_script, (name, *arguments) in commands:
        if name == "EVALSHA":
            declared = arguments[2 : 2 + int(arguments[1])]
        elif is_in_script and name != "TIME":
            key = arguments[name in ("XINFO", "XGROUP")]
            assert key in declared, (name, key)
            touched.add(key.split(":")[2])
    assert touched >= {"members", "leases", "inbox", "queue", "usage", "seats", "editors"}


def test_status_finds_the_partitions_by_itself(cluster):
    report = json.loads(cluster.command("status", "--json").stdout)
    assert [each["workers"] for each in report["partitions"]] == [2] * PARTITIONS and not report["warnings"]
    assert [len(report[kind]) for kind in ("workers", "gateways", "schedulers")] == [2, 2, 2]
    assert "2 leading" in (shown := cluster.command("status").stdout) and report["partitions"][5]["leader"] in shown


def test_a_service_with_another_number_of_partitions_says_so(cluster):
    port = cluster.reserve_port()
    gateway = cluster.stack.spawn(
        "gateway", partitions=2, grpc_port=port, http_port=cluster.reserve_port(), recovery_s=0
    )

    def is_named():
        with Client(f"127.0.0.1:{port}", "free") as client, pytest.raises(ForetypeError) as failure:
            client.complete([5])
        return "has --partitions 6; every service needs the same" in str(failure.value)

    eventually(is_named)
    gateway.signal(signal.SIGTERM)
    gateway.wait(60)
    cluster.stop(gateway)


def test_a_dead_schedulers_partitions_are_taken_over_and_a_new_one_gets_its_share(cluster, engine):
    def through(disturbance):
        streams = [Stream(cluster.client, engine, 20, 25, session=f"s{each}") for each in range(16)]
        with ThreadPoolExecutor(len(streams)) as pool:
            answers = [pool.submit(stream.assert_undisturbed) for stream in streams]
            eventually(lambda: any(cluster.stack.snapshot().queues.values()))
            disturbance()
        assert not any(answer.exception() for answer in answers)

    through(lambda: cluster.stop(cluster.stack.children("scheduler")[0]))
    eventually(lambda: leads(cluster) == [PARTITIONS])
    through(lambda: cluster.stack.spawn("scheduler"))
    eventually(lambda: leads(cluster) == [3, 3])


async def test_many_workers_serve_a_partition_each_and_the_last_few_serve_all():
    with running_cluster(own_redis=True, start=False, partitions=2, lease_s=1) as cluster:
        workers = [SimulatedWorker(cluster.settings, Role.DECODE, "model", "", 0, 0.01) for _ in range(16)]
        tasks = [asyncio.create_task(worker.serve()) for worker in workers]

        def wait_for(sizes):
            def has_them():
                return [len(view.members) for view in cluster.stack.snapshot().partitions] == sizes

            return asyncio.to_thread(eventually, has_them)

        try:
            await wait_for([8, 8])
            stayers = [worker for worker in workers if worker.links[1].connected][:3]
            ids = [worker.links[1].id for worker in stayers]
            for worker, task in zip(workers, tasks, strict=True):
                if worker not in stayers:
                    task.cancel()
            await wait_for([3, 3])
            assert [worker.links[1].id for worker in stayers] == ids
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
