"""The entries of queues and inboxes, and how they are read."""

import logging
from collections.abc import Callable, Collection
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

    def __init__(
        self,
        channel: Channel,
        group: str,
        block_ms: int,
        on_entries: Callable[[list[Entry]], None],
        survives: Callable[[Exception], bool] = lambda _: False,
    ) -> None:
        """An error that it does not survive breaks the channel, as does one that `on_entries` raises."""
        self._channel = channel
        self._read: Command = ("XREADGROUP", "GROUP", group, "reader", "COUNT", _ENTRIES_A_READ, "BLOCK", block_ms)
        self._on_entries = on_entries
        self._survives = survives
        self._command: Command | None = None
        self._unanswered = 0

    def follow(self, streams: Collection[str]) -> None:
        """Reads that have been asked for already still name the earlier streams."""
        self._command = (*self._read, "NOACK", "STREAMS", *streams, *">" * len(streams)) if streams else None
        self._ask(1)

    def _ask(self, reads: int) -> None:
        if self._command and not self._unanswered:
            self._unanswered = reads
            for _ in range(reads):
                self._channel.post(self._command, self._on_reply)

    def _on_reply(self, reply: Any) -> None:
        self._unanswered -= 1
        entries = []
        if not isinstance(reply, Exception):
            entries = stream_entries(reply)
        elif not self._survives(reply):
            raise reply
        if entries:
            self._on_entries(entries)
        self._ask(READS_AHEAD if entries else 1)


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
