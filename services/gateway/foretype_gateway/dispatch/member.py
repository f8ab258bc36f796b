"""The gateway as a member of the cluster: it sends heartbeats, and passes each message and change to its handler."""

import asyncio

from foretype.broker.link import BEAT_S, Link
from foretype.broker.membership import Cluster
from foretype.protocol.messages import EditorFound, FindEditor, FindRequests, Message, Purged, Report, Role
from foretype.protocol.status import MemberStatus
from foretype.startup.network import join_address
from foretype.startup.settings import GatewaySettings
from foretype_gateway import metrics
from foretype_gateway.acceptance import AcceptanceLedger
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.dispatch.dispatcher import Dispatcher
from foretype_gateway.dispatch.open_requests import OpenRequests
from foretype_gateway.dispatch.purges import PurgeWatcher
from foretype_gateway.prompt.availability import Availability
from foretype_gateway.prompt.editor_sync import EditorSync
from foretype_gateway.prompt.editors import Editors
from foretype_gateway.prompt.suggestions import Suggestions
from foretype_gateway.usage import UsageMetrics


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
        self.link = Link(settings, Role.GATEWAY, self)
        self.editor_sync = EditorSync(self.link, settings.lease_s, editors, suggestions, usage.forget_editor)
        self.dispatcher = Dispatcher(self.link, availability, settings.recovery_s)
        self.acceptance = AcceptanceLedger(self.link)
        self.open_requests = OpenRequests(self.link, self.dispatcher)
        self._purges = PurgeWatcher(self.link, self.dispatcher)
        self._usage = usage
        self.draining = False
        self._has_news = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.link.run(self._purges.run))
            while True:  # on a timer of its own, as there are no heartbeats while Redis is away
                await asyncio.sleep(BEAT_S)
                self.dispatcher.expire_parked()
                self.open_requests.end_unauthorized(self._authenticator)
                self._usage.expire_editors()

    async def wait_for_news(self) -> None:
        """Until what is served may have changed. It is for one caller."""
        await self._has_news.wait()
        self._has_news.clear()

    def status(self) -> MemberStatus:
        return MemberStatus(
            role=Role.GATEWAY,
            draining=self.draining,
            metrics=self._metrics_address,
            running=self.dispatcher.running,
            recent=metrics.recent(),
            acceptance=self.acceptance.status(),
            keys_problem=self._authenticator.problem,
            models=tuple(self._availability.revisions),
        )

    def on_message(self, message: Message) -> None:
        if isinstance(message, (FindEditor, EditorFound)):
            self.editor_sync.on_message(message)
        elif isinstance(message, Report):
            self.acceptance.on_message(message)
        elif isinstance(message, FindRequests):
            self.open_requests.on_message(message)
        elif isinstance(message, Purged):
            self._purges.on_message(message)
        else:
            self.dispatcher.on_message(message)

    def on_cluster(self, cluster: Cluster) -> None:
        self._availability.update(cluster)  # first, as the dispatcher reads it
        self.editor_sync.on_cluster(cluster)
        self.acceptance.on_cluster(cluster)
        self.dispatcher.on_cluster(cluster)
        self._has_news.set()

    def on_disconnect(self) -> None:
        self._availability.update(None)
        self.dispatcher.on_disconnect()
        self._has_news.set()
