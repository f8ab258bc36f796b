import asyncio
import importlib.metadata
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis.crc import key_slot
from redis.exceptions import ConnectionError, InvalidResponse, ResponseError

from foretype.broker.errors import Lapsed
from foretype.broker.keys import keys_of
from foretype.broker.locator import Locator
from foretype.broker.membership import Membership
from foretype.broker.requirements import check_redis
from foretype.broker.seats import WORKERS_PER_PARTITION, partitions_of_seat
from foretype.protocol.errors import StartupError
from foretype.protocol.names import member_id, name_of, new_name, partition_of
from foretype.protocol.request import Priority
from foretype.protocol.status import DecodeStatus, GatewayStatus, SchedulerStatus
from foretype.startup.settings import MAX_PARTITIONS, ServiceSettings
from support.cluster import running_cluster

partition_counts = st.integers(1, MAX_PARTITIONS)


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(own_redis=True, start=False) as cluster:
        yield cluster


@pytest.fixture
async def channel(cluster):
    channel, _ = await Locator(cluster.settings).open(0, 1)
    with channel:
        yield channel


@pytest.mark.parametrize("url", ["redis://127.0.0.1:1", "redis+sentinel://127.0.0.1:1/main"])
def test_a_new_connection_reads_no_package_metadata_from_disk(url, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: pytest.fail(f"the version of {name} was read"))
    Locator(ServiceSettings(redis_url=url))


async def test_scripts_outlast_a_flush_an_error_and_a_cancelled_call_and_get_their_own_replies(channel):
    def echo(text):
        return channel.run("return ARGV[1]", [], [text])

    assert await asyncio.gather(echo("a"), echo(b"b"), echo(3)) == [b"a", b"b", b"3"]
    await channel.call("SCRIPT", "FLUSH")
    assert await echo("loaded again") == b"loaded again"
    with pytest.raises(ResponseError, match="unknown command"):
        await channel.call("NONSENSE")
    await channel.call("CLIENT", "PAUSE", 300)
    unanswered = asyncio.create_task(echo("stale"))
    await asyncio.sleep(0)
    unanswered.cancel()
    assert await echo("fresh") == b"fresh"


async def test_a_broken_connection_fails_every_call_and_is_never_opened_again(cluster, channel):
    blocked = channel.call("XREAD", "BLOCK", 0, "STREAMS", "nothing", "$")
    with cluster.redis() as client:
        client.client_kill_filter(_type="normal", skipme=True)
    for call in (blocked, channel.watch()):
        with pytest.raises((ConnectionError, OSError)):
            await call
    with pytest.raises((ConnectionError, OSError)):
        await channel.call("PING")


async def test_silence_breaks_the_connection(channel):
    with pytest.raises(TimeoutError):
        await channel.call("XREAD", "BLOCK", 0, "STREAMS", "nothing", "$")


