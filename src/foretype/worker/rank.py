"""A further process of a worker with tensor or pipeline parallelism.

Rank 0 is the worker itself, and decides everything. This process repeats its steps on another shard, under the same
block numbers. It speaks only to rank 0, and to its counterparts in hand-offs, and exits when rank 0 is gone.
"""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import NamedTuple, NoReturn

from foretype.handoff.config import make_handoff_config
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner.base import Capacity
from foretype.runner.loading import load_part
from foretype.runner.parallel import Order, follow
from foretype.runner.team import Residual, Shared, Team
from foretype.startup.service import freeze_heap
from foretype.startup.settings import WorkerSettings
from foretype.telemetry.logs import start_logging
from foretype.worker.joining import join_worker, terms_of
from foretype.worker.rank_kv import KvService
from foretype.worker.rank_link import Collected, Failed, KvCall, RankLink, RankMessage, Serving
from foretype.worker.revision import revision_of

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """The same for the processes of one host."""

    settings: WorkerSettings
    role: Role
    checkpoint: Checkpoint
    capacity: Capacity


def rank_name(settings: WorkerSettings, number: int) -> str:
    node, rank = divmod(number, settings.tensor_parallel)
    names = [f"node {node}"] * (settings.pipeline_parallel > 1) + [f"rank {rank}"] * (settings.tensor_parallel > 1)
    return " ".join(names)


def spawn_rank(job: Job, number: int, connection: socket.socket | None = None, host: str = "") -> BaseProcess:
    """Without a connection to rank 0, it joins at --pipeline-leader."""
    arguments = (job, number, connection, host)
    process = multiprocessing.get_context("spawn").Process(target=_run_spawned, args=arguments, daemon=True)
    process.start()
    return process


def run_rank(job: Job, number: int, connection: socket.socket | None = None, host: str = "") -> NoReturn:
    """Raises StartupError if it cannot join. `host` is its address for the other ranks, if not the connection's."""
    settings, role, checkpoint, capacity = job
    if connection is None:
        connection = join_worker(settings, terms_of(settings, role, checkpoint), number)
        host = connection.getsockname()[0]
    link = RankLink(connection, settings.lease_s)
    team = Team(number, settings.tensor_parallel, settings.pipeline_parallel, host, link.send)
    orders: SimpleQueue[Order] = SimpleQueue()
    calls: SimpleQueue[KvCall] = SimpleQueue()

    def on_message(message: RankMessage) -> None:
        match message:
            case Order():
                orders.put(message)
            case KvCall():
                calls.put(message)
            case Shared() | Residual():
                team.deliver(message)
            case Serving():
                link.expect_heartbeats()

    def on_loss(what_it_did: str) -> None:
        log.log(logging.CRITICAL if settings.node_rank else logging.DEBUG, "the worker %s; exiting", what_it_did)
        os._exit(os.EX_SOFTWARE)  # the main thread may be in a collective operation, which nothing else would end

    link.start(on_message, on_loss)
    try:
        runner = load_part(settings, role, checkpoint, capacity, team).runner
        revision = revision_of(checkpoint, settings, runner)
        config = make_handoff_config(settings, revision, runner.layout, runner.memory, number)
        service = KvService(settings, config, number, link.send)
        threading.Thread(target=service.serve, args=(calls,), name="kv-calls", daemon=True).start()
        freeze_heap()
        follow(runner, orders.get, lambda: link.send(Collected()))
    except Exception as error:  # whatever it is, rank 0 must not wait for this one
        reason = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
        log.critical("%s failed (%s)", rank_name(settings, number), reason)
        link.send(Failed(reason))
    os._exit(os.EX_SOFTWARE)


def _run_spawned(job: Job, number: int, connection: socket.socket | None, host: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the parent too, which may want to drain
    start_logging(f"rank-{number}", job.settings)
    threading.Thread(target=_exit_with_parent, name="parent-watch", daemon=True).start()
    try:
        run_rank(job, number, connection, host)
    except StartupError as error:
        log.critical("%s", error)
        os._exit(1)


def _exit_with_parent() -> None:
    """For a rank that has yet to join."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(os.EX_SOFTWARE)
