"""Who is alive, and which scheduler leads. One script does a heartbeat, buries the dead and elects."""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec
from redis.asyncio import Redis

from foretype.broker import keys
from foretype.broker.connection import in_time
from foretype.protocol.messages import MemberStatus, Role

log = logging.getLogger(__name__)

# allow-oom: a full Redis must not make healthy processes look dead.
_BEAT = """#!lua flags=allow-oom
local members, leases, leader_key = KEYS[1], KEYS[2], KEYS[3]
local inboxes, id, status, lease_ms, joining, stands, watches, former = unpack(ARGV)
for key, wanted in pairs({[members] = 'hash', [leases] = 'zset', [leader_key] = 'string'}) do
    local found = redis.call('TYPE', key).ok
    if found ~= wanted and found ~= 'none' then
        return redis.error_reply('WRONGTYPE ' .. key .. ' is a ' .. found .. ', not a ' .. wanted .. '; delete it')
    end
end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local dead = redis.call('ZRANGEBYSCORE', leases, '-inf', now)
if former ~= '' then table.insert(dead, former) end
for _, member in ipairs(dead) do
    redis.call('ZREM', leases, member)
    redis.call('HDEL', members, member)
    redis.call('DEL', inboxes .. member)
end
local leader = redis.call('GET', leader_key)
if leader and not (redis.call('ZSCORE', leases, leader) and string.find(leader, '^scheduler')) then
    leader = false
    redis.call('DEL', leader_key)
end
if id == '' then return false end

local inbox = inboxes .. id
if joining == '1' then
    redis.call('XADD', inbox, 'MAXLEN', 0, '*', 'kind', 'none')
elseif not redis.call('ZSCORE', leases, id) then
    return 'its lease ran out, or Redis restarted'
elseif redis.call('HEXISTS', members, id) == 0 then
    return 'it was removed from ' .. members
elseif redis.call('TYPE', inbox).ok ~= 'stream' then
    return 'its inbox was removed'
end
redis.call('ZADD', leases, now + lease_ms, id)
redis.call('HSET', members, id, status)
if not leader and stands == '1' then
    leader = id
    redis.call('SET', leader_key, id)
end
-- If everyone dies, nobody is left to clean up.
for _, key in ipairs({members, leases, leader_key, inbox}) do redis.call('PEXPIRE', key, 5 * lease_ms) end

local stream, facts = redis.call('XINFO', 'STREAM', inbox), {}
for i = 1, #stream, 2 do facts[stream[i]] = stream[i + 1] end
local removed = facts['entries-added'] - facts['length'] - 1  -- but for the entry that created it
local statuses = watches == '1' and redis.call('HGETALL', members) or {}
return {now, leader or '', removed, redis.call('ZRANGE', leases, 0, -1), statuses}
"""

_decode_status = msgspec.json.Decoder(MemberStatus).decode


def read_statuses(stored: Mapping[bytes, bytes], alive: Iterable[bytes]) -> dict[str, MemberStatus]:
    """Of the members that have a lease. Anybody with redis-cli may have put something else among them."""
    statuses = {}
    for name, value in stored.items():
        try:
            statuses[name] = _decode_status(value)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            _complain_once(name[:64])
    return {name.decode(errors="replace"): statuses[name] for name in alive if name in statuses}


@lru_cache(maxsize=4096)
def _complain_once(name: bytes) -> None:
    log.warning("skipping %r in %s, which is not a heartbeat", name.decode(errors="replace"), keys.MEMBERS)


@dataclass(frozen=True)
class Cluster:
    """A view of the cluster. Whoever joined before `as_of` (on the monotonic clock) and is missing, is dead."""

    leader: str | None = None
    members: dict[str, MemberStatus] = field(default_factory=dict)
    as_of: float = 0.0
    alive: frozenset[str] = frozenset()  # every member's id; workers get these, and no statuses

    def workers(self, role: Role, model: str) -> list[MemberStatus]:
        """Those that take new work."""
        return [
            status
            for status in self.members.values()
            if (status.role, status.model, status.draining) == (role, model, False)
        ]

    def revisions(self, model: str) -> dict[str, list[MemberStatus]]:
        """The revisions of a model for which a request would be served now, each with its workers."""
        if self.leader not in self.members:
            return {}
        found: dict[str, list[MemberStatus]] = {}
        for status in self.workers(Role.DECODE, model):
            found.setdefault(status.revision, []).append(status)
        prefilled = set()
        for status in self.workers(Role.PREFILL, model):
            found.get(status.revision, []).append(status)
            prefilled.add(status.revision)
        needs_prefill = self.members[self.leader].needs_prefill
        return {
            revision: statuses for revision, statuses in found.items() if revision in prefilled or not needs_prefill
        }


class Lapsed(Exception):
    """This process is not a member any more: it was too slow, or Redis lost some of its data."""


class Membership:
    def __init__(self, client: Redis, lease_s: float) -> None:
        self._script = client.register_script(_BEAT)
        self._lease_ms = round(lease_s * 1000)
        self.clock_offset = time.time() - time.monotonic()
        self.removed_from_inbox = 0  # entries, by this process or by anyone else

    async def beat(self, member: str, status: MemberStatus, replacing: str | None = None) -> Cluster:
        """`replacing` makes this a joining: it is the member's former id, or "" if it had none."""
        stands = status.role is Role.SCHEDULER and not status.draining
        watches = status.role in (Role.GATEWAY, Role.SCHEDULER)
        flags = [int(flag) for flag in (replacing is not None, stands, watches)]
        asked = time.monotonic()
        reply = await self._call(member, msgspec.json.encode(status), self._lease_ms, *flags, replacing or "")
        if isinstance(reply, bytes):
            raise Lapsed(reply.decode())
        now_ms, leader, self.removed_from_inbox, alive, statuses = reply
        if replacing is not None or time.monotonic() - asked < 0.005:  # a slow reply says little about the clock
            self.clock_offset = now_ms / 1000 - asked
        members = read_statuses(dict(zip(statuses[::2], statuses[1::2], strict=True)), alive)
        names = frozenset(name.decode(errors="replace") for name in alive)
        return Cluster(leader.decode(errors="replace") or None, members, asked, names)

    async def leave(self, member: str) -> None:
        await self._call("", "", 0, 0, 0, 0, member)

    async def _call(self, *arguments: str | bytes | int) -> Any:
        async with in_time():
            return await self._script([keys.MEMBERS, keys.LEASES, keys.LEADER], [keys.INBOX_PREFIX, *arguments])
