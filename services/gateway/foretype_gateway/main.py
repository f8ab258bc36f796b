"""Puts the gateway together: it builds the parts, and passes each event of the cluster to those that it concerns."""

import asyncio
import logging
from contextlib import AsyncExitStack
from functools import partial

from cachetools import TTLCache

from foretype.broker.cluster import Cluster
from foretype.broker.link import BEAT_S
from foretype.broker.links import Links
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import (
    EditorFound,
    Estimate,
    FindEditor,
    FindEnded,
    FindRequests,
    Message,
    Purged,
    Report,
)
from foretype.protocol.names import Role
from foretype.protocol.status import GatewayStatus
from foretype.startup.network import is_loopback
from foretype.startup.service import until
from foretype.startup.settings import GatewaySettings
from foretype.startup.watched_file import WatchedFile
from foretype.telemetry.metrics import Health, Monitor
from foretype.text.blocked import read_blocked
from foretype_gateway import metrics
from foretype_gateway.acceptance import AcceptanceLedger
from foretype_gateway.access.admission import Admission
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.access.quotas import Quotas
from foretype_gateway.access.slots import Slots
from foretype_gateway.dispatch.background import BackgroundWork
from foretype_gateway.dispatch.choice_maker import ChoiceMaker
from foretype_gateway.dispatch.dispatcher import Dispatcher
from foretype_gateway.dispatch.purges import PurgeWatcher
from foretype_gateway.editors.recognition import Editors
from foretype_gateway.editors.suggestions import Suggestions
from foretype_gateway.editors.sync import EditorSync
from foretype_gateway.editors.tracker import EditorTracker
from foretype_gateway.gate import Gate
from foretype_gateway.http.model_routes import ModelRoutes
from foretype_gateway.http.server import HttpFrontEnd
from foretype_gateway.models.availability import Availability
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.open_calls import OpenCalls
from foretype_gateway.peers import Peers
from foretype_gateway.pipeline import Pipeline
from foretype_gateway.processes.child import Build
from foretype_gateway.processes.launch import launch
from foretype_gateway.processes.siblings import NO_SIBLINGS, Siblings
from foretype_gateway.prompt.estimates import Estimates
from foretype_gateway.prompt.preparation import Preparation
from foretype_gateway.rpc.server import GrpcFrontEnd
from foretype_gateway.rpc.service import CompletionService
from foretype_gateway.usage import UsageMetrics

log = logging.getLogger("foretype.gateway")

_LAST_ARRIVALS_S = 0.25  # for requests that were already on their way


