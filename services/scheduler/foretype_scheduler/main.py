"""Connects the dispatcher to Redis. Any number of schedulers may run: one leads, and the others stand by."""

import asyncio
import logging

from foretype.broker.link import Link
from foretype.broker.membership import Cluster, Lapsed
from foretype.broker.queues import QueueConsumer, QueueEntry
from foretype.protocol.messages import Message, Request, Role
from foretype.protocol.status import MemberStatus
from foretype.startup.service import run_service, until
from foretype.startup.settings import SchedulerSettings
from foretype.telemetry.metrics import Health, Monitor
from foretype_scheduler.dispatcher import Dispatcher
from foretype_scheduler.telemetry import Telemetry

log = logging.getLogger("foretype.scheduler")

_SHORTEST_TIMER_S = 0.001


class Scheduler:
    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._link = Link(settings, Role.SCHEDULER, self)
        self._queues = QueueConsumer(self._link, self._on_request)
        self._dispatcher: Dispatcher | None = None  # while leading
        self._wake = asyncio.Event()
        self._has_standby = False
        self._draining = False
        self._telemetry = Telemetry()
        self._monitor = Monitor(settings, lambda: Health.of(self._link, self._draining))

    async def run(self) -> None:
        async with self._monitor.serving():
            await self._link.run(self._queues.run, self._keep_dispatching)

    async def _keep_dispatching(self) -> None:
        while await self._wake.wait():
            self._wake.clear()
            if self._dispatcher is None:
                continue
            now = self._link.now()
            next_round_at = self._dispatcher.dispatch(now)
            if next_round_at:
                # Use a local timer: the time-out of a blocking Redis read is only as precise as the server's tick.
                delay_s = max(next_round_at - now, _SHORTEST_TIMER_S)
                asyncio.get_running_loop().call_later(delay_s, self._wake.set)

    async def drain(self) -> None:
        """Returns at once if a standby can take over, and else when the backlog is empty.

        Requests that have been sent to workers need no scheduler.
        """
        self._draining = True
        await until(lambda: self._has_standby or self._waiting == 0)

    @property
    def _waiting(self) -> int:
        return self._dispatcher.waiting if self._dispatcher else 0

    def status(self) -> MemberStatus:
        return MemberStatus(
            role=Role.SCHEDULER,
            draining=self._draining,
            metrics=self._monitor.address,
            needs_prefill=self._settings.disaggregation == "always",
            waiting=self._waiting,
        )

    def on_cluster(self, cluster: Cluster) -> None:
        self._telemetry.on_cluster(cluster, self._dispatcher)
        statuses = cluster.members.values()
        if self._draining:
            self._has_standby = any(status.role is Role.SCHEDULER and not status.draining for status in statuses)
        if cluster.leader != self._link.id:
            if self._dispatcher:
                raise Lapsed("it no longer leads")  # somebody removed or changed the leader's key
            return
        if self._dispatcher is None:
            log.info("leading")
            self._dispatcher = Dispatcher(self._link.id, self._settings, self, self._telemetry)
        self._dispatcher.on_members(cluster.members, self._link.cluster_time(cluster.as_of), self._link.now())
        self._queues.follow(cluster.models)
        self._wake.set()

    def on_message(self, message: Message) -> None:
        if self._dispatcher:
            self._dispatcher.on_message(message, self._link.now())
            self._wake.set()

    def on_disconnect(self) -> None:
        self._dispatcher = None
        self._queues.follow(())

    def send(self, to: str, message: Message) -> None:
        self._link.send(to, message)

    def remove_entry(self, entry: QueueEntry) -> None:
        self._queues.remove(entry)

    def _on_request(self, request: Request, entry: QueueEntry) -> None:
        assert self._dispatcher  # only a leader follows queues
        self._dispatcher.on_request(request, entry, self._link.now())
        self._wake.set()


def serve(settings: SchedulerSettings) -> None:
    run_service("scheduler", settings, lambda: Scheduler(settings))
