"""What all services' metrics share, and the listener on which each serves them to operators."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import prometheus_client
from aiohttp import web

from foretype.broker.links import Links
from foretype.protocol.status import THIS_VERSION
from foretype.startup.network import join_address, listen
from foretype.startup.settings import ServiceSettings

# The alerts and the autoscaler compare with 0.025, 0.05 and 0.2, and only a bound gives an exact answer.
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.375, 0.5, 1, 2.5, 5, 10, 30, 120)
COUNTS = tuple(2**power for power in range(14))

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
_BUILD_INFO = prometheus_client.Gauge("foretype_build_info", "Always 1. It names the version.", ["version", "protocol"])
_BUILD_INFO.labels(THIS_VERSION.release, THIS_VERSION.protocol).set(1)


async def collect_metrics() -> bytes:
    """Collects on a thread, because collectors read /proc and list every open file.

    So a collector must copy a collection that the event loop changes before it iterates over it.
    """
    return await asyncio.to_thread(prometheus_client.generate_latest)


def metrics_reply(body: bytes) -> web.Response:
    return web.Response(body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})


class Health(NamedTuple):
    problem: str  # why the service takes no work; empty if it does
    warnings: list[str]

    @staticmethod
    def of(links: Links, is_draining: bool) -> "Health":
        problem = "it is shutting down" if is_draining else "" if links.connected else links.problem
        return Health(problem, [links.isolation] if links.isolation else [])


class Monitor:
    """/metrics, and /health, which gives 200 while the service takes work."""

    def __init__(
        self,
        settings: ServiceSettings,
        health: Callable[[], Health],
        collect: Callable[[], Awaitable[bytes]] = collect_metrics,
        shares_port: bool = False,
    ) -> None:
        self._collect = collect
        self._current_health = health
        self._socket = listen(settings.metrics_host, settings.metrics_port, "--metrics-port", shares_port)
        host = socket.gethostname() if settings.metrics_host in ("0.0.0.0", "::") else settings.metrics_host
        self.address = join_address(host, self._socket.getsockname()[1])

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=1024)
        app.add_routes([web.get("/metrics", self._metrics), web.get("/health", self._health)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, keepalive_timeout=75)
        await runner.setup()
        try:
            await web.SockSite(runner, self._socket).start()
            yield
        finally:
            await runner.cleanup()

    async def _metrics(self, _: web.Request) -> web.Response:
        return metrics_reply(await self._collect())

    async def _health(self, _: web.Request) -> web.Response:
        problem, warnings = self._current_health()
        reply: dict[str, object] = {"status": "unavailable", "reason": problem} if problem else {"status": "ok"}
        reply["version"] = THIS_VERSION.release
        if warnings:
            reply["warnings"] = warnings
        return web.json_response(reply, status=503 if problem else 200)
