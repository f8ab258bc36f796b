"""Computes a prompt's KV and first token, then offers the KV to the decode worker that the scheduler chose."""

import asyncio
import time
from dataclasses import dataclass

from msgspec.structs import replace

from foretype.broker.membership import Cluster
from foretype.engine.engine import Step
from foretype.engine.sequence import Sequence
from foretype.handoff.sender import Sender
from foretype.kv import blocks_for
from foretype.kv.pool import BlockTable
from foretype.protocol.messages import Assignment, Message, Microbatch, Offer, Release, Role
from foretype.startup.service import run_service
from foretype.startup.settings import WorkerSettings
from foretype.worker.base import Worker


@dataclass
class Transfer:
    """Holds its blocks itself, since the sequence is gone by the time that they are pulled."""

    attempt: str
    table: BlockTable
    receiver: str
    offered_at: float  # on the monotonic clock


class PrefillWorker(Worker):
    role = Role.PREFILL

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self._transfers: dict[str, Transfer] = {}
        self._backlogs: dict[str, int] = {}  # by scheduler
        self._sender = Sender(
            self.handoff_config, settings.handoff_host, settings.handoff_port, settings.run_dir, self._on_taken
        )
        self._followers = self.model.followers.each
        self._addresses = [self._sender.address, *(follower.serve_kv() for follower in self._followers)]

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            await super().run()
        finally:
            self._sender.close()

    def take(self, job: Assignment) -> None:
        if sequence := self.start(job.request):
            sequence.decode_worker = job.decode_worker

    def on_message(self, message: Message) -> None:
        if isinstance(message, Microbatch):
            self._backlogs[message.epoch] = message.backlog
        elif isinstance(message, Release):
            self._release([message.transfer])
        super().on_message(message)

    def on_cluster(self, cluster: Cluster) -> None:
        super().on_cluster(cluster)
        self._backlogs = {name: count for name, count in self._backlogs.items() if name in cluster.alive}
        expired_before = time.monotonic() - self.settings.handoff_lease_s
        for name, transfer in list(self._transfers.items()):
            is_orphaned = transfer.receiver not in cluster.alive and transfer.offered_at < cluster.as_of
            if is_orphaned or transfer.offered_at < expired_before:
                self._release([name])

    def claim_cores(self, step: Step) -> bool:
        here = [each for each in self.batcher.sequences.values() if each.priority == step.priority]
        tokens = sum(len(each.tokens) - (each.cached_tokens or 0) for each in here) / len(here)
        self.model.board.claim(
            step.urgency, len(here) + sum(self._backlogs.values()), tokens * self.engine.step_timer.token_s
        )
        return True

    def after_output(self, sequence: Sequence) -> None:
        if not (sequence.transcript.count or sequence.transcript.finish):
            return  # still spelling the healed tail; the first token is the first with new text
        # Even a finished request is handed off: the next keystroke will then go straight to the decode worker.
        request = sequence.continuation()
        table, sequence.table = sequence.table, None
        assert table
        self.let_go(sequence)
        blocks = table.ids[: blocks_for(table.length)]
        transfer = self._sender.offer(blocks)
        for follower in self._followers:
            follower.offer(blocks, transfer)
        self._transfers[transfer] = Transfer(request.attempt, table, sequence.decode_worker, time.monotonic())
        addresses = [replace(address, worker=self.link.id) for address in self._addresses]
        self.link.send(sequence.decode_worker, Offer(request, addresses, transfer, table.length))
        self.progress[request.epoch].prefilled.append(request.attempt)
        self.engine.counters["prefilled"] += 1

    def cancel(self, attempt: str) -> None:
        super().cancel(attempt)
        self._release([name for name, transfer in self._transfers.items() if transfer.attempt == attempt])

    def cancel_everything(self) -> None:
        super().cancel_everything()
        self._release(list(self._transfers))

    def is_idle(self) -> bool:
        return super().is_idle() and not self._transfers

    def _on_taken(self, transfer: str) -> None:
        self._loop.call_soon_threadsafe(self._release, [transfer])

    def _release(self, transfers: list[str]) -> None:
        for name in transfers:
            self._sender.withdraw(name)
            for follower in self._followers:
                follower.withdraw(name)
            if transfer := self._transfers.pop(name, None):
                self.engine.pool.release(transfer.table)
                self.wake.set()


def serve(settings: WorkerSettings) -> None:
    run_service("prefill", settings, lambda: PrefillWorker(settings))
