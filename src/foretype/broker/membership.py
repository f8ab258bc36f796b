"""Who is alive in a partition, and which scheduler leads it.

One script renews a lease, removes dead members and elects a leader. It gives only the statuses that have changed
since the caller's last heartbeat, so that costs the same in a cluster of any size.
"""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from foretype.broker.channel import Argument, Channel, Command
from foretype.broker.cluster import Cluster
from foretype.broker.errors import Lapsed, OtherVersion
from foretype.broker.keys import Keys
from foretype.protocol.names import Role
from foretype.protocol.status import THIS_VERSION, ForeignStatus, MemberStatus, SchedulerStatus, decode_status

log = logging.getLogger(__name__)

# allow-oom: a full Redis must not make healthy processes look dead.
# The inboxes of the dead are left to the caller, as a script may touch only the keys that it was given.
_BEAT = """#!lua flags=allow-oom
local members, leases, leader_key, changed, sends, inbox, former_inbox = unpack(KEYS)
local id, former, status, lease_ms, joining, has_news, may_lead, wants_statuses, seen, first_unread, sent = unpack(ARGV)
if joining == '1' then
    for index, wanted in ipairs({'hash', 'zset', 'string', 'zset', 'hash'}) do
        local key = KEYS[index]
        local found = redis.call('TYPE', key).ok
        if found ~= wanted and found ~= 'none' then
            return redis.error_reply('WRONGTYPE ' .. key .. ' is a ' .. found .. ', not a ' .. wanted .. '; delete it')
        end
    end
end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local dead = redis.call('ZRANGEBYSCORE', leases, '-inf', now)
if former ~= '' then
    table.insert(dead, former)
    redis.call('DEL', former_inbox)
end
for _, member in ipairs(dead) do
    redis.call('ZREM', leases, member)
    redis.call('HDEL', members, member)
    redis.call('HDEL', sends, member)
    redis.call('ZREM', changed, member)
end
local leader = redis.call('GET', leader_key)
-- Workers are many, so they leave the upkeep to the others where they can.
local keeps_house = wants_statuses == '1' or joining == '1' or #dead > 0 or not leader
if leader and keeps_house and not (redis.call('ZSCORE', leases, leader) and string.find(leader, '^scheduler')) then
    leader = false
    redis.call('DEL', leader_key)
end
-- Changes are numbered. `changed` has the number of each member's latest, and under the empty name the latest of all.
local change = redis.call('ZSCORE', changed, '')
if not change then
    -- In microseconds, as no change is that quick: so it is above any number from before the key was lost.
    change = redis.call('ZADD', changed, 'INCR', time[1] * 1000000 + time[2], '')
    redis.call('PEXPIRE', changed, 5 * lease_ms)
elseif #dead > 0 or has_news == '1' then
    change = redis.call('ZADD', changed, 'INCR', 1, '')
end
if id == '' then
    if redis.call('HLEN', members) == 0 then redis.call('DEL', changed) end
    return false
end

if joining == '1' then
    redis.call('XGROUP', 'CREATE', inbox, 'owner', 0, 'MKSTREAM')
    redis.call('HSET', sends, id, sent)
    redis.call('ZADD', leases, now + lease_ms, id)
    redis.call('HSET', members, id, status)
elseif redis.call('ZADD', leases, 'XX', 'CH', now + lease_ms, id) == 0 and not redis.call('ZSCORE', leases, id) then
    return 'its lease ran out, or Redis restarted'
elseif redis.call('HSET', members, id, status) == 1 then
    return 'it was removed from ' .. members
elseif (tonumber(redis.call('HMGET', sends, id)[1]) or 0) < tonumber(sent) then
    return 'a message that it sent was lost'
end
if first_unread ~= '' then redis.pcall('XTRIM', inbox, 'MINID', first_unread) end
local stream, facts = redis.pcall('XINFO', 'STREAM', inbox), {}
if stream.err then return 'its inbox was removed' end
for i = 1, #stream, 2 do facts[stream[i]] = stream[i + 1] end
local removed = facts['entries-added'] - facts['length']

if has_news == '1' then redis.call('ZADD', changed, change, id) end
if not leader and may_lead == '1' then
    leader = id
    redis.call('SET', leader_key, id)
end
-- The keys expire, since no process is left to delete them if all members die.
for _, key in ipairs(keeps_house and {members, leases, leader_key, changed, sends, inbox} or {inbox}) do
    redis.call('PEXPIRE', key, 5 * lease_ms)
end

-- The count and the leader also show what other programs have done, which number no changes.
local count = redis.call('HLEN', members)
local state = change .. ' ' .. count .. ' ' .. (leader or '')
if state == seen then return {now, removed, dead} end
local statuses, wanted = {}, {leader or nil}
if wants_statuses == '1' and (seen == '' or redis.call('ZCARD', changed) ~= count + 1) then
    statuses, wanted = redis.call('HGETALL', members), {}
elseif wants_statuses == '1' then
    wanted = redis.call('ZRANGEBYSCORE', changed, '(' .. string.match(seen, '%S+'), '+inf')
end
for _, member in ipairs(wanted) do
    local its_status = redis.call('HMGET', members, member)[1]
    if its_status then
        table.insert(statuses, member)
        table.insert(statuses, its_status)
    end
end
return {now, removed, dead, state, leader or '', redis.call('ZRANGE', leases, 0, -1), statuses}
"""

