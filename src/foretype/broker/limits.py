"""An API key's rate and concurrency limits, counted in Redis so that they hold across gateways."""

import asyncio
import itertools
from typing import NamedTuple

from foretype.broker import keys
from foretype.broker.connection import BrokerError, as_refusal, in_time
from foretype.broker.link import Link
from foretype.protocol.errors import Fault, RequestError

# The hash holds a token bucket, and each gateway's count of open requests. A dead gateway's count is dropped.
# A session's open requests are a set. One more is let in even at the limit, since it is about to cancel them.
# The reply is 0 to admit, -1 at the limit of open requests, or else the milliseconds until the bucket has a token.
_ENTER = """
local usage, leases, session, gateway = KEYS[1], KEYS[2], KEYS[3], ARGV[1]
local rate, burst, most_open = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local idle_s, this_request, most_superseded = ARGV[5], ARGV[6], tonumber(ARGV[7])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local fields = redis.call('HGETALL', usage)
local open = 0
local tokens, at = burst, now
for i = 1, #fields, 2 do
    local name, value = fields[i], tonumber(fields[i + 1])
    if not value then redis.call('HDEL', usage, name)
    elseif name == 'tokens' then tokens = value
    elseif name == 'at' then at = value
    elseif redis.call('ZSCORE', leases, name) then open = open + math.max(value, 0)
    else redis.call('HDEL', usage, name) end
end
if most_open > 0 and open >= most_open then
    local own = 0
    for _, request in ipairs(session and redis.call('SMEMBERS', session) or {}) do
        if redis.call('ZSCORE', leases, string.match(request, '%S*')) then own = own + 1 end
    end
    if own == 0 or own >= most_superseded then return -1 end
end
if rate > 0 then
    tokens = math.min(burst, tokens + (now - at) * rate)
    if tokens < 1 then return math.ceil((1 - tokens) / rate * 1000) end
    redis.call('HSET', usage, 'tokens', tokens - 1, 'at', now)
end
if most_open > 0 then redis.call('HINCRBY', usage, gateway, 1) end
redis.call('EXPIRE', usage, idle_s)
if session then
    redis.call('SADD', session, this_request)
    redis.call('EXPIRE', session, idle_s)
end
return 0
"""
_MOST_SUPERSEDED = 64  # of a session's requests that may still be open when another arrives
_IDLE_S = 3600
_MAX_CONNECTIONS = 16  # so that a burst cannot use up the connection pool, which heartbeats need too


class Admission(NamedTuple):
    key_digest: bytes
    gateway: str
    session_key: str | None
    request: str


class KeyLimiter:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._script = link.client.register_script(_ENTER)
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._serials = itertools.count()

    async def enter(self, key_digest: bytes, rate: float, burst: int, most_open: int, session: str) -> Admission:
        """Counts one request, or raises. 0 means no limit."""
        gateway = self._link.id
        session_key = keys.session_usage(key_digest, session) if session and most_open else None
        admission = Admission(key_digest, gateway, session_key, f"{gateway} {next(self._serials)}")
        names = [keys.key_usage(key_digest), keys.LEASES]
        if session_key:
            names.append(session_key)
        arguments: list[str | float] = [gateway, rate, burst, most_open, _IDLE_S, admission.request, _MOST_SUPERSEDED]
        try:
            async with in_time(), self._connections:
                wait_ms = await self._script(names, arguments)
        except BrokerError as error:
            refusal = as_refusal(error)
            raise RequestError(refusal.fault, f"this key's limits cannot be checked: {refusal}", 1) from None
        if wait_ms < 0:
            raise RequestError(Fault.RATE_LIMITED, f"this key already has its limit of {most_open} requests open", 0.1)
        if wait_ms:
            raise RequestError(Fault.RATE_LIMITED, f"this key is limited to {rate:g} requests a second", wait_ms / 1000)
        return admission

    def leave(self, admission: Admission) -> None:
        if admission.session_key:
            self._link.execute(("SREM", admission.session_key, admission.request))
        if admission.gateway == self._link.id:
            self._link.execute(("HINCRBY", keys.key_usage(admission.key_digest), admission.gateway, -1))
            self._link.execute(("EXPIRE", keys.key_usage(admission.key_digest), _IDLE_S))
