"""Who is alive, and which scheduler leads. One script renews a lease, removes dead members and elects a leader."""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec

from foretype.broker import keys
from foretype.broker.scripts import ScriptRunner
from foretype.protocol.messages import Role
from foretype.protocol.status import MemberStatus

log = logging.getLogger(__name__)

# allow-oom: a full Redis must not make healthy processes look dead.
_BEAT = """#!lua flags=allow-oom
local members, leases, leader_key = KEYS[1], KEYS[2], KEYS[3]
local inboxes, id, status, lease_ms, joining, may_lead, wants_statuses, former = unpack(ARGV)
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
if not leader and may_lead == '1' then
    leader = id
    redis.call('SET', leader_key, id)
end
-- The keys expire, since no process is left to delete them if all members die.
for _, key in ipairs({members, leases, leader_key, inbox}) do redis.call('PEXPIRE', key, 5 * lease_ms) end

local stream, facts = redis.call('XINFO', 'STREAM', inbox), {}
for i = 1, #stream, 2 do facts[stream[i]] = stream[i + 1] end
local removed = facts['entries-added'] - facts['length'] - 1  -- not counting the entry that created the inbox
local statuses = wants_statuses == '1' and redis.call('HGETALL', members) or {}
return {now, leader or '', removed, redis.call('ZRANGE', leases, 0, -1), statuses}
"""

_MAX_CLOCK_ROUND_TRIP_S = 0.005  # a slower reply says too little about Redis's clock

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

    @property
    def models(self) -> set[str]:
        """Those that a worker serves or a gateway offers."""
        return {model for status in self.members.values() for model in (status.model, *status.models) if model}

    def workers(self, role: Role, model: str) -> list[MemberStatus]:
        """Those that take new work."""
        return [
            status
            for status in self.members.values()
            if status.role is role and status.model == model and not status.draining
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
            if status.revision in found:
                found[status.revision].append(status)
                prefilled.add(status.revision)
        if self.members[self.leader].needs_prefill:
            return {revision: statuses for revision, statuses in found.items() if revision in prefilled}
        return found


class Lapsed(Exception):
    """This process is not a member any more: it was too slow, or Redis lost some of its data."""


class Membership:
    def __init__(self, scripts: ScriptRunner, lease_s: float) -> None:
        self._scripts = scripts
        self._lease_ms = round(lease_s * 1000)
        self.clock_offset = time.time() - time.monotonic()
        self.removed_from_inbox = 0  # entries, by this process or by anyone else

    async def beat(self, member: str, status: MemberStatus, replacing: str | None = None) -> Cluster:
        """To join, give `replacing`: the member's former id, or "" if it had none."""
        joining = replacing is not None
        may_lead = status.role is Role.SCHEDULER and not status.draining
        wants_statuses = status.role in (Role.GATEWAY, Role.SCHEDULER)
        flags = [int(flag) for flag in (joining, may_lead, wants_statuses)]
        asked = time.monotonic()
        reply = await self._call(member, msgspec.json.encode(status), self._lease_ms, *flags, replacing or "")
        if isinstance(reply, bytes):
            raise Lapsed(reply.decode())
        now_ms, leader, self.removed_from_inbox, alive, statuses = reply
        if joining or time.monotonic() - asked < _MAX_CLOCK_ROUND_TRIP_S:
            self.clock_offset = now_ms / 1000 - asked
        stored = dict(zip(statuses[::2], statuses[1::2], strict=True))  # the reply alternates ids and statuses
        members = read_statuses(stored, alive)
        names = frozenset(name.decode(errors="replace") for name in alive)
        return Cluster(leader.decode(errors="replace") or None, members, asked, names)

    async def leave(self, member: str) -> None:
        """A beat with no id of its own only removes the member that it replaces."""
        await self._call("", "", 0, 0, 0, 0, member)

    async def _call(self, *arguments: str | bytes | int) -> Any:
        return await self._scripts.run(_BEAT, [keys.MEMBERS, keys.LEASES, keys.LEADER], [keys.INBOX_PREFIX, *arguments])
