"""Runs the continuous batch. A request arrives with its KV on offer, or with a short tail to compute here."""

import asyncio
import logging
import time

from foretype.broker.cluster import Cluster
from foretype.engine.batcher import Batch
from foretype.engine.sequence import Sequence, State
from foretype.engine.step import Step, urgency_of
from foretype.handoff.peers import Peers
from foretype.handoff.wire import HandoffError
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.protocol.messages import Assignment, Message, Offer, Release
from foretype.protocol.names import Role, name_of, partition_of
from foretype.protocol.status import DecodeStatus
from foretype.startup.service import run_service
from foretype.startup.settings import WorkerSettings
from foretype.telemetry.logs import about
from foretype.telemetry.tracing import report_stage
from foretype.worker.remote_stage import run_remote_stage
from foretype.worker.worker import Worker

log = logging.getLogger("foretype.decode")

_STEPS_TO_A_STOP = 8
_MOST_STEPS_FORESEEN = 32
_LONGEST_PROBLEM = 200  # characters, as every heartbeat carries it


class DecodeWorker(Worker):
    role = Role.DECODE

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self._peers = Peers(self.handoff_config)
        self._offers: dict[Sequence, Offer] = {}  # until their pulls begin
        self._admitted: dict[Sequence, int] = {}  # each pull begins when the step with this number is over
        self._only_cached: list[Sequence] = []  # they ended at prefill, and came only to leave their KV here
        self._handoff_problems: dict[str, str] = {}  # by prefill worker, until a hand-off from it succeeds
        self._pulls: set[asyncio.Task[None]] = set()

    def take(self, assignment: Assignment) -> None:
        self.start(assignment.request)

    def on_message(self, message: Message, partition: int) -> None:
        super().on_message(message, partition)
        if not isinstance(message, Offer):
            return
        if not (message.addresses and 0 < message.tokens <= message.request.length):
            self._decline(message)
            self.start(message.request)  # it has no KV to pull, so its prompt is computed here
        elif sequence := self.start(message.request, offered_tokens=message.tokens):
            self._offers[sequence] = message
        else:
            self._decline(message)

    def remove(self, sequence: Sequence) -> None:
        if offer := self._offers.pop(sequence, None):
            self._decline(offer)
        super().remove(sequence)

    def admit(self) -> None:
        while self._only_cached:
            sequence = self._only_cached.pop()
            if sequence.table:  # unless it has been cancelled since
                self.finish(sequence)
        for sequence in self.batcher.admit():
            self._admitted[sequence] = self.engine.last_step_to_touch(set(_pull_targets(sequence)))
        for sequence in [each for each, step_number in self._admitted.items() if self.engine.is_over(step_number)]:
            del self._admitted[sequence]
            pull = asyncio.create_task(self._pull(sequence, self._offers.pop(sequence)))
            self._pulls.add(pull)
            pull.add_done_callback(self._pulls.discard)

    def plan(self, batch: Batch) -> Step | None:
        return super().plan({} if batch and self._should_wait(batch) else batch)

    def _should_wait(self, batch: Batch) -> bool:
        """Sequences that came through prefill, and have no deadline, may wait for more of their kind."""
        if not self.runner.shares_device:
            return False
        if not all(each.handoff_s is not None and each.request.deadline is None for each in batch):
            return False
        urgency = urgency_of(min(each.priority for each in batch))
        step_s = self.engine.step_timer.step_s
        return self.runner.should_wait(urgency, len(batch), min(map(_steps_left, batch)) * step_s)

    def on_cluster(self, cluster: Cluster) -> None:
        super().on_cluster(cluster)
        self._peers.forget_the_gone()
        for sender in list(filter(cluster.has_lost, self._handoff_problems)):
            del self._handoff_problems[sender]

    def on_disconnect(self, partition: int) -> None:
        """It may be leaving for good, and would then never hear that those senders have gone."""
        super().on_disconnect(partition)
        for sender in [each for each in self._handoff_problems if partition_of(each) == partition]:
            del self._handoff_problems[sender]

    def status(self, partition: int) -> DecodeStatus:
        status = super().status(partition)
        assert isinstance(status, DecodeStatus)
        status.transports = {name_of(sender): name for sender, name in self._peers.transports().items()}
        status.handoff_problems = {name_of(sender): problem for sender, problem in self._handoff_problems.items()}
        return status

    def _decline(self, offer: Offer) -> None:
        if offer.addresses:
            self.links.send(offer.addresses[0].worker, Release(offer.transfer))

    async def _pull(self, sequence: Sequence, offer: Offer) -> None:
        began = time.perf_counter()
        sender = offer.addresses[0].worker
        try:
            await self._take_kv(sequence, offer)
            self._handoff_problems.pop(sender, None)
        except Exception as error:  # whatever it is, the request must not wait for ever
            self._decline(offer)
            if not sequence.cancelled:
                reason = error if isinstance(error, HandoffError) else f"{type(error).__name__}: {error}"
                log.warning(
                    "computing a prompt here, as its hand-off failed: %s", reason, extra=about(offer.request.attempt)
                )
                self.engine.counters["handoffs_failed"] += 1
                self._handoff_problems[sender] = str(reason)[:_LONGEST_PROBLEM]
        sequence.handoff_s = time.perf_counter() - began
        sequence.state, sequence.offered_tokens = State.RUNNING, 0
        if sequence.transcript.finish:
            self._only_cached.append(sequence)
        self.wake.set()

    async def _take_kv(self, sequence: Sequence, offer: Offer) -> None:
        table, request = sequence.table, sequence.request
        assert table
        began = time.perf_counter()
        first_block = table.length // BLOCK_TOKENS
        targets = _pull_targets(sequence)
        own_address, *other_addresses = offer.addresses
        # Rank 0's part moves last, so the sender's verdict on it covers those of all ranks.
        if other_addresses:
            await self.model.followers.pull(other_addresses, offer.transfer, first_block, targets)
        transport = await asyncio.wrap_future(self._peers.pull(own_address, offer.transfer, first_block, targets))
        sequence.computed = sequence.offered_tokens
        self.batcher.publish_kv(sequence)
        self.outbox.progress_of(request).landed.append(request.attempt)
        size = len(targets) * self.model.block_bytes
        seconds = time.perf_counter() - began
        self.engine.counters.update({"handoffs": 1, f"handoff_bytes_{transport}": size})
        self.metrics.on_handoff(transport, size, seconds)
        report_stage("handoff", request.traceparent, seconds, transport=transport, bytes=size)


def _pull_targets(sequence: Sequence) -> list[int]:
    """Its blocks that the cache could not fill."""
    assert sequence.table
    return sequence.table.ids[sequence.table.length // BLOCK_TOKENS : blocks_for(sequence.offered_tokens)]


def _steps_left(sequence: Sequence) -> int:
    stopping = sequence.request.ending
    return min(
        stopping.max_tokens - sequence.transcript.count, _STEPS_TO_A_STOP if stopping.stops else _MOST_STEPS_FORESEEN
    )


def serve(settings: WorkerSettings) -> None:
    if settings.node_rank:
        run_remote_stage(settings, Role.DECODE)
    run_service("decode", settings, lambda: DecodeWorker(settings))
