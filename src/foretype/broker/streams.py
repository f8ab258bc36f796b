"""The entries of queues and inboxes, and how they are read."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from foretype.broker.channel import Channel, Command
from foretype.protocol import messages
from foretype.protocol.messages import Message

log = logging.getLogger(__name__)

Entry = tuple[str, bytes, bytes | None]  # stream, entry id, and body unless the entry is not in our format

BODY_FIELD = b"body.v%d" % messages.BODY_VERSION
READS_AHEAD = 8
_ENTRIES_A_READ = 512


class StreamReader:
    """Blocking reads as a consumer group, whose place Redis keeps.

    So while entries keep coming, it asks for several reads at once, and each entry then costs one trip instead of two.
    """

    def __init__(self, channel: Channel, group: str, block_ms: int) -> None:
        self._channel = channel
        self._read: Command = (
            "XREADGROUP",
            "GROUP",
            group,
            "reader",
            "COUNT",
            _ENTRIES_A_READ,
            "BLOCK",
            block_ms,
            "NOACK",
        )
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._is_busy = False

    async def read(self, streams: Sequence[str]) -> list[Entry]:
        """Reads that were asked for earlier come first, with the streams that they named."""
        if not self._replies:
            command: Command = (*self._read, "STREAMS", *streams, *">" * len(streams))
            self._replies.extend(self._channel.call(*command) for _ in range(READS_AHEAD if self._is_busy else 1))
        self._is_busy = False
        entries = stream_entries(await self._replies.popleft())
        self._is_busy = bool(entries)
        return entries


def stream_entries(reply: Any) -> list[Entry]:
    """From the reply to XREAD or XREADGROUP."""
    return [
        (stream.decode(), entry_id, _body(fields)) for stream, entries in reply or () for entry_id, fields in entries
    ]


def entry_fields(message: Message) -> Command:
    return "kind", type(message).__name__.lower(), BODY_FIELD, messages.encode(message)


def parse(body: bytes | None, decode: Callable[[bytes], Message]) -> Message | None:
    try:
        return decode(body or b"")
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        log.warning("dropped an entry that is not a version %d message", messages.BODY_VERSION)
        return None


def _body(fields: list[bytes] | None) -> bytes | None:
    """`fields` alternates names and values. The body is the last field."""
    if fields and fields[-2] == BODY_FIELD:
        return fields[-1]
    return None
