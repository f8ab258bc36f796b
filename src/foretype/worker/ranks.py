"""The further processes of a tensor-parallel worker.

Rank 0 is the worker itself, and decides everything. Each follower repeats its steps on another shard, under the same
block numbers, and hands its own part of the KV to the same rank of a decode worker. Rank 0's part moves last, so
its verdict covers them all. If any rank dies they all exit, and the worker's requests move on as after any death.
"""

import logging
import multiprocessing
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing import connection
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any, NoReturn

from foretype.handoff.config import make_handoff_config
from foretype.handoff.peers import Peers
from foretype.handoff.sender import Sender
from foretype.handoff.wire import HandoffError
from foretype.kernels.backend import Backend, Capacity, Span
from foretype.kernels.sampler import Sample, SampleRequest
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.messages import Address
from foretype.startup.settings import WorkerSettings
from foretype.telemetry.logs import start_logging

log = logging.getLogger(__name__)

_PULLS_AT_ONCE = 8
_TIDY_S = 0.2


class Follower:
    """Lives in its own process. Calls come from rank 0 over a private Unix socket, each thread's on a thread."""

    def load(
        self, settings: WorkerSettings, checkpoint: Checkpoint, capacity: Capacity, rank: int, meeting: Path
    ) -> None:
        from foretype.worker.torch_loading import load_rank

        start_logging(f"rank-{rank}", settings)
        self._settings, self._rank = settings, rank
        self._backend = load_rank(settings, checkpoint, capacity, rank, meeting).backend
        revision = checkpoint.fingerprint(settings.cache_dir, settings.quantize == "int8")
        self._config = make_handoff_config(settings, revision, self._backend.layout, self._backend.memory, rank)
        self._peers = Peers(self._config)
        _tidying.append(self._peers.forget_the_gone)

    def step(self, spans: Sequence[Span]) -> None:
        self._backend.sample(self._backend.forward(spans)[:0], [])

    def copy_block(self, source: int, target: int) -> None:
        self._backend.copy_block(source, target)

    def serve_kv(self) -> Address:
        settings = self._settings
        port = settings.handoff_port and settings.handoff_port + self._rank
        self._sender = Sender(self._config, settings.handoff_host, port, settings.run_dir, lambda _: None)
        return self._sender.address

    def offer(self, blocks: list[int], transfer: str) -> None:
        self._sender.offer(blocks, transfer)

    def withdraw(self, transfer: str) -> None:
        self._sender.withdraw(transfer)

    def pull(self, address: Address, transfer: str, first_block: int, targets: list[int]) -> None:
        self._peers.pull(address, transfer, first_block, targets).result()


class _Manager(BaseManager):
    Follower: Callable[[], Follower]


_Manager.register("Follower", Follower)
_tidying: list[Callable[[], None]] = []


def _follow_the_parent() -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        while parent and parent.is_alive():
            parent.join(_TIDY_S)
            for tidy in _tidying:
                tidy()
        os._exit(os.EX_SOFTWARE)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


class Followers:
    """Rank 0's side. A worker of one rank has none."""

    def __init__(self, settings: WorkerSettings) -> None:
        count = settings.tensor_parallel - 1
        self.meeting = settings.run_dir / f"ranks-{secrets.token_hex(5)}" if count else None
        self._closing = False
        self._managers = [_Manager(ctx=multiprocessing.get_context("spawn")) for _ in range(count)]
        for manager in self._managers:
            manager.start(_follow_the_parent)
        self.each = [manager.Follower() for manager in self._managers]
        self._steps = ThreadPoolExecutor(max(count, 1), thread_name_prefix="rank-step")
        self._pulls = ThreadPoolExecutor(max(count, 1) * _PULLS_AT_ONCE, thread_name_prefix="rank-pull")
        if count:
            threading.Thread(target=self._watch, name="rank-watch", daemon=True).start()

    def on_each(self, call: Callable[[Follower, int], None]) -> list[Future[None]]:
        """Starts what rank 0 is about to take part in. A failure is fatal, as it would wait for ever."""

        def check(done: Future[None]) -> None:
            if error := done.exception():
                self.abandon(f"a rank failed ({type(error).__name__}: {error})")

        calls = [self._steps.submit(call, follower, rank) for rank, follower in enumerate(self.each, start=1)]
        for each in calls:
            each.add_done_callback(check)
        return calls

    def pull(self, addresses: list[Address], transfer: str, first_block: int, targets: list[int]) -> None:
        """Blocks. Even when it raises, no follower is still writing."""
        if len(addresses) != len(self.each):
            raise HandoffError("the workers have different --tensor-parallel")
        pairs = zip(self.each, addresses, strict=True)
        pulls = [self._pulls.submit(each.pull, address, transfer, first_block, targets) for each, address in pairs]
        for pull in wait(pulls).done:
            pull.result()

    def close(self) -> None:
        self._closing = True
        for process in multiprocessing.active_children():
            process.kill()

    def abandon(self, reason: str) -> NoReturn:
        if not self._closing:
            log.critical("%s; exiting, so that this worker's requests move on", reason)
        self.close()
        os._exit(os.EX_SOFTWARE)

    def _watch(self) -> None:
        connection.wait([process.sentinel for process in multiprocessing.active_children()])
        if not self._closing:
            self.abandon("a rank died")


class ParallelBackend:
    """Rank 0's back end, with the followers in step."""

    def __init__(self, own: Backend, followers: Followers) -> None:
        self._own, self._followers = own, followers
        self.name, self.layout, self.memory = own.name, own.layout, own.memory

    def forward(self, spans: Sequence[Span], draws: Sequence[SampleRequest] = ()) -> Any:
        steps = self._followers.on_each(lambda follower, _: follower.step(spans))
        try:
            logits = self._own.forward(spans)
        except (MemoryError, RuntimeError) as error:  # the ranks are out of step now
            self._followers.abandon(f"a step failed ({error})")
        wait(steps)
        return logits

    def sample(self, logits: Any, draws: Sequence[SampleRequest]) -> list[Sample]:
        return self._own.sample(logits, draws)

    def copy_block(self, source: int, target: int) -> None:
        self._own.copy_block(source, target)
        for follower in self._followers.each:
            follower.copy_block(source, target)

    def interrupt(self) -> None:
        """Ranks cannot leave a step one by one."""
