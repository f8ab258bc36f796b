"""Rate and concurrency limits of keys and tenants, counted in Redis so that they hold across gateways."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from foretype.broker.errors import BrokerError, as_refusal, is_failover
from foretype.broker.link import Link
from foretype.broker.links import Links
from foretype.keys.file import Quota
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.names import partition_for

# Each account is a hash with a token bucket, and each gateway's count of open requests. A dead gateway's is dropped.
# A session's open requests are a set. One more is let in even at the limit, since it is about to cancel them.
# All accounts are checked before any is charged, so a request that one refuses costs the others nothing.
# The reply is empty to admit. Otherwise it has the account's number, and either -1 for its limit of open requests or
# the milliseconds until its bucket has a token.
_ENTER = """
local gateway, this_request, idle_s, most_superseded = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local count = (#ARGV - 4) / 3
local leases, session = KEYS[count + 1], KEYS[count + 2]
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local function supersedes()
    local own = 0
    for _, request in ipairs(session and redis.call('SMEMBERS', session) or {}) do
        if redis.call('ZSCORE', leases, string.match(request, '%S*')) then own = own + 1 end
    end
    return own > 0 and own < most_superseded
end

local accounts = {}
for number = 1, count do
    local usage, first = KEYS[number], 2 + 3 * number
    local rate, burst, most_open = tonumber(ARGV[first]), tonumber(ARGV[first + 1]), tonumber(ARGV[first + 2])
    local fields = redis.call('HGETALL', usage)
    local open, tokens, at = 0, burst, now
    for i = 1, #fields, 2 do
        local name, value = fields[i], tonumber(fields[i + 1])
        if not value then redis.call('HDEL', usage, name)
        elseif name == 'tokens' then tokens = value
        elseif name == 'at' then at = value
        elseif redis.call('ZSCORE', leases, name) then open = open + math.max(value, 0)
        else redis.call('HDEL', usage, name) end
    end
    if most_open > 0 and open >= most_open and not supersedes() then return {number, -1} end
    tokens = math.min(burst, tokens + (now - at) * rate)
    if rate > 0 and tokens < 1 then return {number, math.ceil((1 - tokens) / rate * 1000)} end
    accounts[usage] = {rate = rate, tokens = tokens, most_open = most_open}
end

for usage, account in pairs(accounts) do
    if account.rate > 0 then redis.call('HSET', usage, 'tokens', account.tokens - 1, 'at', now) end
    if account.most_open > 0 then redis.call('HINCRBY', usage, gateway, 1) end
    redis.call('EXPIRE', usage, idle_s)
end
if session then
    redis.call('SADD', session, this_request)
    redis.call('EXPIRE', session, idle_s)
end
return {}
"""
_MOST_SUPERSEDED = 64  # of a session's requests that may still be open when another arrives
_IDLE_S = 3600
_RETRY_S = 0.1
_UNCHECKED = "this key's limits cannot be checked"


class Account(NamedTuple):
    holder: str  # as a refusal names it, such as "this key"
    digest: bytes
    quota: Quota


class CountedRequest(NamedTuple):
    link: Link
    open_in: list[str]  # the accounts that count it as open
    gateway: str
    session_key: str | None
    request: str


class Limiter:
    """An account is kept in one partition, whichever its requests go to. While that is away, the next one stands in."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._serials = itertools.count()

    async def enter(self, accounts: Sequence[Account], session: str, patience_s: float) -> CountedRequest:
        """Counts one request against all of the accounts, or raises. They are kept where the last one is."""
        give_up_at = time.monotonic() + patience_s
        while True:
            for link in self._links.connected_from(partition_for(accounts[-1].digest, len(self._links))):
                try:
                    return await self._enter(link, accounts, session)
                except BrokerError as error:
                    if not is_failover(error):
                        refusal = as_refusal(error)
                        raise RequestError(refusal.fault, f"{_UNCHECKED}: {refusal}", 1) from None
            if time.monotonic() >= give_up_at:
                raise RequestError(Fault.UNAVAILABLE, f"{_UNCHECKED}: {self._links.problem}", 1)
            await asyncio.sleep(_RETRY_S)

    async def _enter(self, link: Link, accounts: Sequence[Account], session: str) -> CountedRequest:
        gateway, keys = link.id, link.keys
        open_in = [keys.usage(account.digest) for account in accounts if account.quota.max_concurrent]
        session_key = keys.session_usage(accounts[0].digest, session) if session and open_in else None
        counted = CountedRequest(link, open_in, gateway, session_key, f"{gateway} {next(self._serials)}")
        names = [*(keys.usage(account.digest) for account in accounts), keys.leases]
        if session_key:
            names.append(session_key)
        arguments: list[str | float] = [gateway, counted.request, _IDLE_S, _MOST_SUPERSEDED]
        arguments += [limit for account in accounts for limit in account.quota]
        if refused := await link.channel.run(_ENTER, names, arguments):
            number, wait_ms = refused
            raise _over_limit(accounts[number - 1], wait_ms)
        return counted

    def leave(self, counted: CountedRequest) -> None:
        link = counted.link
        if counted.session_key:
            link.execute(("SREM", counted.session_key, counted.request))
        if counted.gateway == link.id:
            for usage in counted.open_in:
                link.execute(("HINCRBY", usage, counted.gateway, -1))
                link.execute(("EXPIRE", usage, _IDLE_S))


def _over_limit(account: Account, wait_ms: int) -> RequestError:
    holder, _, quota = account
    if wait_ms < 0:
        message = f"{holder} already has its limit of {quota.max_concurrent} requests open"
        return RequestError(Fault.RATE_LIMITED, message, 0.1)
    message = f"{holder} is limited to {quota.requests_per_second:g} requests a second"
    return RequestError(Fault.RATE_LIMITED, message, wait_ms / 1000)
