"""Who is alive in a partition, and which scheduler leads it.

Each heartbeat renews a lease, removes the members whose leases have run out, and fills the leader's post if it is free.
Its reply has only the statuses that have changed since the last one, so it costs the same in a cluster of any size.
"""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import msgspec

from foretype.broker.channel import Channel
from foretype.broker.cluster import Cluster
from foretype.broker.errors import Lapsed, OtherVersion
from foretype.broker.keys import Keys
from foretype.broker.membership_scripts import Join, Leave, Renew, run_script
from foretype.protocol.names import Role
from foretype.protocol.status import THIS_VERSION, ForeignStatus, MemberStatus, SchedulerStatus, decode_status

log = logging.getLogger(__name__)

_MAX_CLOCK_ROUND_TRIP_S = 0.005  # a slower reply says too little about Redis's clock
_STATUSES_READ_PER_S = 200  # by a leader, which needs the workers' changing speeds
_KEY_TTL_LEASES = 5


def _read_cluster(stored: list[bytes], alive: Iterable[bytes], leader: bytes | None, earlier: Cluster) -> Cluster:
    """`stored` alternates ids and statuses. Anybody with redis-cli may have put something else among them."""
    statuses = {}
    for name, value in zip(stored[::2], stored[1::2], strict=True):
        try:
            statuses[name] = decode_status(value)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            _complain_once(name[:64])
    ids = {name: name.decode(errors="replace") for name in alive}
    members: dict[str, MemberStatus] = {}
    other_versions: dict[str, ForeignStatus] = {}
    for name, member in ids.items():
        status = statuses.get(name) or earlier.members.get(member) or earlier.other_versions.get(member)
        if isinstance(status, ForeignStatus):
            other_versions[member] = status
        elif status:
            members[member] = status
    leader_id = (leader or b"").decode(errors="replace") or None
    return Cluster(leader_id, members, earlier.as_of, frozenset(ids.values()), earlier.partition, other_versions)


async def look_at(channel: Channel, keys: Keys) -> tuple[Cluster, dict[str, float]]:
    """Reads the partition without joining it. Also returns when each lease ends, in ms on Redis's clock."""
    asked = time.monotonic()
    (seconds, microseconds), leases, statuses, leader = await asyncio.gather(
        channel.call("TIME"),
        channel.call("ZRANGE", keys.leases, 0, -1, "WITHSCORES"),
        channel.call("HGETALL", keys.members),
        channel.call("GET", keys.leader),
    )
    now_ms = int(seconds) * 1000 + int(microseconds) / 1000
    alive = {name: end for name, end in sorted(zip(leases[::2], map(float, leases[1::2]), strict=True)) if end > now_ms}
    cluster = _read_cluster(statuses, alive, leader if leader in alive else None, Cluster(as_of=asked))
    return cluster, {name.decode(errors="replace"): end for name, end in alive.items()}


def refuse_other_version(cluster: Cluster, is_starting: bool = False) -> None:
    """Raises if the leader speaks another protocol. With no leader, a starting process checks the gateways instead."""
    for member, status in cluster.other_versions.items():
        is_in_charge = is_starting and status.role == Role.GATEWAY and not cluster.leader
        if member == cluster.leader or is_in_charge:
            raise OtherVersion(
                f"{member} runs Foretype {status.version}, which does not mix with this service's {THIS_VERSION}; "
                "see docs/upgrading.md"
            )


@lru_cache(maxsize=4096)
def _complain_once(name: bytes) -> None:
    log.warning("skipping %r among the members, which is not a heartbeat", name.decode(errors="replace"))


class Heartbeat(NamedTuple):
    """What a process learns from one."""

    cluster: Cluster
    deleted_from_inbox: int  # entries since it joined, whoever deleted them
    expired_members: list[bytes]  # this heartbeat has removed them, but not their inboxes


class Membership:
    """One process's membership of one partition."""

    def __init__(self, partition: int, lease_s: float) -> None:
        self._lease_ms = round(lease_s * 1000)
        self._key_ttl_ms = _KEY_TTL_LEASES * self._lease_ms
        self._cluster = Cluster(partition=partition)
        self._known_version = b""
        self._all_read_at = 0.0
        self._announced: MemberStatus | None = None  # the last status sent, without its volatile fields
        # Numbers the link's batches of messages. It starts at 1, so that a deleted count, read as 0, shows as a loss.
        self.last_send = 1
        self.clock_offset = time.time() - time.monotonic()  # from this host's monotonic clock to Redis's

    def has_changed(self, status: MemberStatus) -> bool:
        """Whether the other members must read this status."""
        return status.without_volatile_fields() != self._announced

    async def join(
        self, channel: Channel, keys: Keys, member: str, status: MemberStatus, former_member: str = ""
    ) -> Heartbeat:
        call = Join(
            member=member,
            former_member=former_member,
            status=msgspec.json.encode(status),
            lease_ms=self._lease_ms,
            key_ttl_ms=self._key_ttl_ms,
            last_send=self.last_send,
            may_lead=_may_lead(status),
            reads_all_statuses=_reads_all_statuses(status),
        )
        return await self._beat(channel, keys, call, status)

    async def renew(
        self, channel: Channel, keys: Keys, member: str, status: MemberStatus, last_read: bytes = b""
    ) -> Heartbeat:
        """Also deletes the inbox's entries up to `last_read`. Raises Lapsed if the process must join again."""
        # Volatile fields count as no change, so a leader regularly asks for every status.
        is_stale = time.monotonic() - self._all_read_at > len(self._cluster.alive) / _STATUSES_READ_PER_S
        call = Renew(
            member=member,
            status=msgspec.json.encode(status),
            lease_ms=self._lease_ms,
            key_ttl_ms=self._key_ttl_ms,
            last_send=self.last_send,
            may_lead=_may_lead(status),
            reads_all_statuses=_reads_all_statuses(status),
            status_changed=self.has_changed(status),
            known_version=b"" if is_stale and self._cluster.leader == member else self._known_version,
            first_unread=last_read and _next_entry_id(last_read),
        )
        return await self._beat(channel, keys, call, status)

    async def leave(self, channel: Channel, keys: Keys, member: str) -> None:
        await run_script(channel, keys, Leave(member, self._key_ttl_ms))

    async def _beat(self, channel: Channel, keys: Keys, call: Join | Renew, status: MemberStatus) -> Heartbeat:
        self._announced = status.without_volatile_fields()
        asked = time.monotonic()
        reply = await run_script(channel, keys, call)
        if isinstance(reply, bytes):
            raise Lapsed(reply.decode())
        now_ms, deleted_from_inbox, expired_members, changes = reply
        if isinstance(call, Join) or time.monotonic() - asked < _MAX_CLOCK_ROUND_TRIP_S:
            self.clock_offset = now_ms / 1000 - asked
        self._cluster = replace(self._cluster, as_of=asked)
        if changes:
            self._known_version, leader, alive, statuses = changes
            self._cluster = _read_cluster(statuses, alive, leader, self._cluster)
        if isinstance(call, Join) or not call.known_version:
            self._all_read_at = asked
        return Heartbeat(self._cluster, deleted_from_inbox, expired_members)


def _may_lead(status: MemberStatus) -> bool:
    return isinstance(status, SchedulerStatus) and not (status.draining or status.leads_its_share)


def _reads_all_statuses(status: MemberStatus) -> bool:
    return status.role in (Role.GATEWAY, Role.SCHEDULER)


def _next_entry_id(entry_id: bytes) -> bytes:
    milliseconds, _, number = entry_id.partition(b"-")
    return b"%b-%d" % (milliseconds, int(number) + 1)
