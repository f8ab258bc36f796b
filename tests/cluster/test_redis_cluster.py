"""The default model on a Redis Cluster of three primaries, each with a replica."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import redis

from foretype.stack.processes import ProcessGroup
from foretype_studies.redis_cluster import start_redis_cluster
from support.cluster import eventually, running_cluster

EDITORS = 18


def test_every_node_carries_traffic_and_a_primarys_death_loses_no_request(tmp_path):
    (tmp_path / "keys.toml").write_text('[[key]]\ntenant = "a"\nsecret = "k"\nmax_concurrent = 100')
    with ProcessGroup() as group:
        nodes = asyncio.run(start_redis_cluster(group, "p", primaries=3, with_replicas=True, node_timeout_ms=2000))
        url = f"redis://:p@127.0.0.1:{group.reserve_port()},127.0.0.1:{nodes[0].port}"  # the first is down
        settings = {"redis_url": url, "api_keys": tmp_path / "keys.toml"}
        with running_cluster(partitions=6, type_through_mb=0, **settings) as cluster:
            cluster.use_key("k")

            def ask(editor):
                prompt = f"# module {editor}\n" + "import os\n" * (editor % 3 * 20) + "def main("
                return cluster.client.complete(prompt, max_tokens=8, ignore_eos=True, session=str(editor)).text

            def requests_on(node):
                with redis.Redis("127.0.0.1", node.port, password="p") as client:
                    return sum(client.xinfo_stream(key)["entries-added"] for key in client.keys("*:queue:*"))

            answered, is_over = [0] * EDITORS, threading.Event()

            def keep_asking(editor):
                while not is_over.is_set():
                    assert ask(editor) == expected[editor]
                    answered[editor] += 1

            def wait_for_answers():
                before = list(answered)

                def has_failed_or_all_had_two():
                    more = [now - then for now, then in zip(answered, before, strict=True)]
                    return any(editor.done() for editor in editors) or min(more) >= 2

                eventually(has_failed_or_all_had_two, 120)

            def kill_under_open_requests(node):
                """The editors share a batch and get their answers together, so at times no request is open."""
                worker = cluster.child(cluster.statuses("decode")[0])
                worker.signal(signal.SIGSTOP)
                try:
                    eventually(lambda: cluster.metric("foretype_open_requests") == EDITORS)
                    node.child.kill()
                finally:
                    worker.signal(signal.SIGCONT)

            with ThreadPoolExecutor(EDITORS) as pool:
                expected = list(pool.map(ask, range(EDITORS)))
                assert all(map(requests_on, nodes[:3]))
                assert sorted(cluster.stack.snapshot().nodes.values()) == sorted(
                    f"127.0.0.1:{node.port}" for node in nodes[:3] * 2
                )
                editors = [pool.submit(keep_asking, editor) for editor in range(EDITORS)]
                try:
                    wait_for_answers()
                    kill_under_open_requests(nodes[0])  # the only one that --redis-url leads to
                    replica = nodes[3]
                    with redis.Redis("127.0.0.1", replica.port, password="p") as client:
                        eventually(lambda: client.info("replication")["role"] == "master")
                    at_promotion = requests_on(replica)
                    eventually(lambda: requests_on(replica) > at_promotion)
                    wait_for_answers()
                finally:
                    is_over.set()
            for editor in editors:
                editor.result()
            assert cluster.metric('foretype_attempts_lost_total{cause="redis"}') >= 1
        assert not list(group.folder.glob("*.rdb"))
