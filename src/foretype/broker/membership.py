"""Who is alive, and which scheduler leads. One script does a heartbeat, buries the dead and elects."""

import time
from dataclasses import dataclass, field

import msgspec
from redis.asyncio import Redis

from foretype.broker import keys
from foretype.broker.connection import in_time
from foretype.messages import Card, Role

_BEAT = """
local members, leases, leader_key = KEYS[1], KEYS[2], KEYS[3]
local inboxes, id, card, lease_ms, joining, stands, watches, former = unpack(ARGV)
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
if leader and not redis.call('ZSCORE', leases, leader) then
    leader = false
    redis.call('DEL', leader_key)
end
if id == '' then return false end

if joining == '1' then
    redis.call('XADD', inboxes .. id, 'MAXLEN', 0, '*', 'kind', 'none')
elseif not redis.call('ZSCORE', leases, id) then
    return false
end
redis.call('ZADD', leases, now + lease_ms, id)
redis.call('HSET', members, id, card)
if not leader and stands == '1' then
    leader = id
    redis.call('SET', leader_key, id)
end
-- If everyone dies, nobody is left to clean up.
for _, key in ipairs({members, leases, leader_key, inboxes .. id}) do redis.call('PEXPIRE', key, 5 * lease_ms) end
return {now, leader or '', watches == '1' and redis.call('HGETALL', members) or {}}
"""

decode_card = msgspec.json.Decoder(Card).decode


@dataclass(frozen=True)
class Cluster:
    """A view of the cluster. Whoever joined before `as_of` (on the monotonic clock) and is missing, is dead."""

    leader: str | None = None
    members: dict[str, Card] = field(default_factory=dict)
    as_of: float = 0.0

    def workers(self, role: Role, model: str) -> list[Card]:
        """Those that take new work."""
        return [
            card for card in self.members.values() if (card.role, card.model, card.draining) == (role, model, False)
        ]

    def revisions(self, model: str) -> dict[str, list[Card]]:
        """The revisions of a model for which a request would be served now, each with its workers."""
        if self.leader not in self.members:
            return {}
        found: dict[str, list[Card]] = {}
        for card in self.workers(Role.DECODE, model):
            found.setdefault(card.revision, []).append(card)
        prefilled = set()
        for card in self.workers(Role.PREFILL, model):
            found.get(card.revision, []).append(card)
            prefilled.add(card.revision)
        needs_prefill = self.members[self.leader].needs_prefill
        return {revision: cards for revision, cards in found.items() if revision in prefilled or not needs_prefill}


class Lapsed(Exception):
    """This process is not a member any more: it was too slow, or Redis lost its data."""


class Membership:
    def __init__(self, client: Redis, lease_s: float) -> None:
        self._script = client.register_script(_BEAT)
        self._lease_ms = round(lease_s * 1000)
        self.clock_offset = time.time() - time.monotonic()

    async def beat(self, member: str, card: Card, replacing: str | None = None) -> Cluster:
        """`replacing` makes this a joining: it is the member's former id, or "" if it had none."""
        stands = card.role is Role.SCHEDULER and not card.draining
        watches = card.role in (Role.GATEWAY, Role.SCHEDULER)
        flags = [int(flag) for flag in (replacing is not None, stands, watches)]
        asked = time.monotonic()
        reply = await self._call(member, msgspec.json.encode(card), self._lease_ms, *flags, replacing or "")
        if not reply:
            raise Lapsed("its lease ran out, or Redis restarted")
        now_ms, leader, cards = reply
        if replacing is not None or time.monotonic() - asked < 0.005:  # a slow reply says little about the clock
            self.clock_offset = now_ms / 1000 - asked
        members = {name.decode(): decode_card(card) for name, card in zip(cards[::2], cards[1::2], strict=True)}
        return Cluster(leader.decode() or None, members, asked)

    async def leave(self, member: str) -> None:
        await self._call("", "", 0, 0, 0, 0, member)

    async def _call(self, *arguments: str | bytes | int) -> tuple[int, bytes, list[bytes]] | None:
        reply: tuple[int, bytes, list[bytes]] | None
        async with in_time():
            reply = await self._script([keys.MEMBERS, keys.LEASES, keys.LEADER], [keys.INBOX_PREFIX, *arguments])
        return reply
