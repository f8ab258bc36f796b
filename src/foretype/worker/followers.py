"""Rank 0's hold on the other ranks of a tensor-parallel worker. If any rank dies, they all exit."""

import asyncio
import itertools
import logging
import multiprocessing
import os
import secrets
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

import msgspec

from foretype.handoff.wire import HandoffError
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Address
from foretype.runner.base import Capacity
from foretype.startup.settings import WorkerSettings
from foretype.worker.rank import Call, OfferKv, PullKv, Reply, ServeKv, WithdrawKv, run_rank

log = logging.getLogger(__name__)


class Followers:
    """A worker of one rank has none. No call blocks, except `serve_kv`, which is for the start."""

    def __init__(self) -> None:
        self.step_pipes: list[Connection] = []
        self._call_pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []
        self._numbers = itertools.count()
        self._awaited: dict[int, Future[Reply]] = {}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="rank-calls")  # a pipe may be full
        self._closing = False

    def __len__(self) -> int:
        return len(self._processes)

    def start(self, settings: WorkerSettings, checkpoint: Checkpoint, capacity: Capacity) -> Path:
        """They begin to load their shards. Returns the file in which all ranks meet."""
        meeting = settings.run_dir / f"ranks-{secrets.token_hex(5)}"
        context = multiprocessing.get_context("spawn")
        for rank in range(1, settings.tensor_parallel):
            steps, its_steps = context.Pipe()
            calls, its_calls = context.Pipe()
            arguments = (settings, checkpoint, capacity, rank, meeting, its_steps, its_calls)
            process = context.Process(target=run_rank, args=arguments, daemon=True)
            process.start()
            its_steps.close()
            its_calls.close()
            self._processes.append(process)
            self.step_pipes.append(steps)
            self._call_pipes.append(calls)
            threading.Thread(target=self._read_replies, args=(calls,), name="rank-replies", daemon=True).start()
        return meeting

    def serve_kv(self) -> list[Address]:
        replies = [self._call(pipe, ServeKv()).result() for pipe in self._call_pipes]
        if error := next((reply.error for reply in replies if reply.error), None):
            raise StartupError(error)
        return [reply.address for reply in replies if reply.address]

    def offer(self, blocks: list[int], transfer: str) -> asyncio.Future[list[Reply]]:
        """Done once every rank can serve the transfer."""
        return self._call_each([OfferKv(blocks, transfer)] * len(self))

    def withdraw(self, transfer: str) -> None:
        """Rank 0's part is pulled last, so its verdict covers the moment for which these lag behind."""
        for pipe in self._call_pipes:
            self._call(pipe, WithdrawKv(transfer))

    async def pull(self, addresses: list[Address], transfer: str, first_block: int, targets: list[int]) -> None:
        """Even when it raises, no rank is still writing."""
        if len(addresses) != len(self):
            raise HandoffError("the workers have different --tensor-parallel")
        for reply in await self._call_each([PullKv(address, transfer, first_block, targets) for address in addresses]):
            if reply.error:
                raise HandoffError(reply.error)

    def close(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()

    def abandon(self, reason: str) -> NoReturn:
        if not self._closing:
            log.critical("%s; exiting, so that this worker's requests move on", reason)
        self.close()
        os._exit(os.EX_SOFTWARE)

    def _call_each(self, calls: list[Call]) -> asyncio.Future[list[Reply]]:
        pairs = zip(self._call_pipes, calls, strict=True)
        return asyncio.gather(*(asyncio.wrap_future(self._call(pipe, call)) for pipe, call in pairs))

    def _call(self, pipe: Connection, call: Call) -> Future[Reply]:
        number = next(self._numbers)
        reply = self._awaited[number] = Future()
        reply.set_running_or_notify_cancel()  # a call that has been sent cannot be taken back
        self._writer.submit(pipe.send_bytes, msgspec.msgpack.encode((number, call)))
        return reply

    def _read_replies(self, pipe: Connection) -> None:
        decode = msgspec.msgpack.Decoder(Reply).decode
        try:
            while True:
                reply = decode(pipe.recv_bytes())
                self._awaited.pop(reply.number).set_result(reply)
        except (EOFError, OSError):
            if not self._closing:
                self.abandon("a rank died")
