"""Starts the gateway's processes."""

import resource
from collections.abc import Callable

from foretype.startup.service import Service, run_service
from foretype.startup.settings import GatewaySettings
from foretype_gateway.processes.siblings import NO_SIBLINGS, Siblings

Build = Callable[[Siblings], Service]


def launch(settings: GatewaySettings, load: Callable[[GatewaySettings], Build]) -> None:
    """`load` runs once, with the settings of one process. What it returns runs in each process."""
    # Each HTTP client takes a file, and the usual soft limit of 1,024 is far below `max_open_requests`.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    run_service("gateway", settings, lambda: load(settings)(NO_SIBLINGS))
