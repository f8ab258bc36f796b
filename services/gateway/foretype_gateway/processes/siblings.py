"""What a gateway's process does differently when it is one of several."""

import asyncio
from collections.abc import Awaitable, Callable

import prometheus_client

from foretype_gateway.processes.exchange import EditorExchange


class Siblings:
    """The other processes of this gateway. This class itself stands for none, as with --processes 1."""

    share_ports = False  # whether to listen with SO_REUSEPORT
    exchange: EditorExchange | None = None

    async def start(self, listen: Callable[[], Awaitable[None]]) -> None:
        """Call it before joining the cluster. `listen` opens both ports, now or during `run`."""
        await listen()

    async def run(self, can_serve: Callable[[], bool]) -> None:
        """Keeps in touch with the others."""

    async def metrics(self) -> bytes:
        """The body of /metrics. It is collected on a thread, because collectors read /proc."""
        return await asyncio.to_thread(prometheus_client.generate_latest)

    def warnings(self) -> list[str]:
        """For /health."""
        return []


NO_SIBLINGS = Siblings()
