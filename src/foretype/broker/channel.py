"""One connection to Redis, on which commands are pipelined.

redis-py's client takes a connection from its pool for each call, arms a time-out and reads through a stream. That costs
several times what the call itself does, and every request makes a dozen calls. So it only tells where to connect.
"""

import asyncio
import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Self, cast

import hiredis
from redis import exceptions

Argument = str | bytes | int | float
Command = tuple[Argument, ...]
OnReply = Callable[[Any], None]  # an error that Redis answers with comes as an exception object

TIMEOUT_S = 3
_pack = cast(Callable[[Command], bytes], hiredis.pack_command)
_SKIP_REPLY = _pack(("CLIENT", "REPLY", "SKIP"))
_ERRORS = {
    "OOM": exceptions.OutOfMemoryError,
    "NOSCRIPT": exceptions.NoScriptError,
    "NOPERM": exceptions.NoPermissionError,
    "NOAUTH": exceptions.AuthenticationError,
    "WRONGPASS": exceptions.AuthenticationError,
}


class Channel(asyncio.Protocol):
    """It never connects again and never repeats a command, so nothing is sent twice.

    The commands of one turn of the event loop are written together, since Redis spends most of its time on sockets.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = hiredis.Reader(replyError=_as_exception)
        self._awaited: deque[OnReply | asyncio.Future[Any]] = deque()
        self._unwritten: list[bytes] = []
        self._may_skip_replies = False
        self._silent_seconds = 0
        self._error: Exception | None = None
        self._broken = asyncio.Event()

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    async def try_skipping_replies(self) -> None:
        """Some hosted servers do not allow it."""
        with suppress(exceptions.ResponseError):
            await self.call("CLIENT", "REPLY", "ON")
            self._may_skip_replies = True

    def tell(self, command: Command) -> None:
        """Nobody learns whether it has failed. That saves Redis a write, and this process a wake-up."""
        if not self._may_skip_replies:
            self.post(command, lambda _: None)
        elif self._error is None:
            self._write(_SKIP_REPLY + _pack(command))

    def post(self, command: Command, on_reply: OnReply) -> None:
        """If the connection breaks, there is no reply. If `on_reply` raises, that breaks the connection."""
        if self._error is None:
            self._ask(command, on_reply)

    def call(self, *command: Argument) -> asyncio.Future[Any]:
        """The command is sent whether or not its reply is awaited."""
        reply = self._loop.create_future()
        if self._error is None:
            self._ask(command, reply)
        else:
            _fail(reply, self._error)
        return reply

    async def run(self, script: str, keys: Sequence[str], arguments: Sequence[Argument]) -> Any:
        command = script_call(script, keys, arguments)
        try:
            return await self.call(*command)
        except exceptions.NoScriptError:
            await self.call("SCRIPT", "LOAD", script)
            return await self.call(*command)

    def flush(self) -> None:
        """Writes now, and not at the next turn of the event loop."""
        if self._unwritten and not self._transport.is_closing():
            self._transport.write(b"".join(self._unwritten))
        self._unwritten.clear()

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
                _fail(reply, self._error)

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
                    _fail(receiver, reply)
                else:
                    receiver.set_result(reply)
            if not self._awaited and self._parser.has_data():  # later replies would go to the wrong calls
                raise exceptions.InvalidResponse("it sent a reply that nobody had asked for")
        except hiredis.ProtocolError:
            self.close(exceptions.InvalidResponse("what answers there is not Redis"))
        except Exception as error:
            self.close(error)

    def _ask(self, command: Command, receiver: OnReply | asyncio.Future[Any]) -> None:
        self._write(_pack(command))
        self._awaited.append(receiver)

    def _write(self, packed: bytes) -> None:
        if not self._unwritten:
            self._loop.call_soon(self.flush)
        self._unwritten.append(packed)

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


def _fail(reply: asyncio.Future[Any], error: Exception) -> None:
    reply.set_exception(error)
    reply.exception()  # its caller may never look, which asyncio would log


@cache
def _name_of(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


def _as_exception(text: str) -> Exception:
    return _ERRORS.get(text.partition(" ")[0], exceptions.ResponseError)(text.removeprefix("ERR "))
