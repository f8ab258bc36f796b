"""The priority queues. An entry stays in its stream until it is dispatched or dropped, so XLEN is the backlog."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from redis.exceptions import NoPermissionError, OutOfMemoryError, ResponseError

from foretype.broker.channel import Command
from foretype.broker.errors import Lapsed, as_refusal
from foretype.broker.link import Link
from foretype.broker.streams import BODY_FIELD, Entry, StreamReader, parse
from foretype.protocol import messages
from foretype.protocol.errors import RequestError
from foretype.protocol.messages import QueuedRequest
from foretype.protocol.prompts import decode_queued
from foretype.protocol.request import Priority

log = logging.getLogger(__name__)

_QUEUE_TTL_MS = 30_000  # a queue that no scheduler renews expires, so that its prompts do not stay in Redis
_RENEW_S = 1.0
_READ_BLOCK_MS = 200
_QUEUE_IS_GONE = ("NOGROUP", "UNBLOCKED", "WRONGTYPE")  # how a read's error begins if a queue was deleted or replaced

# After the first two keys and arguments, there is a queue for each entry id. The reply says which are missing.
# It is empty if another scheduler leads, or the gateway seems dead, because a scheduler then removes entries silently.
_FIND_MISSING = """
local missing = {}
if redis.call('GET', KEYS[1]) ~= ARGV[1] or redis.call('HEXISTS', KEYS[2], ARGV[2]) == 0 then return missing end
for index = 3, #KEYS do
    if #redis.pcall('XRANGE', KEYS[index], ARGV[index], ARGV[index]) == 0 then table.insert(missing, index - 3) end
end
return missing
"""


class QueueEntry(NamedTuple):
    queue: str
    entry_id: bytes


def enqueue(link: Link, request: QueuedRequest, on_submitted: Callable[[QueueEntry | RequestError], None]) -> None:
    """The link must be connected. If it then loses its connection, `on_submitted` is not called."""
    queue = link.keys.queue(request.model, request.priority)

    def on_reply(reply: bytes | Exception) -> None:
        if isinstance(reply, bytes):
            on_submitted(QueueEntry(queue, reply))
        elif isinstance(reply, OutOfMemoryError):
            on_submitted(as_refusal(reply))
        elif isinstance(reply, NoPermissionError) or str(reply).startswith("WRONGTYPE"):
            on_submitted(as_refusal(ResponseError(f"{reply} ({queue})")))
        else:
            raise reply  # such as that the partition has moved, so the link joins again

    readable: Command = ("attempt", request.attempt, "tenant", request.tenant, "key", request.key_name)
    readable += ("prompt_tokens", request.prompt_tokens, "max_tokens", request.ending.max_tokens)
    body = (BODY_FIELD, messages.encode(request))
    # Not through a script, where Redis would copy and hash the prompt, and would take it even when it is full.
    link.channel.post(("XADD", queue, "*", *readable, *body), on_reply)
    link.channel.tell(("PEXPIRE", queue, _QUEUE_TTL_MS))


async def find_missing(link: Link, leader: str, entries: Sequence[QueueEntry]) -> list[int]:
    """The positions of those that are no longer in their queues."""
    names = [link.keys.leader, link.keys.members, *(entry.queue for entry in entries)]
    entry_ids = (entry.entry_id for entry in entries)
    missing: list[int] = await link.channel.run(_FIND_MISSING, names, [leader, link.id, *entry_ids])
    return missing


class QueueConsumer:
    """The leading scheduler's side.

    The consumer group is named after the leader, who destroys every other. So a new leader is given the whole
    backlog, and an old one that wakes up cannot take an entry from it.
    """

    def __init__(self, link: Link, deliver: Callable[[QueuedRequest, QueueEntry, bool], None]) -> None:
        """`deliver` is also told whether the request came alone."""
        self._link = link
        self._deliver = deliver
        self._wanted: set[str] = set()
        self._has_changed = asyncio.Event()

    def follow(self, models: Iterable[str]) -> None:
        """These, and no others."""
        wanted = {self._link.keys.queue(model, priority) for model in models for priority in Priority}
        if wanted != self._wanted:
            self._wanted = wanted
            self._has_changed.set()

    def remove(self, entry: QueueEntry) -> None:
        self._link.execute(("XDEL", entry.queue, entry.entry_id))

    async def run(self) -> None:
        taken_over: set[str] = set()
        unusable: set[str] = set()

        def survives(error: Exception) -> bool:
            """If a queue has lost its group, the gateways find out which entries went with it."""
            taken_over.clear()
            reader.follow(())
            self._has_changed.set()
            return str(error).startswith(_QUEUE_IS_GONE)

        await self._has_changed.wait()  # a standby needs no reader
        reader = StreamReader(await self._link.open_reader(), self._link.id, _READ_BLOCK_MS, self._on_entries, survives)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RENEW_S):
                    await self._has_changed.wait()
            self._has_changed.clear()
            taken_over &= self._wanted
            unusable &= self._wanted
            for queue in taken_over:
                self._link.execute(("PEXPIRE", queue, _QUEUE_TTL_MS))
            for queue in self._wanted - taken_over:
                if await self._take_over(queue):
                    taken_over.add(queue)
                    unusable.discard(queue)
                elif queue not in unusable:
                    log.error("%s is not a stream, so its requests are refused; delete it", queue)
                    unusable.add(queue)
            reader.follow(taken_over)

    def _on_entries(self, entries: list[Entry]) -> None:
        for queue, entry_id, body in entries:
            if isinstance(request := parse(body, decode_queued), QueuedRequest):
                self._deliver(request, QueueEntry(queue, entry_id), len(entries) == 1)
            else:
                self.remove(QueueEntry(queue, entry_id))

    async def _take_over(self, queue: str) -> bool:
        """Returns False if its key is not a stream."""
        own_name = self._link.id.encode()
        channel = self._link.channel
        if await channel.call("GET", self._link.keys.leader) != own_name:
            raise Lapsed("it no longer leads")
        try:
            names = {group[group.index(b"name") + 1] for group in await channel.call("XINFO", "GROUPS", queue)}
        except ResponseError:
            if await channel.call("TYPE", queue) not in (b"stream", b"none"):
                return False
            names = set()
        for name in names - {own_name}:
            self._link.execute(("XGROUP", "DESTROY", queue, name))
        if own_name not in names:
            self._link.execute(("XGROUP", "CREATE", queue, own_name, 0, "MKSTREAM"))
        self._link.execute(("PEXPIRE", queue, _QUEUE_TTL_MS))
        await self._link.flush()
        return True
