"""Connects the dispatchers to Redis.

Any number of schedulers may run. Each partition has one leader, and no scheduler leads more than its even share of
them. So schedulers beyond the number of partitions stand by.
"""

import asyncio
import logging
import math

from foretype.broker.cluster import Cluster
from foretype.broker.errors import Lapsed, SteppingDown
from foretype.broker.link import Link
from foretype.broker.links import Links
from foretype.broker.queues import QueueConsumer, QueueEntry
from foretype.protocol.messages import Message, QueuedRequest
from foretype.protocol.names import Role
from foretype.protocol.status import MemberStatus, SchedulerStatus
from foretype.startup.service import run_service, until
from foretype.startup.settings import SchedulerSettings
from foretype.telemetry.metrics import Health, Monitor
from foretype_scheduler.dispatcher import Dispatcher
from foretype_scheduler.telemetry import Telemetry

log = logging.getLogger("foretype.scheduler")

_SHORTEST_TIMER_S = 0.001


class Partition:
    """This scheduler in one partition, which it leads or stands by for."""

    def __init__(self, link: Link, settings: SchedulerSettings, telemetry: Telemetry) -> None:
        self._link = link
        self._settings = settings
        self._telemetry = telemetry
        self._queues = QueueConsumer(link, self._on_request)
        self._wake = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._members: dict[str, MemberStatus] | None = None  # as the queues last followed them
        self.dispatcher: Dispatcher | None = None  # while leading
        self.cluster = Cluster()
        self.offer = self.cluster.offer  # what its gateways can use
        self.schedulers = 0  # that could lead it, this one included

    @property
    def waiting(self) -> int:
        return self.dispatcher.waiting if self.dispatcher else 0

    async def run(self) -> None:
        await self._link.run(self._queues.run, self._keep_dispatching)

    async def _keep_dispatching(self) -> None:
        while await self._wake.wait():
            self._wake.clear()
            if self.dispatcher is None:
                continue
            now = self._link.now()
            next_round_at = self.dispatcher.dispatch(now)
            if next_round_at:
                if self._timer:
                    self._timer.cancel()
                # Use a local timer: the time-out of a blocking Redis read is only as precise as the server's tick.
                delay_s = max(next_round_at - now, _SHORTEST_TIMER_S)
                self._timer = asyncio.get_running_loop().call_later(delay_s, self._wake.set)

    def on_cluster(self, cluster: Cluster) -> None:
        if cluster.members is not self.cluster.members:
            statuses = cluster.members.values()
            self.schedulers = sum(status.role is Role.SCHEDULER and not status.draining for status in statuses)
            self.offer = cluster.offer
        self.cluster = cluster
        if cluster.leader != self._link.id:
            if self.dispatcher:
                raise Lapsed("it no longer leads")  # the leader's key was removed or changed
            return
        if self.dispatcher is None:
            log.info("leading" if self._settings.partitions == 1 else f"leading partition {cluster.partition}")
            self.dispatcher = Dispatcher(self._link.id, self._settings, self, self._telemetry)
        self.dispatcher.on_members(cluster.members, self._link.cluster_time(cluster.as_of), self._link.now())
        if cluster.members is not self._members:
            self._members = cluster.members
            self._queues.follow(cluster.models)
        self._wake.set()

    def on_message(self, message: Message) -> None:
        if self.dispatcher:
            self.dispatcher.on_message(message, self._link.now())
            if self.dispatcher.needs_a_round:
                self._wake.set()

    def on_disconnect(self) -> None:
        self.dispatcher = self._members = None
        self.cluster = Cluster()
        self._queues.follow(())

    def send(self, to: str, message: Message) -> None:
        self._link.send(to, message)

    def remove_entry(self, entry: QueueEntry) -> None:
        self._queues.remove(entry)

    def _on_request(self, request: QueuedRequest, entry: QueueEntry, is_alone: bool) -> None:
        assert self.dispatcher  # only a leader follows queues
        self.dispatcher.on_request(request, entry, self._link.now(), is_alone)
        if self.dispatcher.needs_a_round:
            self._wake.set()


class Scheduler:
    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._links = Links(settings, Role.SCHEDULER, self)
        self._telemetry = Telemetry(settings.partitions)
        self._partitions = [Partition(link, settings, self._telemetry) for link in self._links]
        self._draining = False
        self._monitor = Monitor(settings, lambda: Health.of(self._links, self._draining))

    async def run(self) -> None:
        async with self._monitor.serving(), asyncio.TaskGroup() as tasks:
            for partition in self._partitions:
                tasks.create_task(partition.run())

    async def drain(self) -> None:
        """Returns once each partition has a standby to take over, or an empty backlog.

        Requests that have been sent to workers need no scheduler.
        """
        self._draining = True

        def has_standby(link: Link, partition: Partition) -> bool:
            own = partition.cluster.members.get(link.id)
            return bool(own and own.draining and partition.schedulers)

        pairs = list(zip(self._links, self._partitions, strict=True))
        await until(lambda: all(has_standby(link, each) or not each.waiting for link, each in pairs))

    def status(self, partition: int) -> SchedulerStatus:
        offer = self._partitions[partition].offer
        return SchedulerStatus(
            draining=self._draining,
            metrics=self._monitor.address,
            models=offer.models,
            tokenizers=offer.tokenizers,
            needs_prefill=self._settings.disaggregation == "always",
            gives_estimates=True,
            leads_its_share=self._partitions_led() >= self._fair_share(partition),
            waiting=self._partitions[partition].waiting,
        )

    def on_cluster(self, cluster: Cluster) -> None:
        partition = self._partitions[cluster.partition]
        partition.on_cluster(cluster)
        if partition.dispatcher and self._partitions_led() > self._fair_share(cluster.partition):
            raise SteppingDown("it leaves this partition to another scheduler")
        if next(self._links.connected_from(0)).partition == cluster.partition:  # once for each round of heartbeats
            self._report()

    def on_message(self, message: Message, partition: int) -> None:
        self._partitions[partition].on_message(message)

    def on_disconnect(self, partition: int) -> None:
        self._partitions[partition].on_disconnect()

    def _partitions_led(self) -> int:
        return sum(partition.dispatcher is not None for partition in self._partitions)

    def _fair_share(self, partition: int) -> int:
        """Rounded up, so that among a leaderless partition's schedulers there is always one below its share."""
        return math.ceil(len(self._partitions) / max(self._partitions[partition].schedulers, 1))

    def _report(self) -> None:
        views = [each.cluster for each in self._partitions if each.cluster.alive]
        self._telemetry.on_cluster(views, [each.dispatcher for each in self._partitions if each.dispatcher])


def serve(settings: SchedulerSettings) -> None:
    run_service("scheduler", settings, lambda: Scheduler(settings))