_MAX_CLOCK_ROUND_TRIP_S = 0.005  # a slower reply says too little about Redis's clock
_STATUSES_READ_PER_S = 200  # by a leader, which needs the workers' changing speeds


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
    """The partition, and when each member's lease ends on Redis's clock. It changes nothing."""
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
    """The leader's version is the cluster's. Without one, a process that starts also gives way to a gateway."""
    for member, status in cluster.other_versions.items():
        is_in_charge = is_starting and status.role == Role.GATEWAY and not cluster.leader
        if member == cluster.leader or is_in_charge:
            raise OtherVersion(
                f"{member} runs Foretype {status.version}, which does not mix with this service's {THIS_VERSION}; "
                'see "Upgrading" in docs/deployment.md'
            )


@lru_cache(maxsize=4096)
def _complain_once(name: bytes) -> None:
    log.warning("skipping %r among the members, which is not a heartbeat", name.decode(errors="replace"))


class Beat(NamedTuple):
    cluster: Cluster
    removed_from_inbox: int  # entries, by this process or by anyone else
    dead: list[bytes]  # the members that this heartbeat has removed


class Membership:
    """Of one process in one partition."""

    def __init__(self, partition: int, lease_s: float) -> None:
        self._lease_ms = round(lease_s * 1000)
        self._cluster = Cluster(partition=partition)
        self._seen = b""
        self._all_read_at = 0.0
        self._profile: MemberStatus | None = None
        self.sends = 1  # the number of the link's latest. It starts at 1, so that a missing count matches none.
        self.clock_offset = time.time() - time.monotonic()

    def has_news(self, status: MemberStatus) -> bool:
        """Whether the others must read this status."""
        return status.without_volatile_fields() != self._profile

    async def beat(
        self,
        channel: Channel,
        keys: Keys,
        member: str,
        status: MemberStatus,
        last_read: bytes = b"",
        replacing: str | None = None,
    ) -> Beat:
        """To join, give `replacing`: the former id, or "". The inbox is deleted up to `last_read`."""
        joining = replacing is not None
        may_lead = isinstance(status, SchedulerStatus) and not (status.draining or status.leads_its_share)
        wants_statuses = status.role in (Role.GATEWAY, Role.SCHEDULER)
        flags = map(int, (joining, joining or self.has_news(status), may_lead, wants_statuses))
        self._profile = status.without_volatile_fields()
        asked = time.monotonic()
        is_stale = asked - self._all_read_at > len(self._cluster.alive) / _STATUSES_READ_PER_S
        seen = b"" if joining or (is_stale and self._cluster.leader == member) else self._seen
        milliseconds, _, number = last_read.partition(b"-")
        first_unread = last_read and b"%b-%d" % (milliseconds, int(number) + 1)
        arguments: Command = (msgspec.json.encode(status), self._lease_ms, *flags, seen, first_unread, self.sends)
        reply = await _run(channel, keys, member, replacing or "", *arguments)
        if isinstance(reply, bytes):
            raise Lapsed(reply.decode())
        now_ms, removed_from_inbox, dead, *changes = reply
        if joining or time.monotonic() - asked < _MAX_CLOCK_ROUND_TRIP_S:
            self.clock_offset = now_ms / 1000 - asked
        self._cluster = replace(self._cluster, as_of=asked)
        if changes:
            self._seen, leader, alive, statuses = changes
            self._cluster = _read_cluster(statuses, alive, leader, self._cluster)
        if not seen:
            self._all_read_at = asked
        return Beat(self._cluster, removed_from_inbox, dead)

    async def leave(self, channel: Channel, keys: Keys, member: str) -> None:
        """A beat with no id of its own only removes the member that it replaces."""
        await _run(channel, keys, "", member, "", self._lease_ms, 0, 1)


async def _run(channel: Channel, keys: Keys, member: str, former: str, *arguments: Argument) -> Any:
    names = [keys.members, keys.leases, keys.leader, keys.changed, keys.sends, keys.inbox(member), keys.inbox(former)]
    return await channel.run(_BEAT, names, [member, former, *arguments])
