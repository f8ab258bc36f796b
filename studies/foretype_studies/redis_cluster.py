"""A private Redis Cluster on loopback, for benchmarks and tests."""

import asyncio
from typing import NamedTuple

from foretype.broker.channel import Channel
from foretype.broker.errors import BrokerError
from foretype.broker.locator import Locator
from foretype.stack.processes import Child, ProcessGroup
from foretype.stack.redis_server import redis_command
from foretype.startup.settings import ServiceSettings

_SLOTS = 16384
_PATIENCE_S = 60
_POLL_S = 0.05


class Node(NamedTuple):
    child: Child
    port: int
    bus_port: int


async def start_redis_cluster(
    group: ProcessGroup, password: str, primaries: int, with_replicas: bool = False, node_timeout_ms: int = 15_000
) -> list[Node]:
    """The primaries, with equal ranges of slots, and then a replica of each."""
    nodes = [_spawn(group, password, node_timeout_ms) for _ in range(primaries * (1 + with_replicas))]
    locator = Locator(ServiceSettings(redis_url=f"redis://:{password}@127.0.0.1"))
    channels: list[Channel] = []
    try:
        async with asyncio.timeout(_PATIENCE_S):
            for node in nodes:
                channels.append(await _connect(locator, node))
            for number, channel in enumerate(channels[:primaries]):
                first, last = number * _SLOTS // primaries, (number + 1) * _SLOTS // primaries - 1
                await channel.call("CLUSTER", "ADDSLOTSRANGE", first, last)
                await channel.call("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            for number, channel in enumerate(channels):
                for node in nodes[:number]:
                    await channel.call("CLUSTER", "MEET", "127.0.0.1", node.port, node.bus_port)
            for primary, replica in zip(channels, channels[primaries:], strict=False):
                primary_id = await primary.call("CLUSTER", "MYID")
                await _wait_for(replica, primary_id, "CLUSTER", "NODES")
                await replica.call("CLUSTER", "REPLICATE", primary_id)
            for primary, replica in zip(channels, channels[primaries:], strict=False):
                await _wait_for(replica, b"master_link_status:up", "INFO", "replication")
                for channel in channels:  # only a replica that the others know as one can be elected
                    await _wait_for(channel, b"slave " + await primary.call("CLUSTER", "MYID"), "CLUSTER", "NODES")
            for channel in channels:
                await _wait_for(channel, b"cluster_state:ok", "CLUSTER", "INFO")
    finally:
        for channel in channels:
            channel.close()
    return nodes


def _spawn(group: ProcessGroup, password: str, node_timeout_ms: int) -> Node:
    port, bus_port = group.reserve_port(), group.reserve_port()
    lines = ["cluster-enabled yes", f"cluster-port {bus_port}", f"cluster-config-file nodes-{port}.conf"]
    lines += [f"cluster-node-timeout {node_timeout_ms}", "cluster-require-full-coverage no"]
    # Without swapdb, a replica would write what it is sent to its disk.
    lines += [f"masterauth {password}", "repl-diskless-load swapdb", "repl-diskless-sync-delay 0"]
    child = group.spawn("redis", redis_command(group.folder, port, password, more_lines=lines))
    child.has_joined = True
    return Node(child, port, bus_port)


async def _connect(locator: Locator, node: Node) -> Channel:
    while True:
        try:
            return await locator.connect(("127.0.0.1", node.port))
        except BrokerError:
            await asyncio.sleep(_POLL_S)


async def _wait_for(channel: Channel, text: bytes, *command: str) -> None:
    while text not in await channel.call(*command):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
