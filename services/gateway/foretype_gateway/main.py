"""Puts the gateway together."""

import asyncio
from functools import partial

from foretype.protocol.errors import StartupError
from foretype.startup.network import is_loopback
from foretype.startup.service import until
from foretype.startup.settings import GatewaySettings
from foretype_gateway.http.server import HttpFrontEnd
from foretype_gateway.pipeline import Pipeline
from foretype_gateway.processes.launch import Build, launch
from foretype_gateway.processes.siblings import NO_SIBLINGS, Siblings
from foretype_gateway.rpc.server import GrpcFrontEnd

_LAST_ARRIVALS_S = 0.25  # for requests that were already on their way


class Gateway:
    def __init__(self, settings: GatewaySettings, siblings: Siblings = NO_SIBLINGS) -> None:
        if not (is_loopback(settings.host) or settings.api_keys or settings.allow_anonymous):
            raise StartupError(
                f"anyone who can reach {settings.host} could use the model; give --api-keys FILE, or --allow-anonymous"
            )
        self._settings = settings
        self._siblings = siblings
        self._pipeline = Pipeline(settings)
        self._pipeline.member.editor_sync.share_with(siblings)

    async def run(self) -> None:
        self._http = HttpFrontEnd(self._settings, self._pipeline, self._siblings)
        self._grpc = GrpcFrontEnd(self._settings, self._pipeline, self._siblings)
        try:
            await self._siblings.start(self._listen)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._pipeline.member.run())
                tasks.create_task(self._pipeline.authenticator.keep_reloading())
                tasks.create_task(self._siblings.run(can_serve=lambda: self._pipeline.problem() is None))
                while True:
                    await self._grpc.update_health()
                    await self._pipeline.member.wait_for_news()
        finally:
            await asyncio.gather(self._http.stop(), self._grpc.stop(None))

    async def _listen(self) -> None:
        await self._http.start()
        await self._grpc.start()

    async def drain(self) -> None:
        self._pipeline.member.draining = True
        await self._grpc.update_health()
        await asyncio.gather(self._http.stop_listening(), self._grpc.stop_listening())
        stopping = asyncio.create_task(self._grpc.stop(self._settings.drain_s))
        await asyncio.sleep(_LAST_ARRIVALS_S)
        await until(lambda: not self._pipeline.limits.open_requests)
        await asyncio.wait([stopping], timeout=_LAST_ARRIVALS_S)  # a health watcher's call never ends by itself


def serve(settings: GatewaySettings) -> None:
    launch(settings, _load)


def _load(settings: GatewaySettings) -> Build:
    """What is loaded here is shared by the gateway's processes. It must start no thread, and must not start gRPC."""
    return partial(Gateway, settings)
