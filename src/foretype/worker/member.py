"""A worker as a member of the cluster, whatever it computes: its partitions, their shares of it, and their clocks."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

from msgspec.structs import replace

from foretype.broker.cluster import Cluster
from foretype.broker.errors import Lapsed
from foretype.broker.link import BEAT_S, Member
from foretype.broker.links import Links
from foretype.broker.seats import Seat
from foretype.protocol.messages import Assignment, Demand, Message, Microbatch, Offer, Request
from foretype.protocol.names import Role, partition_of
from foretype.protocol.prompts import MissingPrompt, ReceivedPrompts
from foretype.protocol.request import Priority
from foretype.protocol.status import DecodeStatus, PrefillStatus
from foretype.startup.settings import ServiceSettings
from foretype.worker.shares import Shares


class RequestHandler(Member, Protocol):
    """What runs a member's requests: a worker with a model, or a simulated one."""

    def status(self, partition: int) -> PrefillStatus | DecodeStatus: ...

    def requests(self) -> Iterable[Request]:
        """Those that it has taken, and not finished."""

    def is_done_with(self, partition: int) -> bool:
        """Whether the member can leave the partition without losing work."""

    def on_tick(self) -> None:
        """Called every BEAT_S."""


class WorkerMember:
    """Stands between the links and the handler, and passes every event on.

    Each partition has a clock of its own, so it converts requests' times to this host's monotonic clock and back.
    """

    def __init__(self, settings: ServiceSettings, role: Role, slots: int, handler: RequestHandler) -> None:
        self.links = Links(settings, role, self)
        self._handler = handler
        self._seat = Seat(self.links, settings.lease_s, handler.status, handler.is_done_with)
        self._shares = Shares(slots, self._count_requests)
        self._demanded_at: dict[int, float] = {}  # by partition
        self._prompts: defaultdict[int, ReceivedPrompts] = defaultdict(ReceivedPrompts)  # by partition

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._seat.run())
            while True:
                await asyncio.sleep(BEAT_S)
                self.on_tick()

    def status(self, partition: int) -> PrefillStatus | DecodeStatus:
        return self._handler.status(partition)

    def on_tick(self) -> None:
        self._send_all(self._shares.take_turns())
        self._handler.on_tick()

    def on_message(self, message: Message, partition: int) -> None:
        if isinstance(message, Microbatch):
            for assignment in message.assignments:
                assignment.request = self._on_local_clock(assignment.request)
        elif isinstance(message, Offer):
            message.request = self._on_local_clock(message.request)
        elif isinstance(message, Demand) and _is_valid(message, partition):
            self._demanded_at[partition] = time.monotonic()
            self._send_all(self._shares.on_demand(message, self.links[partition].id))
        self._handler.on_message(message, partition)

    def prompt_of(self, assignment: Assignment, partition: int) -> list[int]:
        """A prompt comes as an edit of an earlier one, so call this once for every assignment, in order."""
        try:
            return self._prompts[partition].apply(assignment.request.attempt, assignment.prompt)
        except MissingPrompt as error:
            raise Lapsed(str(error)) from None

    def send_offer(self, decode_worker: str, offer: Offer) -> None:
        self.links.send(decode_worker, replace(offer, request=self._on_partition_clock(offer.request)))

    def on_cluster(self, cluster: Cluster) -> None:
        scheduler = self._shares.scheduler_of(cluster.partition)
        if scheduler and cluster.has_lost(scheduler, self._demanded_at[cluster.partition]):
            self._send_all(self._shares.drop(cluster.partition))
        self._handler.on_cluster(cluster)

    def on_disconnect(self, partition: int) -> None:
        self._prompts.pop(partition, None)
        self._send_all(self._shares.drop(partition))
        self._handler.on_disconnect(partition)

    def _on_local_clock(self, request: Request) -> Request:
        return _shift_times(request, -self.links.beside(request.gateway).cluster_time(0))

    def _on_partition_clock(self, request: Request) -> Request:
        return _shift_times(request, self.links.beside(request.gateway).cluster_time(0))

    def _count_requests(self) -> dict[int, list[int]]:
        """For each partition and priority, the requests that are at least that urgent."""
        counts: defaultdict[int, list[int]] = defaultdict(lambda: [0] * len(Priority))
        for request in self._handler.requests():
            counts[partition_of(request.gateway)][request.priority] += 1
        return {partition: list(itertools.accumulate(each)) for partition, each in counts.items()}

    def _send_all(self, messages: list[tuple[str, Message]]) -> None:
        for scheduler, message in messages:
            self.links.send(scheduler, message)


def _shift_times(request: Request, seconds: float) -> Request:
    return replace(request, created=request.created + seconds, deadline=request.deadline and request.deadline + seconds)


def _is_valid(demand: Demand, partition: int) -> bool:
    is_whole = len(demand.held) == len(demand.needed) == len(Priority)
    return is_whole and min(demand.held + demand.needed) >= 0 and partition_of(demand.scheduler) == partition
