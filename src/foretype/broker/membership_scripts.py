"""The Lua scripts by which a process joins a partition, renews its lease there, and leaves.

Each is one round trip, and atomic. They are made of shared functions, one for each job. A script's arguments are the
fields of a NamedTuple. In Lua, `$name` stands for one of those, or for a key. docs/queues.md describes the keys.
"""

from string import Template
from typing import Any, NamedTuple

from foretype.broker.channel import Channel
from foretype.broker.keys import Keys


class Join(NamedTuple):
    member: str
    former_member: str  # the process's id before it lost its connection, or ""
    status: bytes
    lease_ms: int
    key_ttl_ms: int
    last_send: int  # the number of the last batch of messages that it has sent
    may_lead: bool
    reads_all_statuses: bool  # otherwise it is given only the leader's


class Renew(NamedTuple):
    member: str
    status: bytes
    lease_ms: int
    key_ttl_ms: int
    last_send: int
    may_lead: bool
    reads_all_statuses: bool
    status_changed: bool  # in a way that the other members must hear of
    known_version: bytes  # the partition's version in the last reply, or b"" to be sent everything
    first_unread: bytes  # the inbox's entries before this id are deleted; b"" deletes none


class Leave(NamedTuple):
    member: str
    key_ttl_ms: int


_UPKEEP = """
local function now_ms()
    local time = redis.call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function remove_member(id)
    redis.call('ZREM', $leases_key, id)
    redis.call('HDEL', $members_key, id)
    redis.call('HDEL', $sends_key, id)
    redis.call('ZREM', $changed_key, id)
end

-- Returns their ids. The caller deletes their inboxes, because a script may touch only the keys that it was given.
local function remove_expired_members(now)
    local expired = redis.call('ZRANGEBYSCORE', $leases_key, '-inf', now)
    for i = 1, #expired do remove_member(expired[i]) end
    return expired
end

-- Returns the leader if it is a scheduler with a lease. Otherwise it frees the post, and returns false.
local function verify_leader(leader)
    if not leader or (redis.call('ZSCORE', $leases_key, leader) and string.find(leader, '^scheduler')) then
        return leader
    end
    redis.call('DEL', $leader_key)
    return false
end

-- Changes to the members are numbered. In $changed_key a member's score is the number of its latest change, and the
-- score of the empty name is the counter. Returns the counter, which it first advances if there is a change.
local function count_change(has_changed)
    local counter = redis.call('ZSCORE', $changed_key, '')
    if not counter then
        -- Start from the clock's microseconds, so that the numbers keep rising even if the key was deleted.
        local time = redis.call('TIME')
        counter = redis.call('ZADD', $changed_key, 'INCR', time[1] * 1000000 + time[2], '')
        redis.call('PEXPIRE', $changed_key, $key_ttl_ms)
    elseif has_changed then
        counter = redis.call('ZADD', $changed_key, 'INCR', '1', '')
    end
    return counter
end
"""

_HEARTBEAT = """
-- The first member that may lead takes a free post. Returns the leader, or false.
local function elect(leader)
    if leader or not $may_lead then return leader end
    redis.call('SET', $leader_key, $member)
    return $member
end

-- The keys expire, because no process is left to delete them if all members die.
local function extend_shared_keys()
    for i = 1, 5 do redis.call('PEXPIRE', KEYS[i], $key_ttl_ms) end
end

-- Returns ids and statuses in turns, as HGETALL does.
local function statuses_of(ids)
    local statuses = {}
    for _, id in ipairs(ids) do
        local stored = redis.call('HMGET', $members_key, id)[1]
        if stored then
            table.insert(statuses, id)
            table.insert(statuses, stored)
        end
    end
    return statuses
end

-- Returns false if the partition is still at version `known`, and otherwise {version, leader, live ids, statuses}.
local function changes_since(known, counter, leader)
    -- The member count and the leader are part of the version, because an edit with redis-cli advances no counter.
    local member_count = redis.call('HLEN', $members_key)
    local version = counter .. ' ' .. member_count .. ' ' .. (leader or '')
    if version == known then return false end
    local statuses
    if not $reads_all_statuses then
        statuses = statuses_of({leader or nil})
    elseif known == '' or redis.call('ZCARD', $changed_key) ~= member_count + 1 then
        statuses = redis.call('HGETALL', $members_key)  -- also if some member's change number is missing
    else
        local known_counter = string.match(known, '%S+')
        statuses = statuses_of(redis.call('ZRANGEBYSCORE', $changed_key, '(' .. known_counter, '+inf'))
    end
    return {version, leader or '', redis.call('ZRANGE', $leases_key, 0, -1), statuses}
end
"""

