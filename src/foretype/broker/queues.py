"""The priority queues. An entry stays in its stream until it is dispatched or dropped, so XLEN is the backlog."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from foretype.broker import keys
from foretype.broker.connection import BODY_FIELD, Command, StreamReader, in_time
from foretype.broker.link import Link, OnRefused, parse
from foretype.broker.membership import Lapsed
from foretype.protocol import messages
from foretype.protocol.messages import Priority, Request

log = logging.getLogger(__name__)

_QUEUE_TTL_MS = 30_000  # a queue that no scheduler renews expires, so that its prompts do not stay in Redis
_CHECK_S = 1.0  # how often the queues are renewed, and checked for lost entries
_READ_ENTRIES = 512
_READ_BLOCK_MS = 200
_NO_QUEUES_PAUSE_S = 0.02

# For each queue: how many entries it has ever been given, and how many it holds. Nothing for a key of another type.
_COUNT = """
local counts = {}
for index, queue in ipairs(KEYS) do
    local stream, facts = redis.pcall('XINFO', 'STREAM', queue), {}
    for i = 1, #stream, 2 do facts[stream[i]] = stream[i + 1] end
    counts[index] = {facts['entries-added'], facts['length']}
end
return counts
"""


class QueueEntry(NamedTuple):
    queue: str
    entry_id: bytes


class _EntryCounts(NamedTuple):
    ever_added: int
    held: int


def enqueue(link: Link, request: Request, on_refused: OnRefused) -> None:
    queue = keys.queue(request.model, request.priority)
    readable: Command = ("attempt", request.attempt, "tenant", request.tenant, "prompt_tokens", len(request.prompt))
    readable += ("max_tokens", request.stopping.max_tokens)
    body = (BODY_FIELD, messages.encode(request))
    link.submit(("XADD", queue, "*", *readable, *body), on_refused)
    link.submit(("PEXPIRE", queue, _QUEUE_TTL_MS), lambda _: None)


class QueueConsumer:
    """The leading scheduler's side.

    The consumer group is named after the leader, who destroys every other. So a new leader is given the whole
    backlog, and an old one that wakes up cannot take an entry from it.
    """

    def __init__(self, link: Link, deliver: Callable[[Request, QueueEntry], None]) -> None:
        self._link = link
        self._deliver = deliver
        self._wanted: set[str] = set()
        self._count_script = link.client.register_script(_COUNT)

    def follow(self, models: Iterable[str]) -> None:
        self._wanted.update(keys.queue(model, priority) for model in models for priority in Priority)

    def unfollow_all(self) -> None:
        self._wanted.clear()

    def remove(self, entry: QueueEntry) -> None:
        self._link.execute(("XACK", entry.queue, self._link.id, entry.entry_id))
        self._link.execute(("XDEL", entry.queue, entry.entry_id))

    async def run(self) -> None:
        accounted: Counter[str] = Counter()  # for each queue that is read: entries read, or gone before the take-over
        unusable: set[str] = set()
        checked_at = 0.0
        async with StreamReader(self._link.client) as reader:
            while True:
                check_is_due = time.monotonic() - checked_at > _CHECK_S
                new_queues = self._wanted - accounted.keys()
                if not check_is_due:
                    new_queues -= unusable
                for queue in new_queues:
                    gone = await self._take_over(queue)
                    if gone is not None:
                        accounted[queue] = gone
                    elif queue not in unusable:
                        log.error("%s is not a stream, so its requests are refused; delete it", queue)
                        unusable.add(queue)
                queues = list(accounted)
                counts_before_read = {}
                if check_is_due:
                    checked_at = time.monotonic()
                    counts_before_read = await self._count(queues)
                    for queue in queues:
                        self._link.execute(("PEXPIRE", queue, _QUEUE_TTL_MS))
                if not queues:
                    await asyncio.sleep(_NO_QUEUES_PAUSE_S)
                    continue
                read = await self._read(reader, queues)
                accounted.update(read)
                # If a queue was read to its end and entries are still missing, somebody deleted them. Joining again
                # starts a new epoch, which makes the gateways submit their waiting requests again.
                for queue, counts in counts_before_read.items():
                    was_read_to_end = read[queue] < _READ_ENTRIES
                    if was_read_to_end and accounted[queue] < counts.ever_added:
                        raise Lapsed(f"unread entries were removed from {queue}")

    async def _read(self, reader: StreamReader, queues: list[str]) -> Counter[str]:
        options = ("GROUP", self._link.id, "leader", "COUNT", _READ_ENTRIES, "BLOCK", _READ_BLOCK_MS)
        only_unread = [">"] * len(queues)
        entries = await reader.read(("XREADGROUP", *options, "STREAMS", *queues, *only_unread))
        for queue, entry_id, body in entries:
            if isinstance(request := parse(body), Request):
                self._deliver(request, QueueEntry(queue, entry_id))
            else:
                self.remove(QueueEntry(queue, entry_id))
        return Counter(queue for queue, _, _ in entries)

    async def _take_over(self, queue: str) -> int | None:
        """How many entries the queue has had and no longer holds. None if its key is not a stream."""
        self._link.execute(("XGROUP", "CREATE", queue, self._link.id, 0, "MKSTREAM"))
        await self._link.flush()
        if not (counts := await self._count([queue])):
            return None
        self._link.execute(("PEXPIRE", queue, _QUEUE_TTL_MS))
        async with in_time():
            groups: Any = await self._link.client.xinfo_groups(queue)
        for group in groups:
            if group["name"] != self._link.id.encode():
                self._link.execute(("XGROUP", "DESTROY", queue, group["name"]))
        return counts[queue].ever_added - counts[queue].held

    async def _count(self, queues: list[str]) -> dict[str, _EntryCounts]:
        if not queues:
            return {}
        async with in_time():
            counts = await self._count_script(queues)
        return {queue: _EntryCounts(*pair) for queue, pair in zip(queues, counts, strict=True) if pair}
