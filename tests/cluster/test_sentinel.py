"""Redis Sentinel, with a real failover."""

from contextlib import suppress

import pytest
import redis

from foretype.broker.locator import Locator
from foretype.protocol.errors import StartupError
from foretype.stack.processes import ProcessGroup
from foretype.stack.redis_server import find_redis_server, redis_command
from foretype.startup.settings import ServiceSettings
from support.cluster import eventually, running_cluster
from support.doctored_worker import wrapper
from support.engines import generate, make_engine, make_request


def test_a_stream_outlasts_the_death_of_the_master(tiny, reserve_port):
    [expected] = generate(make_engine(tiny), make_request([5], 150))
    first, second, watcher = reserve_port(), reserve_port(), reserve_port()

    def sentinel(*command):
        with (
            suppress(redis.RedisError),
            redis.Redis(port=watcher, host="127.0.0.1", password="p", protocol=2) as client,
        ):
            return str(client.execute_command("SENTINEL", *command))
        return ""

    with ProcessGroup() as group:
        master = group.spawn("master", [*redis_command(group.folder, first, "p"), "--repl-diskless-sync-delay", "0"])
        following = ["--replicaof", "127.0.0.1", str(first), "--masterauth", "p", "--repl-diskless-load", "swapdb"]
        group.spawn("replica", [*redis_command(group.folder, second, "p"), *following])
        with redis.Redis("127.0.0.1", second, password="p", protocol=2) as replica:
            eventually(lambda: replica.info("replication")["master_link_status"] == "up")
        (group.folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {watcher}\nrequirepass p\nsentinel monitor main 127.0.0.1 {first} 1\n"
            "sentinel auth-pass main p\nsentinel down-after-milliseconds main 1500\n"
            "sentinel failover-timeout main 5000\n"
        )
        group.spawn("sentinel", [find_redis_server(), str(group.folder / "sentinel.conf"), "--sentinel"])
        eventually(lambda: "b'ok'" in sentinel("REPLICAS", "main"))

        url = f"redis+sentinel://:p@127.0.0.1:{reserve_port()},127.0.0.1:{watcher}/main"  # the first sentinel is down
        with running_cluster(
            own_redis=True, start=False, model=str(tiny), redis_url=url, speculate=False, recovery_s=60
        ) as cluster:
            cluster.stack.spawn("gateway"), cluster.stack.spawn("scheduler")
            cluster.stack.spawn("decode-worker", wrapper("slow"))
            cluster.wait_until_ready()
            stream = cluster.client.stream([5], max_tokens=150, ignore_eos=True)
            tokens = list(next(stream).token_ids)
            master.kill()
            assert tokens + [token for response in stream for token in response.token_ids] == expected
            assert str(second) in sentinel("GET-MASTER-ADDR-BY-NAME", "main")
            assert cluster.metric('foretype_attempts_lost_total{cause="redis"}') >= 1


@pytest.mark.parametrize(
    "url", ["redis+sentinel://127.0.0.1:26379", "redis+sentinel:///main", "redis+sentinel://a:b/main"]
)
def test_a_malformed_address_is_refused(url):
    with pytest.raises(StartupError, match="--redis-url"):
        Locator(ServiceSettings(redis_url=url))
