"""Ends the requests whose entries an operator has removed from a queue, so that what redis-cli shows is true.

The scheduler keeps what it has read in memory, and never learns of an entry that went before it was read. So it is the
gateways that look whether their entries are still there.
"""

import asyncio
import time
from contextlib import suppress
from itertools import islice, takewhile

from foretype.broker.cluster import Cluster
from foretype.broker.link import BEAT_S, Link
from foretype.broker.queues import find_missing
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import Purged
from foretype_gateway.dispatch.dispatcher import Dispatcher

# Redis copies each entry that is looked up, with its prompt. So a long queue is checked a part at a time, in turn.
_CHECKED_AT_ONCE = 128


class PurgeWatcher:
    """Of one partition."""

    def __init__(self, link: Link, dispatcher: Dispatcher) -> None:
        self._link = link
        self._dispatcher = dispatcher
        self._queued = dispatcher.queued(link.partition)
        self._missing: dict[str, float] = {}  # the attempts whose entries have gone, and since when that is known
        self._found_one = asyncio.Event()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(BEAT_S):
                    await self._found_one.wait()
            due = self._due()
            self._found_one.clear()
            for first in range(0, len(due), _CHECKED_AT_ONCE):
                await self._check(due[first : first + _CHECKED_AT_ONCE])

    def on_message(self, purged: Purged) -> None:
        for attempt in self._queued.keys() & purged.attempts:
            self._missing.setdefault(attempt, time.monotonic())

    def on_cluster(self, cluster: Cluster) -> None:
        """An entry also leaves its queue when it is placed, and the Placed message may have been lost from our inbox.

        The next heartbeat detects such a loss. So a missing entry counts as purged only after that heartbeat.
        """
        for attempt in [attempt for attempt, since in self._missing.items() if since < cluster.as_of]:
            del self._missing[attempt]
            if attempt in self._queued:
                reason = "an operator removed this request from its queue in Redis"
                self._dispatcher.fail(attempt, RequestError(Fault.CANCELLED_BY_OPERATOR, reason))
                self._found_one.set()

    def _due(self) -> list[str]:
        if self._found_one.is_set():  # more have probably gone
            return list(self._queued)
        recently = time.monotonic() - BEAT_S
        first = islice(self._queued, _CHECKED_AT_ONCE)
        return list(takewhile(lambda attempt: self._queued[attempt].seen_at < recently, first))

    async def _check(self, attempts: list[str]) -> None:
        """They all wait for one scheduler, as a change of leader makes the dispatcher submit them again."""
        attempts = [attempt for attempt in attempts if attempt in self._queued]
        if not attempts:
            return
        for attempt in attempts:
            self._queued[attempt].seen_at = time.monotonic()
            self._queued.move_to_end(attempt)
        entries = [self._queued[attempt].entry for attempt in attempts]
        if missing := await find_missing(self._link, self._queued[attempts[0]].scheduler, entries):
            self._link.send(self._link.id, Purged([attempts[position] for position in missing]))
