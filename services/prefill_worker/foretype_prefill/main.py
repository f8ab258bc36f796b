"""Computes a prompt's KV and first token, then offers the KV to the decode worker that the scheduler chose."""

import asyncio
import time
from dataclasses import dataclass

from msgspec.structs import replace

from foretype.broker.cluster import Cluster
from foretype.engine.batcher import Batch
from foretype.engine.sequence import Sequence
from foretype.engine.step import Step
from foretype.handoff.sender import Sender
from foretype.kv import blocks_for
from foretype.kv.pool import BlockTable
from foretype.protocol.messages import Assignment, Message, Microbatch, Offer, Release
from foretype.protocol.names import Role, partition_of
from foretype.protocol.status import PrefillStatus
from foretype.startup.service import run_service
from foretype.startup.settings import WorkerSettings
from foretype.worker.remote_stage import run_remote_stage
from foretype.worker.worker import Worker

# Of KV that has been handed off, about this much stays cached. Overwriting the rest is also quicker than faulting in
# new pages.
_WORKING_SET_BYTES = 24 << 20


@dataclass
class Transfer:
    """Holds its blocks itself, since the sequence is gone by the time that they are pulled."""

    attempt: str
    table: BlockTable
    receiver: str
    offered_at: float  # on the monotonic clock
    expendable_from: int | None


class PrefillWorker(Worker):
    role = Role.PREFILL

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self._transfers: dict[str, Transfer] = {}
        self._backlogs: dict[str, int] = {}  # by scheduler
        self._sender = Sender(
            self.handoff_config, settings.handoff_host, settings.handoff_port, settings.run_dir, self._on_taken
        )
        self._followers = self.model.followers
        self._addresses = [self._sender.address, *self._followers.serve_kv()]
        # Only the host's memory is taken as it is first written. A pool whose size was chosen is meant to be filled.
        self._recycles_kv = self.runner.memory.device == "host" and settings.kv_cache_tokens is None
        if self._recycles_kv:
            self.engine.pool.working_set = _WORKING_SET_BYTES // self.model.block_bytes

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            await super().run()
        finally:
            self._sender.close()

    def take(self, assignment: Assignment) -> None:
        if sequence := self.start(assignment.request):
            sequence.decode_worker = assignment.decode_worker
            sequence.expendable_from = assignment.expendable_from

    def on_message(self, message: Message, partition: int) -> None:
        if isinstance(message, Microbatch):
            self._backlogs[message.epoch] = message.backlog
        elif isinstance(message, Release):
            self._release([message.transfer])
        super().on_message(message, partition)

    def on_cluster(self, cluster: Cluster) -> None:
        super().on_cluster(cluster)
        self._backlogs = {name: count for name, count in self._backlogs.items() if not cluster.has_lost(name)}
        expired_before = time.monotonic() - self.settings.handoff_lease_s
        for name, transfer in list(self._transfers.items()):
            if cluster.has_lost(transfer.receiver, transfer.offered_at) or transfer.offered_at < expired_before:
                self._release([name])

    def status(self, partition: int) -> PrefillStatus:
        status = super().status(partition)
        assert isinstance(status, PrefillStatus)
        status.recycles_kv = self._recycles_kv
        return status

    def plan(self, batch: Batch) -> Step | None:
        """Tells a decode worker on the same cores how many prompts are coming, so that it can wait for them."""
        step = super().plan(batch)
        if step and step.parts and self.runner.shares_device:
            here = [each for each in self.batcher.sequences.values() if each.priority == step.priority]
            mean_tokens = sum(len(each.tokens) - (each.cached_tokens or 0) for each in here) / len(here)
            step.plan.prompts_waiting = len(here) + sum(self._backlogs.values())
            step.plan.seconds_per_prompt = mean_tokens * self.engine.step_timer.token_s
        return step

    def after_output(self, sequence: Sequence) -> None:
        if not (sequence.transcript.count or sequence.transcript.finish or sequence.search):
            return  # still spelling the healed tail; the first token is the first with new text
        # Even a finished request is handed off: the next keystroke will then go straight to the decode worker.
        request = sequence.continuation()
        table = self.batcher.take_table(sequence)
        self.remove(sequence)
        blocks = table.ids[: blocks_for(table.length)]
        transfer = self._sender.offer(blocks)
        self._transfers[transfer] = Transfer(
            request.attempt, table, sequence.decode_worker, time.monotonic(), sequence.expendable_from
        )
        addresses = [replace(address, worker=self.links.id_beside(request.gateway)) for address in self._addresses]
        offer = Offer(request, addresses, transfer, table.length)
        if self._followers:
            ready = self._followers.offer(blocks, transfer)
            ready.add_done_callback(lambda _: self.send_offer(sequence.decode_worker, offer))
        else:
            self.send_offer(sequence.decode_worker, offer)
        self.outbox.progress_of(request).prefilled.append(request.attempt)
        self.engine.counters["prefilled"] += 1

    def cancel(self, attempt: str) -> None:
        super().cancel(attempt)
        self._release([name for name, transfer in self._transfers.items() if transfer.attempt == attempt])

    def on_disconnect(self, partition: int) -> None:
        super().on_disconnect(partition)
        self._release(self._transfers_in(partition))
        self._backlogs = {name: count for name, count in self._backlogs.items() if partition_of(name) != partition}

    def is_done_with(self, partition: int) -> bool:
        return super().is_done_with(partition) and not self._transfers_in(partition)

    def is_idle(self) -> bool:
        return super().is_idle() and not self._transfers

    def _transfers_in(self, partition: int) -> list[str]:
        return [name for name, transfer in self._transfers.items() if partition_of(transfer.receiver) == partition]

    def _on_taken(self, transfer: str) -> None:
        self._loop.call_soon_threadsafe(self._release, [transfer], True)

    def _release(self, transfers: list[str], were_taken: bool = False) -> None:
        for name in transfers:
            self._sender.withdraw(name)
            self._followers.withdraw(name)
            if transfer := self._transfers.pop(name, None):
                self.engine.pool.release(transfer.table, None, transfer.expendable_from if were_taken else None)
                self.wake.set()


def serve(settings: WorkerSettings) -> None:
    if settings.node_rank:
        run_remote_stage(settings, Role.PREFILL)
    run_service("prefill", settings, lambda: PrefillWorker(settings))