class Gateway:
    def __init__(self, settings: GatewaySettings, catalog: Catalog, siblings: Siblings = NO_SIBLINGS) -> None:
        self._settings = settings
        self._siblings = siblings
        self.links = links = Links(settings, Role.GATEWAY, self)
        self._peers = peers = Peers(links.name)
        self._usage = usage = UsageMetrics(settings.usage_keys)
        self.availability = availability = Availability(catalog, links, settings)
        self._acceptance = acceptance = AcceptanceLedger(links, peers, usage)
        self._has_news = asyncio.Event()  # of what is served
        self._recent_status: TTLCache[None, GatewayStatus] = TTLCache(1, BEAT_S / 2)

        self._authenticator = authenticator = Authenticator(settings.api_keys, usage)
        self._blocked = WatchedFile(settings.blocked, read_blocked, "blocked words") if settings.blocked else None
        self._slots = Slots(settings.max_open_requests, authenticator)
        quotas = Quotas(links, settings.recovery_s)

        editors = Editors(settings.editor_memory_mb << 20)
        suggestions = Suggestions(settings.type_through_mb << 20)
        self.editor_sync = EditorSync(links, peers, settings.lease_s, editors, suggestions, usage.forget_editor)
        self.editor_sync.share_with(siblings)

        self.dispatcher = dispatcher = Dispatcher(links, availability, settings.recovery_s)
        self._purges = [PurgeWatcher(link, dispatcher) for link in links]
        self._open_calls = OpenCalls(links, dispatcher)

        self._estimates = Estimates(links, availability, settings.lease_s)
        choice_maker = ChoiceMaker(suggestions if settings.type_through_mb else None, settings.partitions)
        self.background = BackgroundWork(choice_maker, dispatcher, usage)

        self.gate = gate = Gate(links.name, authenticator, self._slots, quotas, self._open_calls, usage)
        self.pipeline = pipeline = Pipeline(
            Admission(catalog, settings, self._blocked),
            availability,
            quotas,
            EditorTracker(editors, self.editor_sync, acceptance, usage, settings.anchoring),
            Preparation(availability, self._estimates, settings),
            choice_maker,
            dispatcher,
            self.background,
            acceptance,
        )
        model_routes = ModelRoutes(settings, catalog, availability, siblings)
        self._http = HttpFrontEnd(settings, gate, pipeline, acceptance, model_routes, siblings)
        self._service = CompletionService(settings, gate, pipeline, acceptance, catalog, availability)
        self._monitoring = AsyncExitStack()
        self._metrics_address = ""  # once it listens

    async def run(self) -> None:
        # gRPC's server belongs to the event loop on which it is made.
        self._grpc = GrpcFrontEnd(self._settings, self.gate, self._service, self.availability, self._siblings)
        try:
            await self._siblings.start(self._listen)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.links.run(lambda link: self._purges[link.partition].run()))
                tasks.create_task(self._keep_house())
                tasks.create_task(self._authenticator.keep_reloading())
                if self._blocked:
                    tasks.create_task(self._blocked.keep_reloading())
                tasks.create_task(self._siblings.run(can_serve=lambda: self.availability.problem() is None))
                while True:
                    await self._grpc.update_health()
                    await self._has_news.wait()
                    self._has_news.clear()
        finally:
            await asyncio.gather(self._http.stop(), self._grpc.stop(None), self._monitoring.aclose())

    async def drain(self) -> None:
        self.availability.is_draining = True
        await self._grpc.update_health()
        # A successor can take all three ports during the drain.
        await asyncio.gather(self._http.stop_listening(), self._grpc.stop_listening(), self._monitoring.aclose())
        stopping = asyncio.create_task(self._grpc.stop(self._settings.drain_s))
        await asyncio.sleep(_LAST_ARRIVALS_S)
        await until(lambda: not self._slots.in_use)
        await asyncio.wait([stopping], timeout=_LAST_ARRIVALS_S)  # a health watcher's call never ends by itself

    def status(self, partition: int) -> GatewayStatus:
        """All partitions get the same one, as its figures are too costly to make for each."""
        status = self._recent_status.get(None)
        if status is None:
            status = self._recent_status[None] = GatewayStatus(
                draining=self.availability.is_draining,
                metrics=self._metrics_address,
                running=self.dispatcher.running,
                recent=metrics.recent(),
                acceptance=self._acceptance.status(),
                keys_problem=self._authenticator.problem,
                blocked_problem=self._blocked.problem if self._blocked else "",
                models=tuple(self.availability.revisions),
                tokenizers=self.availability.tokenizers,
            )
        return status

    def on_message(self, message: Message, partition: int) -> None:
        if isinstance(message, (FindEditor, EditorFound)):
            self.editor_sync.on_message(message)
        elif isinstance(message, Estimate):
            self._estimates.on_message(message)
        elif isinstance(message, Report):
            self._acceptance.on_message(message)
        elif isinstance(message, (FindRequests, FindEnded)):
            self._open_calls.on_message(message)
        elif isinstance(message, Purged):
            self._purges[partition].on_message(message)
        else:
            self.dispatcher.on_message(message)

    def on_cluster(self, cluster: Cluster) -> None:
        has_changed = self.availability.update(cluster.partition, cluster)  # first, as the dispatcher reads it
        self.dispatcher.on_cluster(cluster)
        self._purges[cluster.partition].on_cluster(cluster)
        if has_changed:
            self._peers.update(cluster)
            self._has_news.set()
            self.dispatcher.submit_parked()

    def on_disconnect(self, partition: int) -> None:
        self.availability.update(partition, None)
        self._peers.forget(partition)
        self.dispatcher.on_disconnect(partition)
        self._has_news.set()

    async def _listen(self) -> None:
        await self._http.start()
        await self._grpc.start()
        siblings = self._siblings
        monitor = await asyncio.to_thread(Monitor, self._settings, self._health, siblings.metrics, siblings.share_ports)
        await self._monitoring.enter_async_context(monitor.serving())
        self._metrics_address = monitor.address

    def _health(self) -> Health:
        return Health(self.availability.problem() or "", self.availability.warnings() + self._siblings.warnings())

    async def _keep_house(self) -> None:
        """On a timer of its own, as there are no heartbeats while Redis is away."""
        while True:
            await asyncio.sleep(BEAT_S)
            try:
                self._open_calls.end_unauthorized(self._authenticator)
                self.dispatcher.expire_parked()
                self.background.on_tick()
                self._usage.expire_editors()
            except Exception:  # ending the gateway would end every request in it
                log.exception("the upkeep of open requests failed")


def serve(settings: GatewaySettings) -> None:
    if not (is_loopback(settings.host) or settings.api_keys or settings.allow_anonymous):
        raise StartupError(
            f"anyone who can reach {settings.host} could use the model; give --api-keys FILE, or --allow-anonymous"
        )
    launch(settings, _load)


def _load(settings: GatewaySettings) -> Build:
    """What is loaded here is shared by the gateway's processes. It must start no thread, and must not start gRPC."""
    return partial(Gateway, settings, Catalog(settings))
