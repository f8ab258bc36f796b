"""A look at the cluster from outside, which changes nothing."""

import time
from dataclasses import dataclass
from typing import Any

from foretype.broker import keys
from foretype.broker.connection import BrokerError, connect, describe_address, explain, in_time
from foretype.broker.membership import Cluster, read_statuses
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Priority
from foretype.startup.settings import ServiceSettings


@dataclass(frozen=True)
class Snapshot:
    cluster: Cluster
    queues: dict[tuple[str, Priority], int]
    unread: int  # entries in all inboxes
    leases: dict[str, float]  # when each member's runs out, in milliseconds on Redis's clock
    redis_address: str


async def take_snapshot(settings: ServiceSettings) -> Snapshot:
    asked = time.monotonic()
    try:
        async with connect(settings) as client, in_time():
            reads: Any = client.pipeline()
            reads.time()
            reads.zrange(keys.LEASES, 0, -1, withscores=True)
            reads.hgetall(keys.MEMBERS)
            reads.get(keys.LEADER)
            (seconds, microseconds), leases, statuses, leader = await reads.execute()
            now_ms = seconds * 1000 + microseconds / 1000
            alive = [name for name, expiry in sorted(leases) if expiry > now_ms]
            members = read_statuses(statuses, alive)
            models = sorted(Cluster(members=members).models)
            queues = [(model, priority) for model in models for priority in Priority]
            for model, priority in queues:
                reads.xlen(keys.queue(model, priority))
            async for inbox in client.scan_iter(f"{keys.INBOX_PREFIX}*", count=1000):
                reads.xlen(inbox)
            replies = await reads.execute(raise_on_error=False)
            lengths = [reply if isinstance(reply, int) else 0 for reply in replies]  # a key may be of another type
    except BrokerError as error:
        raise StartupError(explain(settings, error)) from None
    leader = (leader or b"").decode(errors="replace")
    cluster = Cluster(leader if leader in members else None, members, asked, frozenset(members))
    queue_lengths = lengths[: len(queues)]
    inbox_lengths = lengths[len(queues) :]
    expiries = {name.decode(errors="replace"): expiry for name, expiry in leases if expiry > now_ms}
    queued = dict(zip(queues, queue_lengths, strict=True))
    return Snapshot(cluster, queued, sum(inbox_lengths), expiries, describe_address(settings))
