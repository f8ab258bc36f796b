"""Computes a prompt's KV and first token, then offers the KV to the decode worker that the scheduler chose."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from foretype.broker.cluster import Cluster
from foretype.engine.batcher import Batch
from foretype.engine.recurrence import PlacedStates
from foretype.engine.sequence import Sequence
from foretype.engine.step import Step
from foretype.handoff.sender import Sender
from foretype.kv import blocks_for
from foretype.kv.pool import BlockTable
from foretype.protocol.messages import Message, Microbatch, Offer, Release
from foretype.protocol.names import partition_of
from foretype.protocol.status import PrefillStatus, WorkerStatus
from foretype.worker.worker import Worker

# Of KV that has been handed off, about this much stays cached. Overwriting the rest is also quicker than faulting in
# new pages.
_WORKING_SET_BYTES = 24 << 20


@dataclass
class Transfer:
    """KV on offer to a decode worker. It holds the blocks, since the sequence is gone before they are pulled."""

    attempt: str
    table: BlockTable
    states: PlacedStates  # of a hybrid model
    receiver: str
    offered_at: float  # on the monotonic clock
    expendable_from: int | None


class PrefillRole:
    def __init__(self, worker: Worker) -> None:
        settings, model = worker.settings, worker.model
        self._worker = worker
        self._loop = worker.loop
        self._links = worker.member.links
        self._engine = model.engine
        self._runner = model.runner
        self._transfers: dict[str, Transfer] = {}
        self._backlogs: dict[str, int] = {}  # by scheduler
        self._sender = Sender(
            worker.handoff_config, settings.handoff_host, settings.handoff_port, settings.run_dir, self._on_taken
        )
        self._followers = model.followers
        self._addresses = [self._sender.address, *self._followers.serve_kv()]
        # Host memory is allocated when it is first written, so reusing a few blocks saves memory. That does not hold
        # on a GPU, and is not wanted if the user has set the pool's size.
        self._recycles_kv = self._runner.memory.device == "host" and settings.kv_cache_tokens is None
        if self._recycles_kv:
            self._engine.pool.working_set = _WORKING_SET_BYTES // model.block_bytes

    @contextmanager
    def running(self) -> Iterator[None]:
        self._event_loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            self._sender.close()

    def on_message(self, message: Message) -> None:
        if isinstance(message, Microbatch):
            self._backlogs[message.epoch] = message.backlog
            for assignment in message.assignments:
                if sequence := self._worker.start(assignment.request):
                    sequence.decode_worker = assignment.decode_worker
                    sequence.expendable_from = assignment.expendable_from
        elif isinstance(message, Release):
            self._release([message.transfer])

    def on_cluster(self, cluster: Cluster) -> None:
        self._backlogs = {name: count for name, count in self._backlogs.items() if not cluster.has_lost(name)}
        expired_before = time.monotonic() - self._worker.settings.handoff_lease_s
        for name, transfer in list(self._transfers.items()):
            if cluster.has_lost(transfer.receiver, transfer.offered_at) or transfer.offered_at < expired_before:
                self._release([name])

    def status(self, common: WorkerStatus) -> PrefillStatus:
        return PrefillStatus(**asdict(common), recycles_kv=self._recycles_kv)

    def admit(self) -> None:
        self._engine.batcher.admit()

    def should_wait(self, batch: Batch) -> bool:
        return False  # the scheduler has batched its prompts

    def plan(self, batch: Batch) -> Step | None:
        """Tells a decode worker on the same cores how many prompts are coming, so that it can wait for them."""
        step = self._engine.plan(batch)
        if step and step.parts and self._runner.shares_device:
            here = [each for each in self._engine.batcher.sequences.values() if each.priority == step.priority]
            mean_tokens = sum(len(each.tokens) - (each.cached_tokens or 0) for each in here) / len(here)
            step.plan.prompts_waiting = len(here) + sum(self._backlogs.values())
            step.plan.seconds_per_prompt = mean_tokens * self._engine.step_timer.token_s
        return step

    def after_output(self, sequence: Sequence) -> None:
        if not (sequence.transcript.count or sequence.transcript.finish or sequence.search):
            return  # still spelling the healed tail; the first token is the first with new text
        # Even a finished request is handed off: the next keystroke will then go straight to the decode worker.
        request = sequence.continuation()
        table = self._engine.batcher.take_table(sequence)
        states = self._engine.recurrence.offer(sequence, table.length) if self._engine.recurrence else {}
        self._loop.remove(sequence)
        blocks = table.ids[: blocks_for(table.length)] + [block for state in states.values() for block in state.ids]
        transfer = self._sender.offer(blocks)
        self._transfers[transfer] = Transfer(
            request.attempt, table, states, sequence.decode_worker, time.monotonic(), sequence.expendable_from
        )
        addresses = [replace(address, worker=self._links.id_beside(request.gateway)) for address in self._addresses]
        offer = Offer(request, addresses, transfer, table.length, list(states))
        if self._followers:
            ready = self._followers.offer(blocks, transfer)
            ready.add_done_callback(lambda _: self._worker.member.send_offer(sequence.decode_worker, offer))
        else:
            self._worker.member.send_offer(sequence.decode_worker, offer)
        self._loop.outbox.progress_of(request).prefilled.append(request.attempt)
        self._engine.counters["prefilled"] += 1

    def on_removed(self, sequence: Sequence) -> None:
        """Nothing to do: a transfer outlives its sequence."""

    def on_cancel(self, attempt: str) -> None:
        self._release([name for name, transfer in self._transfers.items() if transfer.attempt == attempt])

    def on_disconnect(self, partition: int) -> None:
        self._release([name for name, each in self._transfers.items() if partition_of(each.receiver) == partition])
        self._backlogs = {name: count for name, count in self._backlogs.items() if partition_of(name) != partition}

    def partitions_with_offers(self) -> set[int]:
        return {partition_of(transfer.receiver) for transfer in self._transfers.values()}

    def _on_taken(self, transfer: str) -> None:
        """Called on the sender's thread."""
        self._event_loop.call_soon_threadsafe(self._release, [transfer], True)

    def _release(self, transfers: list[str], were_taken: bool = False) -> None:
        for name in transfers:
            self._sender.withdraw(name)
            self._followers.withdraw(name)
            if transfer := self._transfers.pop(name, None):
                expendable_from = transfer.expendable_from if were_taken else None
                if self._engine.recurrence:
                    self._engine.recurrence.withdraw(transfer.states, expendable_from)
                self._engine.pool.release(transfer.table, None, expendable_from)
                self._loop.wake.set()
