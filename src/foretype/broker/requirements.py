"""What Foretype needs of a Redis, checked before anything depends on it."""

from contextlib import suppress

from redis.exceptions import NoPermissionError, ResponseError

from foretype.broker.channel import Channel
from foretype.broker.errors import BrokerError, explain
from foretype.broker.locator import Location, Locator
from foretype.protocol.errors import StartupError
from foretype.startup.settings import ServiceSettings

# One valid call of each command that Foretype makes. docs/queues.md gives them as an ACL.
_CALLS = """
DEL K, EXPIRE K 1, PEXPIRE K 1, TYPE K, SCAN 0, TIME, EVALSHA sha 0, SCRIPT LOAD text, GET K, SET K v,
HDEL K f, HEXISTS K f, HGETALL K, HINCRBY K f 1, HLEN K, HMGET K f, HSET K f v, SADD K m, SMEMBERS K, SREM K m,
ZADD K 1 m, ZCARD K, ZRANGE K 0 1, ZRANGEBYSCORE K 0 1, ZREM K m, ZSCORE K m, XADD K * f v, XDEL K 0, XLEN K,
XGROUP CREATE K g 0, XGROUP DESTROY K g, XINFO GROUPS K, XINFO STREAM K, XREAD STREAMS K 0,
XREADGROUP GROUP g c STREAMS K 0, XRANGE K 0 0, XTRIM K MINID 0
"""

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
    try:
        locator = Locator(settings)
        channel, location = await locator.open(0, settings.partitions)
        with channel:
            if len(locator.given_nodes) > 1 and not location.is_cluster:
                raise StartupError("--redis-url has several addresses, which is only for a Redis Cluster or Sentinel")
            problem = _unfit_server(location.version) or await _unfit_user(channel, location)
            if not (problem or settings.allow_redis_disk):
                problem = await _persistence(channel, location)
    except BrokerError as error:
        if may_be_away and not isinstance(error, NoPermissionError):
            return
        raise StartupError(explain(settings, error)) from None
    if problem:
        raise StartupError(problem)


def _unfit_server(version: str) -> str | None:
    if version and int(version.partition(".")[0]) < 7:
        return f"--redis-url leads to Redis {version}; Foretype needs version 7 or later"
    return None


async def _unfit_user(channel: Channel, location: Location) -> str | None:
    keys = location.keys
    commands = [call.strip().replace(" K", f" {keys.members}") for call in _CALLS.split(",")]
    written = (keys.members, keys.leases, keys.leader, keys.changed, keys.sends, keys.editors)
    writes = [f"DEL {key}" for key in (*written, keys.inbox_prefix, keys.queue_prefix, keys.usage(b""))]
    reply = await channel.run(_DENIED, [keys.members], commands + writes)  # some servers run no script without a key
    if reply is None and not location.version:  # with a version that is fit, a hosted server has left the check out
        return "--redis-url leads to a Redis that is too old; Foretype needs version 7 or later"
    denied = [call.decode() for call in reply or ()]
    if not denied:
        return None
    command_names = dict.fromkeys(call.split()[0] for call in denied if call in commands)
    if command_names:
        lacks = ", ".join(command_names)
    else:
        lacks = ", ".join(f"the keys {call.removeprefix('DEL ')}*" for call in denied)
    return f"the Redis user may not use {lacks}; docs/queues.md gives the ACL"


async def _persistence(channel: Channel, location: Location) -> str | None:
    """Redis saves snapshots unless it is told not to. Hosted servers and the documented ACL do not let us ask."""
    with suppress(ResponseError):
        if await channel.run(_DENIED, [location.keys.members], ["CONFIG GET save"]):
            return None  # asking anyway would leave an entry in Redis's log of refusals
        reply = await channel.call("CONFIG", "GET", "save", "appendonly")
        options = dict(zip(reply[::2], reply[1::2], strict=True))
        if options.get(b"save") or options.get(b"appendonly") == b"yes":
            return (
                "--redis-url leads to a Redis that writes to disk, and prompts are users' source code; "
                'set save "" and appendonly no in its configuration, or give --allow-redis-disk'
            )
    return None
