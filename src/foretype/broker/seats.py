"""Which partitions a worker serves.

Where workers are few, each serves all partitions. Where they are many, each serves a few or one, so that a partition's
scheduler and Redis deal with only their part of them. The workers of one role and revision take numbered seats, and a
seat stands for a run of partitions. A worker keeps its seat, and so its editors, unless it has the last one and a lower
one falls vacant.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from foretype.broker.channel import Channel
from foretype.broker.errors import BrokerError
from foretype.broker.links import Links
from foretype.protocol.status import WorkerStatus

# A partition has about this many workers of a kind at least, or all. So one more or fewer matters little.
WORKERS_PER_PARTITION = 8
_HELD_FOR_RENEWALS = 3
_RENEWALS_A_LEASE = 50  # of all workers of a kind together; each renews at most once a lease
_GOLDEN_RATIO = 0.618

# The arguments are the worker, the seat that it had, and for how long to hold one. The reply has its seat and the
# number of workers. The seat that it had counts only if Redis has lost its data.
_TAKE_SEAT = """#!lua flags=allow-oom
local seats, leases = KEYS[1], KEYS[2]
local worker, former, hold_ms = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZADD', leases, now + hold_ms, worker)
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', now)) do
    redis.call('ZREM', leases, gone)
    redis.call('ZREM', seats, gone)
end
if hold_ms == 0 then return false end

local function is_vacant(seat) return #redis.call('ZRANGEBYSCORE', seats, seat, seat) == 0 end
local workers, seat = redis.call('ZCARD', leases), tonumber(redis.call('ZSCORE', seats, worker))
if not seat and former >= 0 and is_vacant(former) then
    seat = former
    workers = math.max(workers, seat + 1)
elseif not seat or seat >= workers then
    seat = 0
    while not is_vacant(seat) do seat = seat + 1 end
end
redis.call('ZADD', seats, seat, worker)
for _, key in ipairs(KEYS) do
    redis.call('PEXPIRE', key, hold_ms, 'NX')
    redis.call('PEXPIRE', key, hold_ms, 'GT')
end
return {seat, workers}
"""


def partitions_of_seat(seat: int, workers: int, partitions: int) -> set[int]:
    """With seats 0 to `workers` - 1 taken, every partition is served."""
    length = math.ceil(WORKERS_PER_PARTITION * partitions / workers)
    # Steps of about the golden ratio spread any number of seats evenly, and a seat's run always starts in one place.
    strides = (stride for stride in range(1, partitions + 1) if math.gcd(stride, partitions) == 1)
    first = seat * min(strides, key=lambda stride: abs(stride - _GOLDEN_RATIO * partitions))
    return {(first + step) % partitions for step in range(min(length, partitions))}


class Seat:
    """Runs a worker's links to the partitions of its seat."""

    def __init__(
        self, links: Links, lease_s: float, status: Callable[[int], WorkerStatus], is_idle: Callable[[int], bool]
    ) -> None:
        """`is_idle` tells whether the worker has nothing left of a partition's."""
        self._links = links
        self._lease_s = lease_s
        self._status = status
        self._is_idle = is_idle
        self._number = -1
        self._workers = 0
        self._partitions = set(range(len(links)))  # all, until it has a seat
        self._channel: Channel | None = None

    async def run(self) -> None:
        if len(self._links) == 1:
            return await self._links.run()
        running: dict[int, asyncio.Task[None]] = {}
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    pause_s = self._lease_s * max(self._workers / _RENEWALS_A_LEASE, 1)
                    await self._renew(_HELD_FOR_RENEWALS * pause_s)
                    for link in self._links:
                        task, is_wanted = running.get(link.partition), link.partition in self._partitions
                        # By now its scheduler has known for a lease that it is leaving.
                        if task and link.is_leaving and self._is_idle(link.partition):
                            task.cancel()
                            await asyncio.wait([running.pop(link.partition)])
                            link.is_leaving = False
                        if link.partition in running:
                            link.is_leaving |= not is_wanted
                        elif is_wanted:
                            running[link.partition] = tasks.create_task(link.run())
                    await asyncio.sleep(pause_s)
        finally:
            if self._channel:
                await self._renew(0)
            self._close()

    async def _renew(self, hold_s: float) -> None:
        """The seats are kept with the first partition. While that is away, the worker stays where it is."""
        status = self._status(0)
        hold_ms = 0 if status.draining else round(1000 * hold_s)
        with suppress(*BrokerError):
            try:
                if self._channel is None:
                    self._channel, self._location = await self._links.locator.open(0, len(self._links))
                keys = self._location.keys.seats(repr((status.role.value, status.model, status.revision)))
                reply = await self._channel.run(_TAKE_SEAT, keys, [self._links.name, self._number, hold_ms])
            except BaseException:
                self._close()
                raise
            if reply:
                self._number, self._workers = reply
                self._partitions = partitions_of_seat(self._number, self._workers, len(self._links))

    def _close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None
