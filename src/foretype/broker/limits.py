"""An API key's rate and concurrency limits, counted in Redis so that they hold across gateways."""

import asyncio

from foretype.broker import keys
from foretype.broker.connection import BrokerError, in_time
from foretype.broker.link import Link
from foretype.errors import Fault, RequestError

# The hash holds a token bucket, and each gateway's count of open requests. A dead gateway's count is dropped.
_ENTER = """
local usage, leases, gateway = KEYS[1], KEYS[2], ARGV[1]
local rate, burst, most_open = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local fields, open, tokens, at = redis.call('HGETALL', usage), 0, burst, now
for i = 1, #fields, 2 do
    local name, value = fields[i], tonumber(fields[i + 1])
    if name == 'tokens' then tokens = value
    elseif name == 'at' then at = value
    elseif redis.call('ZSCORE', leases, name) then open = open + math.max(value, 0)
    else redis.call('HDEL', usage, name) end
end
if most_open > 0 and open >= most_open then return -1 end
if rate > 0 then
    tokens = math.min(burst, tokens + (now - at) * rate)
    if tokens < 1 then return math.ceil((1 - tokens) / rate * 1000) end
    redis.call('HSET', usage, 'tokens', tokens - 1, 'at', now)
end
if most_open > 0 then redis.call('HINCRBY', usage, gateway, 1) end
redis.call('EXPIRE', usage, ARGV[5])
return 0
"""
_IDLE_S = 3600
_CONNECTIONS = 16  # a burst waits for these, and does not drain the pool that heartbeats need


class KeyLimiter:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._script = link.client.register_script(_ENTER)
        self._turns = asyncio.Semaphore(_CONNECTIONS)

    async def enter(self, key_digest: bytes, rate: float, burst: int, most_open: int) -> str:
        """Counts one request, or raises. 0 means no limit. Returns what `leave` needs."""
        gateway = self._link.id
        try:
            arguments: list[str | float] = [gateway, rate, burst, most_open, _IDLE_S]
            async with in_time(), self._turns:
                wait_ms = await self._script([keys.key_usage(key_digest), keys.LEASES], arguments)
        except BrokerError:
            raise RequestError(
                Fault.UNAVAILABLE, "Redis is unreachable, so this key's limits cannot be checked", 1
            ) from None
        if wait_ms < 0:
            raise RequestError(Fault.RATE_LIMITED, f"this key already has its limit of {most_open} requests open", 0.1)
        if wait_ms:
            raise RequestError(Fault.RATE_LIMITED, f"this key is limited to {rate:g} requests a second", wait_ms / 1000)
        return gateway

    def leave(self, key_digest: bytes, gateway: str) -> None:
        if gateway == self._link.id:
            self._link.execute(("HINCRBY", keys.key_usage(key_digest), gateway, -1))
            self._link.execute(("EXPIRE", keys.key_usage(key_digest), _IDLE_S))
