"""The process of one further rank of a tensor-parallel worker.

Rank 0 is the worker itself, and decides everything. This process repeats its steps on another shard, under the same
block numbers, and hands its own part of the KV to the same rank of a decode worker. It has two private pipes to rank 0:
one for steps, and one for the hand-off calls below.
"""

import logging
import multiprocessing
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
from msgspec import Struct

from foretype.handoff.config import HandoffConfig, make_handoff_config
from foretype.handoff.peers import Peers
from foretype.handoff.sender import Sender
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.messages import Address
from foretype.runner.base import Capacity
from foretype.runner.parallel import follow
from foretype.startup.service import freeze_heap
from foretype.startup.settings import WorkerSettings
from foretype.telemetry.logs import start_logging
from foretype.worker.revision import revision_of

log = logging.getLogger(__name__)

_TIDY_S = 0.2


class ServeKv(Struct, tag=True):
    pass


class OfferKv(Struct, tag=True):
    blocks: list[int]
    transfer: str


class WithdrawKv(Struct, tag=True):
    transfer: str


class PullKv(Struct, tag=True):
    address: Address
    transfer: str
    first_block: int
    targets: list[int]


Call = ServeKv | OfferKv | WithdrawKv | PullKv


class Reply(Struct):
    number: int  # of the call
    address: Address | None = None
    error: str = ""


def run_rank(
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    capacity: Capacity,
    rank: int,
    meeting: Path,
    steps: Connection,
    calls: Connection,
) -> None:
    from foretype.runner.torch_loading import load_rank

    start_logging(f"rank-{rank}", settings)
    threading.Thread(target=_exit_with_parent, name="parent-watch", daemon=True).start()
    try:
        runner = load_rank(settings, checkpoint, capacity, rank, meeting).runner
        revision = revision_of(checkpoint.fingerprint(settings.cache_dir), settings, runner)
        config = make_handoff_config(settings, revision, runner.layout, runner.memory, rank)
        threading.Thread(target=_KvService(settings, config, rank, calls).serve, name="kv-calls", daemon=True).start()
        freeze_heap()
        follow(runner, steps)
    except EOFError:
        log.debug("rank 0 is gone")
    except Exception as error:  # whatever it is, rank 0 must not wait for this one
        log.critical("rank %d failed (%s: %s)", rank, type(error).__name__, error)
    os._exit(os.EX_SOFTWARE)


def _exit_with_parent() -> None:
    """A rank that waits in a collective operation does not see its pipes close."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(os.EX_SOFTWARE)


class _KvService:
    def __init__(self, settings: WorkerSettings, config: HandoffConfig, rank: int, calls: Connection) -> None:
        self._settings = settings
        self._config = config
        self._rank = rank
        self._calls = calls
        self._peers = Peers(config)
        self._reply_lock = threading.Lock()  # pulls end on their own threads

    def serve(self) -> None:
        decode = msgspec.msgpack.Decoder(tuple[int, Call]).decode
        with suppress(EOFError):
            while True:
                if self._calls.poll(_TIDY_S):
                    number, call = decode(self._calls.recv_bytes())
                    try:
                        self._handle(number, call)
                    except Exception as error:  # the caller decides what a failure means
                        self._reply(Reply(number, error=str(error) or type(error).__name__))
                self._peers.forget_the_gone()

    def _handle(self, number: int, call: Call) -> None:
        match call:
            case ServeKv():
                settings = self._settings
                port = settings.handoff_port + self._rank if settings.handoff_port else 0
                self._sender = Sender(self._config, settings.handoff_host, port, settings.run_dir, lambda _: None)
                self._reply(Reply(number, self._sender.address))
            case OfferKv(blocks, transfer):
                self._sender.offer(blocks, transfer)
                self._reply(Reply(number))
            case WithdrawKv(transfer):
                self._sender.withdraw(transfer)
                self._reply(Reply(number))
            case PullKv(address, transfer, first_block, targets):
                pull = self._peers.pull(address, transfer, first_block, targets)
                pull.add_done_callback(partial(self._on_pulled, number))

    def _on_pulled(self, number: int, pull: Future[str]) -> None:
        error = pull.exception()
        self._reply(Reply(number, error=(str(error) or type(error).__name__) if error else ""))

    def _reply(self, reply: Reply) -> None:
        with self._reply_lock:
            self._calls.send_bytes(msgspec.msgpack.encode(reply))
