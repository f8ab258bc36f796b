"""Starts a decode worker."""

from foretype.protocol.names import Role
from foretype.startup.service import run_service
from foretype.startup.settings import WorkerSettings
from foretype.worker.remote_stage import run_remote_stage
from foretype.worker.worker import Worker
from foretype_decode.role import DecodeRole


def serve(settings: WorkerSettings) -> None:
    if settings.node_rank:
        run_remote_stage(settings, Role.DECODE)
    run_service("decode", settings, lambda: Worker(settings, Role.DECODE, DecodeRole))
