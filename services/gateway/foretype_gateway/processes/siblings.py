"""What a gateway's process does differently when it is one of several."""

from collections.abc import Awaitable, Callable

from foretype.telemetry.metrics import collect_metrics
from foretype_gateway.processes.exchange import EditorExchange


class Siblings:
    """The other processes of this gateway. This class itself stands for none, as with --processes 1."""

    share_ports = False  # whether to listen with SO_REUSEPORT
    exchange: EditorExchange | None = None

    async def start(self, listen: Callable[[], Awaitable[None]]) -> None:
        """Call it before joining the cluster. `listen` opens the ports, now or during `run`."""
        await listen()

    async def run(self, can_serve: Callable[[], bool]) -> None:
        """Keeps in touch with the others."""

    async def metrics(self) -> bytes:
        """The body of /metrics."""
        return await collect_metrics()

    def warnings(self) -> list[str]:
        """For /health."""
        return []


NO_SIBLINGS = Siblings()
