"""Rank 0's hold on the other processes of its worker. If any of them dies or falls silent, they all exit."""

import asyncio
import itertools
import logging
import os
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import NoReturn

from foretype.handoff.wire import HandoffError
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Address
from foretype.runner.parallel import Order
from foretype.runner.team import Residual, Shared, Team
from foretype.worker.joining import admit_stages, terms_of
from foretype.worker.rank import Job, rank_name, spawn_rank
from foretype.worker.rank_link import (
    Collected,
    KvCall,
    KvRequest,
    OfferKv,
    PullKv,
    RankLink,
    RankMessage,
    Reply,
    ServeKv,
    Serving,
    WithdrawKv,
    framed,
)

log = logging.getLogger(__name__)


class Followers:
    """A worker of one process has none. Of the hand-off's calls only `serve_kv` blocks, which is for the start."""

    def __init__(self) -> None:
        self._team = Team()
        self._links: dict[int, RankLink] = {}  # by the process's number, in order
        self._collected: dict[int, SimpleQueue[Collected]] = {}
        self._processes: list[BaseProcess] = []
        self._call_numbers = itertools.count()
        self._awaited: dict[int, Future[Reply]] = {}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="rank-calls")  # a connection may be full
        self._closing = False

    def __len__(self) -> int:
        return len(self._links)

    def start(self, job: Job) -> Team:
        """Waits for those of other hosts, and starts those of this one. They begin to load their shards."""
        settings = job.settings
        connections, host = {}, "127.0.0.1"
        if settings.pipeline_leader:
            connections = admit_stages(settings, terms_of(settings, job.role, job.checkpoint))
            host = connections[settings.ranks - 1].getsockname()[0]  # as the stage before this one reaches it
        for number in range(1, settings.local_ranks):
            connections[number], its_end = socket.socketpair()
            with its_end:
                self._processes.append(spawn_rank(job, number, its_end, host))
        self._team = Team(0, settings.tensor_parallel, settings.pipeline_parallel, host, partial(self._pass_on, 0))
        self._links = {number: RankLink(connections[number], settings.lease_s) for number in sorted(connections)}
        self._collected = {number: SimpleQueue() for number in connections}
        for number, link in self._links.items():
            link.start(partial(self._on_message, number), partial(self._on_loss, rank_name(settings, number)))
        return self._team

    def expect_heartbeats(self) -> None:
        for link in self._links.values():
            link.expect_heartbeats()
            link.send(Serving())

    def order(self, order: Order) -> None:
        frame = framed(order)
        for link in self._links.values():
            link.send_frame(frame)

    def wait_for_step(self) -> None:
        for collected in self._collected.values():
            collected.get()

    def serve_kv(self) -> list[Address]:
        replies = [self._call(link, ServeKv()).result() for link in self._links.values()]
        if error := next((reply.error for reply in replies if reply.error), None):
            raise StartupError(error)
        return [reply.address for reply in replies if reply.address]

    def offer(self, blocks: list[int], transfer: str) -> asyncio.Future[list[Reply]]:
        """Done once every rank can serve the transfer."""
        return self._call_each([OfferKv(blocks, transfer)] * len(self))

    def withdraw(self, transfer: str) -> None:
        """Rank 0's part is pulled last, so its verdict covers the moment for which these lag behind."""
        for link in self._links.values():
            self._call(link, WithdrawKv(transfer))

    async def pull(self, addresses: list[Address], transfer: str, first_block: int, targets: list[int]) -> None:
        """Even when it raises, no rank is still writing."""
        if len(addresses) != len(self):
            raise HandoffError("the workers have different --tensor-parallel or --pipeline-parallel")
        for reply in await self._call_each([PullKv(address, transfer, first_block, targets) for address in addresses]):
            if reply.error:
                raise HandoffError(reply.error)

    def close(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()
        for link in self._links.values():
            link.close()

    def abandon(self, reason: str) -> NoReturn:
        if not self._closing:
            log.critical("%s; exiting, so that this worker's requests move on", reason)
        self.close()
        os._exit(os.EX_SOFTWARE)

    def _call_each(self, requests: list[KvRequest]) -> asyncio.Future[list[Reply]]:
        pairs = zip(self._links.values(), requests, strict=True)
        return asyncio.gather(*(asyncio.wrap_future(self._call(link, request)) for link, request in pairs))

    def _call(self, link: RankLink, request: KvRequest) -> Future[Reply]:
        number = next(self._call_numbers)
        reply = self._awaited[number] = Future()
        reply.set_running_or_notify_cancel()  # a call that has been sent cannot be taken back
        self._writer.submit(link.send_frame, framed(KvCall(number, request)))
        return reply

    def _on_message(self, sender: int, message: RankMessage) -> None:
        match message:
            case Collected():
                self._collected[sender].put(message)
            case Reply():
                self._awaited.pop(message.number).set_result(message)
            case Shared() | Residual():
                self._pass_on(sender, message)

    def _pass_on(self, sender: int, message: Shared | Residual) -> None:
        """The others have no connections between them."""
        team = self._team
        receivers = set(range(team.size)) - {sender}
        if isinstance(message, Residual):
            receivers = {(sender + team.shard.ranks) % team.size}
        for number in receivers:
            if number:
                self._links[number].send(message)
            else:
                team.deliver(message)

    def _on_loss(self, name: str, what_it_did: str) -> None:
        if not self._closing:
            self.abandon(f"{name} {what_it_did}")
