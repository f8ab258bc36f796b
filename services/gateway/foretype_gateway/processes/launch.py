"""Starts the gateway as one process, or as several under a supervisor."""

import resource
import socket
import sys
from collections.abc import Callable

from foretype.protocol.errors import StartupError
from foretype.startup.network import reserved_port
from foretype.startup.service import exit_on_sigterm_as_init, freeze_heap, run_service
from foretype.startup.settings import GatewaySettings
from foretype.telemetry.logs import start_logging
from foretype_gateway.processes.child import Build
from foretype_gateway.processes.ports import hold_port
from foretype_gateway.processes.siblings import NO_SIBLINGS
from foretype_gateway.processes.supervisor import Supervisor

_DIVIDED = ("max_open_requests", "max_documents", "document_memory_mb", "type_through_mb", "editor_memory_mb")


def launch(settings: GatewaySettings, load: Callable[[GatewaySettings], Build]) -> None:
    """`load` runs once, with the settings of one process. What it returns runs in each process."""
    # Each HTTP client takes a file, and the usual soft limit of 1,024 is far below `max_open_requests`.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if settings.processes == 1:
        run_service("gateway", settings, lambda: load(settings)(NO_SIBLINGS))
        return
    if sys.platform != "linux":
        raise StartupError("--processes above 1 needs Linux, which spreads a port's connections over processes")
    exit_on_sigterm_as_init()
    start_logging("gateway", settings)
    share = share_of_one_process(settings)
    with (  # in the order in which one process binds them, so that two gateways cannot get one port each
        hold_port(settings.host, settings.http_port, "--http-port") as http,
        hold_port(settings.host, settings.grpc_port, "--grpc-port") as grpc,
        _hold_metrics_port(settings) as metrics,
    ):
        share.metrics_port = metrics.getsockname()[1]
        build = load(share)
        freeze_heap()  # a collection writes to every object that it visits, which would copy its page
        Supervisor(share, build, (http, grpc, metrics)).run()


def _hold_metrics_port(settings: GatewaySettings) -> socket.socket:
    """A free port is chosen first, as one that was bound as 0 is given up when its socket stops listening."""
    with reserved_port() as free:
        return hold_port(settings.metrics_host, settings.metrics_port or free, "--metrics-port")


def share_of_one_process(settings: GatewaySettings) -> GatewaySettings:
    """The limits are the whole gateway's, so each process gets an equal part."""
    limits: dict[str, int] = {name: getattr(settings, name) for name in _DIVIDED}
    for name, limit in limits.items():
        if 0 < limit < settings.processes:
            flag = f"--{name.replace('_', '-')}"
            raise StartupError(f"{flag} {limit} is too small to divide among --processes {settings.processes}")
    return settings.model_copy(update={name: limit // settings.processes for name, limit in limits.items()})