# Join and Renew reply {Redis's time in ms, entries ever deleted from the inbox, expired members, changes or nil}.
_JOIN = """
local function wrong_key_type()
    for i, wanted in ipairs({'hash', 'zset', 'string', 'zset', 'hash'}) do
        local found = redis.call('TYPE', KEYS[i]).ok
        if found ~= wanted and found ~= 'none' then
            return 'WRONGTYPE ' .. KEYS[i] .. ' is a ' .. found .. ', not a ' .. wanted .. '; delete it'
        end
    end
end

local problem = wrong_key_type()
if problem then return redis.error_reply(problem) end
local now = now_ms()
local expired = remove_expired_members(now)
if $former_member ~= '' then
    remove_member($former_member)
    redis.call('DEL', $former_inbox_key)
end
local leader = verify_leader(redis.call('GET', $leader_key))
local counter = count_change(true)

redis.call('XGROUP', 'CREATE', $inbox_key, 'owner', 0, 'MKSTREAM')
redis.call('HSET', $sends_key, $member, $last_send)
redis.call('ZADD', $leases_key, now + $lease_ms, $member)
redis.call('HSET', $members_key, $member, $status)
redis.call('ZADD', $changed_key, counter, $member)
leader = elect(leader)
extend_shared_keys()
redis.call('PEXPIRE', $inbox_key, $key_ttl_ms)
return {now, 0, expired, changes_since('', counter, leader)}
"""

# If the process must join again, the reply is instead the reason.
_RENEW = """
-- Extends the lease and stores the status. Returns a reason if the membership has lapsed.
local function renew_lease(now)
    -- CH also gives 0 for a second heartbeat within one millisecond.
    local updated = redis.call('ZADD', $leases_key, 'XX', 'CH', now + $lease_ms, $member)
    if updated == 0 and not redis.call('ZSCORE', $leases_key, $member) then
        return 'its lease ran out, or Redis restarted'
    elseif redis.call('HSET', $members_key, $member, $status) == 1 then
        return 'it was removed from ' .. $members_key
    elseif (tonumber(redis.call('HMGET', $sends_key, $member)[1]) or 0) < tonumber($last_send) then
        return 'a message that it sent was lost'
    end
end

-- Deletes the entries that have been read. Returns how many were ever deleted, by anybody, or nil without an inbox.
local function trim_inbox()
    if $first_unread ~= '' then redis.pcall('XTRIM', $inbox_key, 'MINID', $first_unread) end
    local info, added, length = redis.pcall('XINFO', 'STREAM', $inbox_key)
    if info.err then return nil end
    for i = 1, #info, 2 do
        if info[i] == 'entries-added' then added = info[i + 1] elseif info[i] == 'length' then length = info[i + 1] end
    end
    return added - length
end

local now = now_ms()
local expired = remove_expired_members(now)
local leader = redis.call('GET', $leader_key)
-- Workers are many, so they normally leave the shared keys to the gateways and schedulers.
local tends_shared_keys = $reads_all_statuses or #expired > 0 or not leader
if tends_shared_keys then leader = verify_leader(leader) end
local counter = count_change($status_changed or #expired > 0)

local reason = renew_lease(now)
if reason then return reason end
local deleted_entries = trim_inbox()
if not deleted_entries then return 'its inbox was removed' end
if $status_changed then redis.call('ZADD', $changed_key, counter, $member) end
leader = elect(leader)
if tends_shared_keys then extend_shared_keys() end
redis.call('PEXPIRE', $inbox_key, $key_ttl_ms)
return {now, deleted_entries, expired, changes_since($known_version, counter, leader)}
"""

_LEAVE = """
remove_expired_members(now_ms())
remove_member($member)
redis.call('DEL', $inbox_key)
verify_leader(redis.call('GET', $leader_key))
count_change(true)
if redis.call('HLEN', $members_key) == 0 then redis.call('DEL', $changed_key) end
"""


def _script(call: type[Join | Renew | Leave], source: str) -> str:
    """Replaces each `$name`. Locals would serve too, but functions that capture them cost Redis a tenth more."""
    keys = "members", "leases", "leader", "changed", "sends", "inbox", "former_inbox"
    names = {f"{key}_key": f"KEYS[{number}]" for number, key in enumerate(keys, 1)}
    for number, (name, kind) in enumerate(call.__annotations__.items(), 1):
        names[name] = f"(ARGV[{number}] == '1')" if kind is bool else f"ARGV[{number}]"
    # allow-oom: a full Redis must not make healthy processes look dead.
    return "#!lua flags=allow-oom" + Template(source).substitute(names)


_SCRIPTS = {
    Join: _script(Join, _UPKEEP + _HEARTBEAT + _JOIN),
    Renew: _script(Renew, _UPKEEP + _HEARTBEAT + _RENEW),
    Leave: _script(Leave, _UPKEEP + _LEAVE),
}


async def run_script(channel: Channel, keys: Keys, call: Join | Renew | Leave) -> Any:
    names = [keys.members, keys.leases, keys.leader, keys.changed, keys.sends, keys.inbox(call.member)]
    if isinstance(call, Join):
        names.append(keys.inbox(call.former_member))
    arguments = [int(value) if isinstance(value, bool) else value for value in call]
    return await channel.run(_SCRIPTS[type(call)], names, arguments)
