"""Ends the requests whose entries an operator has removed from a queue, so that what redis-cli shows is true.

The scheduler keeps what it has read in memory, and never learns of an entry that went before it was read. So it is the
gateways that look whether their entries are still there.
"""

import asyncio
import time
from contextlib import suppress

from foretype.broker.link import BEAT_S, Link
from foretype.broker.queues import find_missing
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import Purged
from foretype_gateway.dispatch.choice import Placement
from foretype_gateway.dispatch.dispatcher import Dispatcher

# Redis copies each entry that is looked up, with its prompt. So a long queue is checked a part at a time, in turn.
_CHECKED_AT_ONCE = 128


class PurgeWatcher:
    """Of one partition."""

    def __init__(self, link: Link, dispatcher: Dispatcher) -> None:
        self._link = link
        self._dispatcher = dispatcher
        self._found_one = asyncio.Event()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(BEAT_S):
                    await self._found_one.wait()
            queued = sorted(self._queued().items(), key=lambda item: item[1].entry_seen_at)
            if not self._found_one.is_set():  # or else more have probably gone, and all are checked
                recently = time.monotonic() - BEAT_S
                queued = [item for item in queued[:_CHECKED_AT_ONCE] if item[1].entry_seen_at < recently]
            self._found_one.clear()
            for first in range(0, len(queued), _CHECKED_AT_ONCE):
                await self._check(dict(queued[first : first + _CHECKED_AT_ONCE]))

    def on_message(self, purged: Purged) -> None:
        for attempt in self._queued().keys() & set(purged.attempts):
            error = RequestError(
                Fault.CANCELLED_BY_OPERATOR, "an operator removed this request from its queue in Redis"
            )
            self._dispatcher.fail(attempt, error)
            self._found_one.set()

    def _queued(self) -> dict[str, Placement]:
        return self._dispatcher.queued(self._link.partition)

    async def _check(self, placements: dict[str, Placement]) -> None:
        """They all wait for one scheduler, as a change of leader makes the dispatcher submit them again."""
        entries = {attempt: each.entry for attempt, each in placements.items() if each.entry}
        if not entries:
            return
        attempts = list(entries)
        missing = await find_missing(self._link, placements[attempts[0]].scheduler, list(entries.values()))
        for placement in placements.values():
            placement.entry_seen_at = time.monotonic()
        if missing:
            self._link.send(self._link.id, Purged([attempts[position] for position in missing]))
