"""A worker's command with a --node-rank above 0: one stage of a worker that runs elsewhere. It needs no Redis."""

import signal
from typing import NoReturn

from foretype.handoff.config import prepare_handoff
from foretype.protocol.names import Role
from foretype.startup.service import exit_on_sigterm_as_init
from foretype.startup.settings import WorkerSettings
from foretype.telemetry.logs import start_logging
from foretype.worker.loading import plan_job
from foretype.worker.rank import run_rank, spawn_rank


def run_remote_stage(settings: WorkerSettings, role: Role) -> NoReturn:
    exit_on_sigterm_as_init()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    first = settings.node_rank * settings.tensor_parallel
    start_logging(f"rank-{first}", settings)
    prepare_handoff(settings)
    job = plan_job(settings, role)
    for number in range(first + 1, first + settings.tensor_parallel):
        spawn_rank(job, number)
    run_rank(job, first)
