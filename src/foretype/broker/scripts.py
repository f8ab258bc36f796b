"""Runs the Lua scripts that a process calls for every step and heartbeat.

redis-py's client takes a connection from its pool for each call, and encodes the call in Python. That costs several
times what the call itself does, on cores that the kernels want.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError

from foretype.broker.connection import Command, exchange, in_time


class ScriptRunner:
    """Calls take turns on one connection. Heartbeats are among them, so it is never idle for long enough to be cut."""

    def __init__(self, client: Redis) -> None:
        self._pool = client.connection_pool
        self._connection: AbstractConnection | None = None
        self._turn = asyncio.Lock()

    async def run(self, script: str, keys: Sequence[str], arguments: Sequence[str | bytes | int]) -> Any:
        call: Command = ("EVALSHA", _name_of(script), len(keys), *keys, *arguments)
        async with in_time(), self._turn:
            if self._connection is None:
                self._connection = await self._pool.get_connection()
            elif not self._connection.is_connected:
                await self._connection.connect()  # unlike a write, this asks the sentinels where the master is now
            try:
                return await exchange(self._connection, call)
            except NoScriptError:
                await exchange(self._connection, ("SCRIPT", "LOAD", script))
                return await exchange(self._connection, call)


@cache
def _name_of(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
