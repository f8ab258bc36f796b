"""The gateway as a member of the cluster: it sends heartbeats, and passes each message and change to its handler."""

import asyncio
import logging
import time

from foretype.broker.cluster import Cluster
from foretype.broker.link import BEAT_S
from foretype.broker.links import Links
from foretype.protocol.messages import EditorFound, FindEditor, FindRequests, Message, Purged, Report
from foretype.protocol.names import Role
from foretype.protocol.status import GatewayStatus
from foretype.startup.network import join_address
from foretype.startup.settings import GatewaySettings
from foretype_gateway import metrics
from foretype_gateway.acceptance import AcceptanceLedger
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.dispatch.dispatcher import Dispatcher
from foretype_gateway.dispatch.open_requests import OpenRequests
from foretype_gateway.dispatch.purges import PurgeWatcher
from foretype_gateway.editors.recognition import Editors
from foretype_gateway.editors.suggestions import Suggestions
from foretype_gateway.editors.sync import EditorSync
from foretype_gateway.peers import Peers
from foretype_gateway.prompt.availability import Availability
from foretype_gateway.usage import UsageMetrics

log = logging.getLogger("foretype.gateway")


class ClusterMember:
    def __init__(
        self,
        settings: GatewaySettings,
        authenticator: Authenticator,
        availability: Availability,
        editors: Editors,
        suggestions: Suggestions,
        usage: UsageMetrics,
    ) -> None:
        self._metrics_address = join_address(settings.host, settings.http_port)
        self._authenticator = authenticator
        self._availability = availability
        self.links = links = Links(settings, Role.GATEWAY, self)
        self._peers = Peers(links.name)
        self.editor_sync = EditorSync(links, self._peers, settings.lease_s, editors, suggestions, usage.forget_editor)
        self.dispatcher = Dispatcher(links, availability, settings.recovery_s)
        self.acceptance = AcceptanceLedger(links, self._peers)
        self.open_requests = OpenRequests(links, self.dispatcher)
        self._purges = [PurgeWatcher(link, self.dispatcher) for link in links]
        self._usage = usage
        self.draining = False
        self._has_news = asyncio.Event()
        self._status_made_at, self._status = time.monotonic(), self._make_status()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.links.run(lambda link: self._purges[link.partition].run()))
            while True:  # on a timer of its own, as there are no heartbeats while Redis is away
                await asyncio.sleep(BEAT_S)
                try:
                    self.open_requests.end_unauthorized(self._authenticator)
                    self.dispatcher.expire_parked()
                    self._usage.expire_editors()
                except Exception:  # ending the gateway would end every request in it
                    log.exception("the upkeep of open requests failed")

    async def wait_for_news(self) -> None:
        """Until what is served may have changed. It is for one caller."""
        await self._has_news.wait()
        self._has_news.clear()

    def status(self, partition: int) -> GatewayStatus:
        # Its figures are too costly to make for each partition.
        if time.monotonic() - self._status_made_at > BEAT_S / 2:
            self._status_made_at, self._status = time.monotonic(), self._make_status()
        return self._status

    def _make_status(self) -> GatewayStatus:
        return GatewayStatus(
            draining=self.draining,
            metrics=self._metrics_address,
            running=self.dispatcher.running,
            recent=metrics.recent(),
            acceptance=self.acceptance.status(),
            keys_problem=self._authenticator.problem,
            models=tuple(self._availability.revisions),
            tokenizers=self._availability.tokenizers,
        )

    def on_message(self, message: Message, partition: int) -> None:
        if isinstance(message, (FindEditor, EditorFound)):
            self.editor_sync.on_message(message)
        elif isinstance(message, Report):
            self.acceptance.on_message(message)
        elif isinstance(message, FindRequests):
            self.open_requests.on_message(message)
        elif isinstance(message, Purged):
            self._purges[partition].on_message(message)
        else:
            self.dispatcher.on_message(message)

    def on_cluster(self, cluster: Cluster) -> None:
        has_changed = self._availability.update(cluster.partition, cluster)  # first, as the dispatcher reads it
        self.dispatcher.on_cluster(cluster)
        self._purges[cluster.partition].on_cluster(cluster)
        if has_changed:
            self._peers.update(cluster)
            self._has_news.set()
            self.dispatcher.submit_parked()

    def on_disconnect(self, partition: int) -> None:
        self._availability.update(partition, None)
        self._peers.forget(partition)
        self.dispatcher.on_disconnect(partition)
        self._has_news.set()
