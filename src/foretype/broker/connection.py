"""Connections to Redis."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from hiredis import pack_command
from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.driver_info import DriverInfo
from redis.exceptions import AuthenticationError, NoPermissionError, OutOfMemoryError, RedisError, ResponseError

from foretype.protocol.errors import Fault, RequestError, StartupError
from foretype.protocol.messages import VERSION
from foretype.startup.settings import ServiceSettings

BrokerError = (RedisError, OSError)
Command = tuple[str | bytes | int, ...]
Entry = tuple[str, bytes, bytes | None]  # stream, entry id, and body unless the entry is not in our format

BODY_FIELD = b"body.v%d" % VERSION
_TIMEOUT_S = 3.0
_SENTINEL_TIMEOUT_S = 0.5  # before the next one is asked
_SENTINEL_PORT = 26379
_DRIVER_INFO = DriverInfo()  # made once, or each new connection reads redis-py's version from disk, on the event loop


@asynccontextmanager
async def in_time() -> AsyncIterator[None]:
    """A time-out, to be put around every use of Redis.

    redis-py's own time-out costs a task for each command, and on Python 3.11 it can swallow a cancellation. That would
    leave a service unable to stop or to join again. So a cancellation that the body swallowed is raised again here.
    """
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    async with asyncio.timeout(_TIMEOUT_S):
        yield
        if task.cancelling() > before:
            raise asyncio.CancelledError


def connect(settings: ServiceSettings) -> Redis:
    """Use it under `in_time`."""
    # from_url never retries, so nothing is sent twice. RESP2 gives stream replies one shape.
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": None,
        "socket_connect_timeout": _TIMEOUT_S,
        "driver_info": _DRIVER_INFO,
    }
    if settings.redis_password:
        options["password"] = settings.redis_password.get_secret_value()
    if settings.redis_ca:
        if not settings.redis_url.startswith("rediss"):
            raise StartupError("--redis-ca needs a rediss:// address in --redis-url")
        options["ssl_ca_certs"] = str(settings.redis_ca)
    try:
        if "+sentinel://" in settings.redis_url:
            return _through_sentinels(settings.redis_url, options)
        client: Redis = Redis.from_url(settings.redis_url, **options)
    except ValueError as error:
        raise StartupError(f"--redis-url is not valid: {error}") from None
    return client


def _through_sentinels(url: str, options: dict[str, Any]) -> Redis:
    """redis+sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT/NAME. Credentials and TLS apply to the sentinels too."""
    scheme, _, rest = url.partition("://")
    credentials, _, rest = rest.rpartition("@")
    hosts, _, name = rest.partition("/")
    places = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    if not name.strip("/") or not all(place.hostname for place in places):
        raise ValueError("Sentinel's form is redis+sentinel://HOST:PORT,HOST:PORT/NAME")
    if credentials:
        user, _, password = credentials.partition(":")
        options |= {"username": unquote(user) or None, "password": unquote(password)}
    options["retry"] = Retry(NoBackoff(), 0)
    if scheme.startswith("rediss"):
        options["ssl"] = True
    quick = {"socket_timeout": _SENTINEL_TIMEOUT_S, "socket_connect_timeout": _SENTINEL_TIMEOUT_S}
    addresses = [(place.hostname or "", place.port or _SENTINEL_PORT) for place in places]
    client: Redis = Sentinel(addresses, sentinel_kwargs=options | quick, **options).master_for(name.strip("/"))
    return client


def _without_password(url: str) -> str:
    return re.sub(r"(?<=//).*@|\?.*", "", url)


def describe_address(settings: ServiceSettings) -> str:
    """Such as "redis://127.0.0.1:6379, db 0"."""
    address = _without_password(settings.redis_url)
    if "+sentinel://" in address:
        return f"{address}, db 0"
    if not address.startswith("unix://"):
        address = "/".join(address.split("/")[:3])
    return f"{address}, db {parse_url(settings.redis_url).get('db', 0)}"


def explain(settings: ServiceSettings, error: BaseException) -> str:
    address = _without_password(settings.redis_url)
    if isinstance(error, AuthenticationError):
        return f"Redis at {address} refused the password; set --redis-password"
    if isinstance(error, NoPermissionError):
        return f"Redis at {address} denies this user a command ({error}); docs/queues.md gives the ACL"
    if isinstance(error, ResponseError):
        return f"Redis at {address} answers with an error: {error}"
    return f"cannot use Redis at {address} ({str(error) or 'it does not answer'}); start it, or set --redis-url"


def as_refusal(error: BaseException | str) -> RequestError:
    """What a client is told when Redis would not take its request. A string is an error that a script caught."""
    if isinstance(error, OutOfMemoryError):
        return RequestError(Fault.OVERLOADED, "Redis has reached its maxmemory, and takes no new requests", 1)
    if isinstance(error, ResponseError | str):
        return RequestError(Fault.UNAVAILABLE, f"Redis answers with an error: {error}", 1)
    return RequestError(Fault.UNAVAILABLE, "Redis is unreachable", 1)


async def exchange(connection: AbstractConnection, command: Command, *unheeded: Command) -> Any:
    """Sends the commands in one go, and gives the reply to the first."""
    packed = [pack_command(each) for each in (command, *unheeded)]  # type: ignore[arg-type]
    await connection.send_packed_command(packed, check_health=False)
    reply = await connection.read_response()
    for _ in unheeded:
        await connection.read_response()
    return reply


class StreamReader:
    """One long-lived connection for blocking reads."""

    def __init__(self, client: Redis) -> None:
        self._pool = client.connection_pool

    async def __aenter__(self) -> "StreamReader":
        async with in_time():
            self._connection = await self._pool.get_connection()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.disconnect(nowait=True)  # a read may still be pending
        await self._pool.release(self._connection)

    async def read(self, command: Command, *afterwards: Command) -> list[Entry]:
        """Redis runs the commands `afterwards` as soon as the read has ended."""
        async with in_time():
            reply = await exchange(self._connection, command, *afterwards)
        return [
            (stream.decode(), entry_id, _body(fields))
            for stream, entries in reply or ()
            for entry_id, fields in entries
        ]


def _body(fields: list[bytes] | None) -> bytes | None:
    """`fields` alternates names and values. The body is the last field."""
    if fields and fields[-2] == BODY_FIELD:
        return fields[-1]
    return None
