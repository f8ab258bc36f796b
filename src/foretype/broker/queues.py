"""The priority queues. An entry stays in its stream until it is dispatched or dropped, so XLEN is the backlog."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from foretype import messages
from foretype.broker import keys
from foretype.broker.connection import BODY_FIELD, StreamReader, in_time
from foretype.broker.link import Link, parse
from foretype.messages import Priority, Request

_ORPHAN_MS = 30_000  # a queue that no scheduler tends disappears, and its prompts with it
_TEND_S = 5.0


class Ticket(NamedTuple):
    """Where a request's entry is."""

    queue: str
    entry_id: bytes


def enqueue(link: Link, request: Request) -> None:
    queue = keys.queue(request.model, request.priority)
    readable = ("attempt", request.attempt, "tenant", request.tenant, "prompt_tokens", len(request.prompt))
    body = (BODY_FIELD, messages.encode(request))
    link.execute(("XADD", queue, "*", *readable, "max_tokens", request.ending.max_tokens, *body))
    link.execute(("PEXPIRE", queue, _ORPHAN_MS))


class QueueConsumer:
    """The leading scheduler's side.

    The consumer group is named after the leader, who destroys every other. So a new leader is given the whole
    backlog, and an old one that wakes up cannot take an entry from it.
    """

    def __init__(self, link: Link, deliver: Callable[[Request, Ticket], None]) -> None:
        self._link, self._deliver = link, deliver
        self._wanted: set[str] = set()

    def follow(self, models: Iterable[str]) -> None:
        self._wanted.update(keys.queue(model, priority) for model in models for priority in Priority)

    def unfollow_all(self) -> None:
        self._wanted.clear()

    def remove(self, ticket: Ticket) -> None:
        self._link.execute(("XACK", ticket.queue, self._link.id, ticket.entry_id))
        self._link.execute(("XDEL", ticket.queue, ticket.entry_id))

    async def run(self) -> None:
        queues: list[str] = []
        tended = 0.0
        async with StreamReader(self._link.client) as reader:
            while True:
                for queue in self._wanted.difference(queues):
                    await self._take_over(queue)
                    queues.append(queue)
                if not queues:
                    await asyncio.sleep(0.02)
                    continue
                if time.monotonic() - tended > _TEND_S:
                    tended = time.monotonic()
                    for queue in queues:
                        self._link.execute(("PEXPIRE", queue, _ORPHAN_MS))
                read = ("XREADGROUP", "GROUP", self._link.id, "leader", "COUNT", 512, "BLOCK", 200, "STREAMS")
                for queue, entry_id, body in await reader.read((*read, *queues, *[">"] * len(queues))):
                    if isinstance(request := parse(body), Request):
                        self._deliver(request, Ticket(queue, entry_id))
                    else:
                        self.remove(Ticket(queue, entry_id))

    async def _take_over(self, queue: str) -> None:
        self._link.execute(("XGROUP", "CREATE", queue, self._link.id, 0, "MKSTREAM"))
        self._link.execute(("PEXPIRE", queue, _ORPHAN_MS))
        await self._link.flush()
        async with in_time():
            groups: Any = await self._link.client.xinfo_groups(queue)
        for group in groups:
            if group["name"] != self._link.id.encode():
                self._link.execute(("XGROUP", "DESTROY", queue, group["name"]))
