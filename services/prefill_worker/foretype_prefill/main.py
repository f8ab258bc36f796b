"""Starts a prefill worker."""

from foretype.protocol.names import Role
from foretype.startup.service import run_service
from foretype.startup.settings import WorkerSettings
from foretype.worker.remote_stage import run_remote_stage
from foretype.worker.worker import Worker
from foretype_prefill.role import PrefillRole


def serve(settings: WorkerSettings) -> None:
    if settings.node_rank:
        run_remote_stage(settings, Role.PREFILL)
    run_service("prefill", settings, lambda: Worker(settings, Role.PREFILL, PrefillRole))
