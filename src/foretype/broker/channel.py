"""One connection to Redis, on which commands are pipelined.

redis-py's client takes a connection from its pool for each call, arms a time-out and reads through a stream. That costs
several times what the call itself does, and every request makes a dozen calls. So it only tells where to connect.
"""

import asyncio
import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self, cast

import hiredis
from redis import exceptions

from foretype.protocol.messages import BODY_VERSION

Argument = str | bytes | int | float
Command = tuple[Argument, ...]
OnReply = Callable[[Any], None]  # an error that Redis answers with comes as an exception object
Entry = tuple[str, bytes, bytes | None]  # stream, entry id, and body unless the entry is not in our format

BODY_FIELD = b"body.v%d" % BODY_VERSION
TIMEOUT_S = 3
_ERRORS = {
    "OOM": exceptions.OutOfMemoryError,
    "NOSCRIPT": exceptions.NoScriptError,
    "NOPERM": exceptions.NoPermissionError,
    "NOAUTH": exceptions.AuthenticationError,
    "WRONGPASS": exceptions.AuthenticationError,
}


class Channel(asyncio.Protocol):
    """It never connects again and never repeats a command, so nothing is sent twice."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = hiredis.Reader(replyError=_as_exception)
        self._awaited: deque[OnReply | asyncio.Future[Any]] = deque()
        self._silent_seconds = 0
        self._error: Exception | None = None
        self._broken = asyncio.Event()

    @property
    def unanswered(self) -> int:
        return len(self._awaited)

    def post(self, command: Command, on_reply: OnReply) -> None:
        """If the connection breaks, there is no reply. If `on_reply` raises, that breaks the connection."""
        if self._error is None:
            self._write(command, on_reply)

    def call(self, *command: Argument) -> asyncio.Future[Any]:
        """The command is sent at once, whenever its reply is awaited."""
        reply = self._loop.create_future()
        if self._error is None:
            self._write(command, reply)
        else:
            reply.set_exception(self._error)
        return reply

    async def run(self, script: str, keys: Sequence[str], arguments: Sequence[Argument]) -> Any:
        command = script_call(script, keys, arguments)
        try:
            return await self.call(*command)
        except exceptions.NoScriptError:
            await self.call("SCRIPT", "LOAD", script)
            return await self.call(*command)

    async def watch(self) -> None:
        """Raises whatever breaks the connection."""
        await self._broken.wait()
        assert self._error
        raise self._error

    def close(self, error: Exception | None = None) -> None:
        if self._error:
            return
        self._error = error or exceptions.ConnectionError("the connection was closed")
        self._timer.cancel()
        self._transport.abort()
        self._broken.set()
        while self._awaited:
            reply = self._awaited.popleft()
            if isinstance(reply, asyncio.Future) and not reply.done():
                reply.set_exception(self._error)
                reply.exception()  # its caller may be cancelled before it looks, which asyncio would log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = self._loop.call_later(1, self._count_silence)

    def connection_lost(self, error: Exception | None) -> None:
        self.close(error or exceptions.ConnectionError("it closed the connection"))

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0
        try:
            self._parser.feed(data)
            while self._awaited and (reply := self._parser.gets()) is not False:
                receiver = self._awaited.popleft()
                if not isinstance(receiver, asyncio.Future):
                    receiver(reply)
                elif receiver.cancelled():
                    continue
                elif isinstance(reply, Exception):
                    receiver.set_exception(reply)
                else:
                    receiver.set_result(reply)
        except hiredis.ProtocolError:
            self.close(exceptions.InvalidResponse("what answers there is not Redis"))
        except Exception as error:
            self.close(error)

    def _write(self, command: Command, receiver: OnReply | asyncio.Future[Any]) -> None:
        if not self._transport.is_closing():  # or else `connection_lost` is about to be called
            self._transport.write(hiredis.pack_command(command))  # type: ignore[arg-type]
        self._awaited.append(receiver)

    def _count_silence(self) -> None:
        """It counts its own calls, so that a pause of this process is not taken for Redis's silence."""
        self._silent_seconds = self._silent_seconds + 1 if self._awaited else 0
        if self._silent_seconds > TIMEOUT_S:
            self.close(TimeoutError())
        else:
            self._timer = self._loop.call_later(1, self._count_silence)


def script_call(script: str, keys: Sequence[str], arguments: Sequence[Argument]) -> Command:
    """Redis must have loaded the script."""
    return "EVALSHA", _name_of(script), len(keys), *keys, *arguments


def stream_entries(reply: Any) -> list[Entry]:
    """From the reply to XREAD or XREADGROUP."""
    return [
        (stream.decode(), entry_id, _body(fields)) for stream, entries in reply or () for entry_id, fields in entries
    ]


def _body(fields: list[bytes] | None) -> bytes | None:
    """`fields` alternates names and values. The body is the last field."""
    if fields and fields[-2] == BODY_FIELD:
        return fields[-1]
    return None


@cache
def _name_of(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


def _as_exception(text: str) -> Exception:
    return _ERRORS.get(text.partition(" ")[0], exceptions.ResponseError)(text.removeprefix("ERR "))
