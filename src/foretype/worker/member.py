"""What any worker does as a member of the cluster, whatever it computes: it serves partitions, and takes requests."""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from foretype.broker.cluster import Cluster
from foretype.broker.errors import Lapsed
from foretype.broker.link import BEAT_S
from foretype.broker.links import Links
from foretype.broker.seats import Seat
from foretype.protocol.messages import Assignment, Demand, Message, Microbatch, Offer, Request
from foretype.protocol.names import Role, partition_of
from foretype.protocol.prompts import MissingPrompt, ReceivedPrompts
from foretype.protocol.request import Priority
from foretype.protocol.status import DecodeStatus, PrefillStatus
from foretype.startup.settings import ServiceSettings
from foretype.worker.shares import Shares


class WorkerMember(ABC):
    """Within a worker, a request's times are on the monotonic clock, as each partition has a clock of its own."""

    role: Role

    def __init__(self, settings: ServiceSettings, slots: int) -> None:
        self.links = Links(settings, self.role, self)
        self._seat = Seat(self.links, settings.lease_s, self.status, self.is_done_with)
        self._shares = Shares(slots, self._count_requests)
        self._demanded_at: dict[int, float] = {}  # by partition
        self._prompts: defaultdict[int, ReceivedPrompts] = defaultdict(ReceivedPrompts)  # by partition

    @abstractmethod
    def status(self, partition: int) -> PrefillStatus | DecodeStatus: ...

    @abstractmethod
    def requests(self) -> Iterable[Request]:
        """Those that it has taken, and not finished."""

    @abstractmethod
    def take(self, assignment: Assignment) -> None: ...

    def is_done_with(self, partition: int) -> bool:
        return partition not in self._count_requests()

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._seat.run())
            while True:
                await asyncio.sleep(BEAT_S)
                self.on_tick()

    def on_tick(self) -> None:
        self._send_all(self._shares.take_turns())

    def on_message(self, message: Message, partition: int) -> None:
        """An Offer is left to the decode worker, once its times have been converted."""
        if isinstance(message, Microbatch):
            for assignment in message.assignments:
                request = assignment.request
                request.prompt = self.prompt_of(assignment, partition)
                assignment.request = self._shifted(request, -1)
                self.take(assignment)
        elif isinstance(message, Offer):
            message.request = self._shifted(message.request, -1)
        elif isinstance(message, Demand) and _is_valid(message, partition):
            self._demanded_at[partition] = time.monotonic()
            self._send_all(self._shares.on_demand(message, self.links[partition].id))

    def prompt_of(self, assignment: Assignment, partition: int) -> list[int]:
        try:
            return self._prompts[partition].apply(assignment.request.attempt, assignment.prompt)
        except MissingPrompt as error:
            raise Lapsed(str(error)) from None

    def send_offer(self, decode_worker: str, offer: Offer) -> None:
        self.links.send(decode_worker, replace(offer, request=self._shifted(offer.request, +1)))

    def on_cluster(self, cluster: Cluster) -> None:
        scheduler = self._shares.scheduler_of(cluster.partition)
        if scheduler and cluster.has_lost(scheduler, self._demanded_at[cluster.partition]):
            self._send_all(self._shares.drop(cluster.partition))

    def on_disconnect(self, partition: int) -> None:
        self._prompts.pop(partition, None)
        self._send_all(self._shares.drop(partition))

    def _shifted(self, request: Request, sign: int) -> Request:
        """To the clock of its partition, or with -1 from it."""
        offset = sign * self.links.beside(request.gateway).cluster_time(0)
        return replace(
            request, created=request.created + offset, deadline=request.deadline and request.deadline + offset
        )

    def _count_requests(self) -> dict[int, list[int]]:
        counts: defaultdict[int, list[int]] = defaultdict(lambda: [0] * len(Priority))
        for request in self.requests():
            counts[partition_of(request.gateway)][request.priority] += 1
        return {partition: list(itertools.accumulate(each)) for partition, each in counts.items()}

    def _send_all(self, messages: list[tuple[str, Message]]) -> None:
        for scheduler, message in messages:
            self.links.send(scheduler, message)


def _is_valid(demand: Demand, partition: int) -> bool:
    is_whole = len(demand.held) == len(demand.needed) == len(Priority)
    return is_whole and min(demand.held + demand.needed) >= 0 and partition_of(demand.scheduler) == partition