async def test_what_is_not_redis_is_named():
    async def answer(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        settings = ServiceSettings(redis_url=f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        with pytest.raises(InvalidResponse, match="not Redis"):
            await Locator(settings).open(0, 1)


async def test_several_addresses_are_refused_unless_they_are_of_a_cluster(cluster):
    settings = ServiceSettings(redis_url=f"{cluster.settings.redis_url},127.0.0.1:{cluster.reserve_port()}")
    with pytest.raises(StartupError, match="only for a Redis Cluster"):
        await check_redis(settings, may_be_away=True)


async def test_a_heartbeat_brings_only_the_statuses_that_have_changed(channel):
    keys = keys_of(0, 1, is_cluster=False)
    memberships = {name: Membership(0, lease_s=60) for name in ("gateway-a", "decode-a", "decode-b")}

    def status(name, **fields):
        return GatewayStatus() if name == "gateway-a" else DecodeStatus(model="model", revision="revision", **fields)

    async def beat(name, **fields):
        return (await memberships[name].renew(channel, keys, name, status(name, **fields))).cluster.members

    for name, membership in memberships.items():
        await membership.join(channel, keys, name, status(name))
    first = await beat("gateway-a")
    await beat("decode-a", running=5)
    assert first.keys() == memberships.keys() and await beat("gateway-a") is first

    await beat("decode-b", draining=True)
    second = await beat("gateway-a")
    assert second["decode-b"].draining and second["decode-a"] is first["decode-a"]

    await beat("decode-a", draining=True)
    await channel.call("DEL", keys.changed)
    assert (await beat("gateway-a"))["decode-a"].draining
    for name, membership in reversed(memberships.items()):
        assert name in await beat("gateway-a")
        await membership.leave(channel, keys, name)
    assert await channel.call("KEYS", "foretype:*") == []


async def test_a_standby_leads_once_the_leaders_lease_has_run_out_and_the_former_leader_must_join_again(channel):
    keys, status = keys_of(0, 1, is_cluster=False), SchedulerStatus()
    first, standby = Membership(0, lease_s=60), Membership(0, lease_s=60)
    await first.join(channel, keys, "scheduler-a.1", status)
    assert (await standby.join(channel, keys, "scheduler-b.1", status)).cluster.leader == "scheduler-a.1"

    await channel.call("ZADD", keys.leases, 1, "scheduler-a.1")
    assert (await standby.renew(channel, keys, "scheduler-b.1", SchedulerStatus(draining=True))).cluster.leader is None
    assert (await standby.renew(channel, keys, "scheduler-b.1", status)).cluster.leader == "scheduler-b.1"
    with pytest.raises(Lapsed, match="its lease ran out"):
        await first.renew(channel, keys, "scheduler-a.1", status)
    cluster = (await first.join(channel, keys, "scheduler-a.2", status, former_member="scheduler-a.1")).cluster
    assert (cluster.leader, cluster.alive) == ("scheduler-b.1", {"scheduler-a.2", "scheduler-b.1"})

    assert all([await channel.call("PTTL", key) > 0 for key in await channel.call("KEYS", "foretype:*")])
    await first.leave(channel, keys, "scheduler-a.2")
    await standby.leave(channel, keys, "scheduler-b.1")
    assert await channel.call("KEYS", "foretype:*") == []


def test_one_partition_has_the_documented_keys():
    keys = keys_of(0, 1, is_cluster=False)
    assert (keys.members, keys.inbox("a")) == ("foretype:members", "foretype:inbox:a")
    assert keys.queue("m", Priority.BATCH) == "foretype:queue:m:batch"


@given(partition_counts, st.integers(1, 16))
def test_a_partitions_keys_share_a_slot_and_partitions_spread_evenly_over_equal_nodes(partitions, nodes):
    per_node = Counter()
    for partition in range(partitions):
        keys = keys_of(partition, partitions, is_cluster=True)
        names = keys.leases, keys.inbox("{odd}"), keys.queue("{model}", Priority.BATCH), *keys.seats("group")
        assert {key_slot(name.encode()) for name in names} == {keys.slot}
        per_node[keys.slot * nodes // 16384] += 1
    counts = [per_node[node] for node in range(nodes)]
    assert max(counts) - min(counts) <= (0 if partitions % nodes == 0 else 2)


@given(partition_counts, st.integers(1, 600))
def test_seats_give_every_partition_about_as_much_of_the_workers(partitions, workers):
    seats = [partitions_of_seat(seat, workers, partitions) for seat in range(workers)]
    serving = [[seat for seat in seats if partition in seat] for partition in range(partitions)]
    assert min(map(len, serving)) >= min(workers, WORKERS_PER_PARTITION - 3)
    capacities = [sum(1 / len(seat) for seat in its_seats) for its_seats in serving]
    assert min(capacities) >= 0.55 * workers / partitions
    if workers >= WORKERS_PER_PARTITION * partitions:
        assert all(len(seat) == 1 for seat in seats)


@given(st.integers(1, 1000), partition_counts, st.data())
def test_an_id_tells_its_process_and_its_partition(joining, partitions, data):
    name, partition = new_name("decode"), data.draw(st.integers(0, partitions - 1))
    member = member_id(name, joining, partition, partitions)
    assert (name_of(member), partition_of(member)) == (name, partition)
    assert member != member_id(name, joining + 1, partition, partitions)
