"""Connections to Redis."""

import re
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import AuthenticationError, RedisError

from foretype.errors import StartupError
from foretype.messages import VERSION
from foretype.settings import ServiceSettings

BrokerError = (RedisError, OSError)
Command = tuple[str | bytes | int, ...]
Entry = tuple[str, bytes, bytes | None]  # stream, entry id, and body unless the entry is not in our format

BODY_FIELD = b"body.v%d" % VERSION
_TIMEOUT_S = 3.0


def connect(settings: ServiceSettings) -> Redis:
    # from_url never retries, so nothing is sent twice. RESP2 gives stream replies one shape.
    options: dict[str, Any] = {"protocol": 2, "socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S}
    if settings.redis_password:
        options["password"] = settings.redis_password.get_secret_value()
    if settings.redis_ca:
        if not settings.redis_url.startswith("rediss"):
            raise StartupError("--redis-ca needs a rediss:// address in --redis-url")
        options["ssl_ca_certs"] = str(settings.redis_ca)
    try:
        client: Redis = Redis.from_url(settings.redis_url, **options)
    except ValueError as error:
        raise StartupError(f"--redis-url is not valid: {error}") from None
    return client


def explain(settings: ServiceSettings, error: BaseException) -> str:
    address = re.sub(r"(?<=//).*@|\?.*", "", settings.redis_url)  # without the password
    if isinstance(error, AuthenticationError):
        return f"Redis at {address} refused the password; set --redis-password"
    return f"cannot use Redis at {address} ({error}); start it, or set --redis-url"


async def check_reachable(settings: ServiceSettings) -> None:
    async with connect(settings) as client:
        try:
            await client.ping()
        except BrokerError as error:
            raise StartupError(explain(settings, error)) from None


class StreamReader:
    """One long-lived connection for blocking reads."""

    def __init__(self, client: Redis) -> None:
        self._pool = client.connection_pool

    async def __aenter__(self) -> "StreamReader":
        self._connection = await self._pool.get_connection()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.disconnect(nowait=True)  # a read may still be pending
        await self._pool.release(self._connection)

    async def read(self, *commands: Command) -> list[Entry]:
        """Sends the commands in one go. The last is the read."""
        await self._connection.send_packed_command(self._connection.pack_commands(commands), check_health=False)
        replies: list[Any] = [await self._connection.read_response() for _ in commands]
        return [
            (stream.decode(), entry_id, fields[-1] if fields and fields[-2] == BODY_FIELD else None)
            for stream, entries in replies[-1] or ()
            for entry_id, fields in entries
        ]
