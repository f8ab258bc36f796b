"""A look at the cluster from outside, which changes nothing."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from foretype.broker.channel import Channel
from foretype.broker.cluster import Cluster, merge
from foretype.broker.errors import BrokerError, describe_address, explain
from foretype.broker.locator import Locator, partitions_in_use
from foretype.broker.membership import look_at
from foretype.protocol.errors import StartupError
from foretype.protocol.request import Priority
from foretype.startup.network import join_address
from foretype.startup.settings import ServiceSettings


class QueueLength(NamedTuple):
    partition: int
    model: str
    priority: Priority
    key: str
    length: int


@dataclass
class Snapshot:
    redis_address: str
    partition_count: int
    cluster: Cluster = field(default_factory=Cluster)  # of all partitions together
    partitions: list[Cluster] = field(default_factory=list)  # those that could be read
    nodes: dict[int, str] = field(default_factory=dict)  # in a Redis Cluster: where each of those is
    unreachable: dict[int, str] = field(default_factory=dict)  # the others, and why
    queue_lengths: list[QueueLength] = field(default_factory=list)
    unread: int = 0  # entries in all inboxes
    leases: dict[str, float] = field(default_factory=dict)  # when each id's runs out, in milliseconds on Redis's clock

    @property
    def queues(self) -> dict[tuple[str, Priority], int]:
        """Summed over the partitions."""
        totals: Counter[tuple[str, Priority]] = Counter()
        for queue in self.queue_lengths:
            totals[queue.model, queue.priority] += queue.length
        return dict(totals)


async def take_snapshot(settings: ServiceSettings) -> Snapshot:
    """Unless the settings give the number of partitions, it is that of the schedulers."""
    locator = Locator(settings)
    count = settings.partitions
    try:
        if "partitions" not in settings.model_fields_set:
            channel, location = await locator.open(0, count)
            with channel:
                count = min(await partitions_in_use(channel, location.is_cluster), default=count)
    except BrokerError as error:
        raise StartupError(explain(settings, error)) from None

    snapshot = Snapshot(describe_address(settings), count)

    async def add(partition: int) -> None:
        try:
            await _add_partition(snapshot, locator, partition)
        except BrokerError as error:
            snapshot.unreachable[partition] = explain(settings, error)

    await asyncio.gather(*map(add, range(count)))
    if not snapshot.partitions:
        raise StartupError(snapshot.unreachable[0])
    snapshot.partitions.sort(key=lambda view: view.partition)
    snapshot.queue_lengths.sort()
    snapshot.cluster = merge(snapshot.partitions, count)
    return snapshot


async def _add_partition(snapshot: Snapshot, locator: Locator, partition: int) -> None:
    channel, location = await locator.open(partition, snapshot.partition_count)
    keys = location.keys
    with channel:
        view, leases = await look_at(channel, keys)
        queues = {keys.queue(model, priority): (model, priority) for model in view.models for priority in Priority}
        streams: list[str | bytes] = [*queues, *await _scan(channel, f"{keys.inbox_prefix}*")]
        replies = await asyncio.gather(*(channel.call("XLEN", key) for key in streams), return_exceptions=True)
    lengths = [reply if isinstance(reply, int) else 0 for reply in replies]  # a key may be of another type
    alive = frozenset(view.members.keys() | view.other_versions.keys())
    leader = view.leader if view.leader in alive else None
    snapshot.partitions.append(replace(view, leader=leader, alive=alive, partition=partition))
    for (key, (model, priority)), length in zip(queues.items(), lengths, strict=False):
        snapshot.queue_lengths.append(QueueLength(partition, model, priority, key, length))
    snapshot.unread += sum(lengths[len(queues) :])
    snapshot.leases |= leases
    if location.is_cluster:
        snapshot.nodes[partition] = join_address(*location.address)


async def _scan(channel: Channel, pattern: str) -> set[bytes]:
    found: set[bytes] = set()
    cursor = b""
    while cursor != b"0":
        cursor, keys = await channel.call("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
        found.update(keys)
    return found
