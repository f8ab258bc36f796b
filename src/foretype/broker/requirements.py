"""What Foretype needs of a Redis, checked before anything depends on it."""

from contextlib import suppress
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import NoPermissionError, ResponseError

from foretype.broker import keys
from foretype.broker.connection import BrokerError, connect, explain, in_time
from foretype.protocol.errors import StartupError
from foretype.startup.settings import ServiceSettings

# One valid call of each command that Foretype makes. docs/queues.md gives them as an ACL.
_CALLS = """
DEL K, EXPIRE K 1, PEXPIRE K 1, TYPE K, SCAN 0, TIME, MULTI, EXEC, EVALSHA sha 0, SCRIPT LOAD text, GET K, SET K v,
HDEL K f, HEXISTS K f, HGETALL K, HINCRBY K f 1, HMGET K f, HSET K f v, SADD K m, SMEMBERS K, SREM K m,
ZADD K 1 m, ZRANGE K 0 1, ZRANGEBYSCORE K 0 1, ZREM K m, ZSCORE K m, XACK K g 0, XADD K * f v, XDEL K 0, XLEN K,
XGROUP CREATE K g 0, XGROUP DESTROY K g, XINFO GROUPS K, XINFO STREAM K, XREAD STREAMS K 0,
XREADGROUP GROUP g c STREAMS K 0, XRANGE K 0 0
"""
_KEYS = (
    keys.MEMBERS,
    keys.LEASES,
    keys.LEADER,
    keys.EDITORS,
    keys.INBOX_PREFIX,
    keys.QUEUE_PREFIX,
    keys.usage(b""),
)

_DENIED = """
if not redis.acl_check_cmd then return false end
local denied = {}
for _, call in ipairs(ARGV) do
    local words = {}
    for word in string.gmatch(call, '%S+') do table.insert(words, word) end
    if not redis.acl_check_cmd(unpack(words)) then table.insert(denied, call) end
end
return denied
"""


async def check_redis(settings: ServiceSettings, may_be_away: bool = False) -> None:
    """With `may_be_away`, an unreachable Redis is no error: a service waits for it. An unfit one always is."""
    async with connect(settings) as client:
        try:
            async with in_time():
                problem = await _unfit_server(client) or await _unfit_user(client)
        except BrokerError as error:
            if may_be_away and not isinstance(error, NoPermissionError):
                return
            raise StartupError(explain(settings, error)) from None
    if problem:
        raise StartupError(problem)


async def _unfit_server(client: Redis) -> str | None:
    with suppress(ResponseError):  # INFO is not among the commands that are needed
        server = await client.info("server")
        if int(str(server["redis_version"]).partition(".")[0]) < 7:
            return f"--redis-url leads to Redis {server['redis_version']}; Foretype needs version 7 or later"
        if server.get("redis_mode") == "cluster":
            return "--redis-url leads to a Redis Cluster; Foretype needs a single Redis, alone or behind Sentinel"
    return None


async def _unfit_user(client: Redis) -> str | None:
    commands = [call.strip().replace(" K", f" {keys.MEMBERS}") for call in _CALLS.split(",")]
    writes = [f"DEL {key}" for key in _KEYS]
    reply: Any = await client.register_script(_DENIED)([], commands + writes)
    if reply is None:
        return "--redis-url leads to a Redis that is too old; Foretype needs version 7 or later"
    denied = [call.decode() for call in reply]
    if not denied:
        return None
    command_names = dict.fromkeys(call.split()[0] for call in denied if call in commands)
    if command_names:
        lacks = ", ".join(command_names)
    else:
        lacks = ", ".join(f"the keys {call.removeprefix('DEL ')}*" for call in denied)
    return f"the Redis user may not use {lacks}; docs/queues.md gives the ACL"
