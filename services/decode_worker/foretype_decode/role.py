"""Runs the continuous batch. A request arrives with its KV on offer, or with a short tail to compute here."""

import asyncio
import logging
import time
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from msgspec.structs import asdict

from foretype.broker.cluster import Cluster
from foretype.engine.batcher import Batch
from foretype.engine.recurrence import PlacedStates
from foretype.engine.sequence import Sequence, State
from foretype.engine.step import Step, urgency_of
from foretype.handoff.peers import Peers
from foretype.handoff.wire import HandoffError
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.protocol.messages import Message, Microbatch, Offer, Release
from foretype.protocol.names import name_of, partition_of
from foretype.protocol.status import DecodeStatus, WorkerStatus
from foretype.telemetry.logs import about
from foretype.telemetry.tracing import report_stage
from foretype.worker.worker import Worker

log = logging.getLogger("foretype.decode")

_LONGEST_PROBLEM = 200  # characters, as every heartbeat carries it


class _Landing(NamedTuple):
    """Where a hand-off is to go."""

    blocks: list[int]  # for the KV that the cache could not supply, and then for `states`
    states: PlacedStates  # of a hybrid model
    last_step: int  # the pull begins when the step with this number is over


class DecodeRole:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._loop = worker.loop
        self._links = worker.member.links
        self._engine = worker.model.engine
        self._runner = worker.model.runner
        self._peers = Peers(worker.handoff_config)
        self._offers: dict[Sequence, Offer] = {}  # until their pulls begin
        self._admitted: dict[Sequence, _Landing] = {}
        self._only_cached: list[Sequence] = []  # they ended at prefill, and came only to leave their KV here
        self._handoff_problems: dict[str, str] = {}  # by prefill worker, until a hand-off from it succeeds
        self._pulls: set[asyncio.Task[None]] = set()

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def partitions_with_offers(self) -> set[int]:
        return set()  # it only takes offers, and makes none

    def on_message(self, message: Message) -> None:
        if isinstance(message, Microbatch):
            for assignment in message.assignments:
                self._worker.start(assignment.request)
        elif isinstance(message, Offer):
            self._on_offer(message)

    def _on_offer(self, offer: Offer) -> None:
        has_kv = offer.addresses and 0 < offer.tokens <= offer.request.length
        if not (has_kv and all(0 < position <= offer.tokens for position in offer.states)):
            self._decline(offer)
            self._worker.start(offer.request)  # it has no KV to pull, so its prompt is computed here
        elif sequence := self._worker.start(offer.request, offered_tokens=offer.tokens):
            self._offers[sequence] = offer
        else:
            self._decline(offer)

    def on_cancel(self, attempt: str) -> None:
        """Nothing to do: its offer is declined when the loop removes it."""

    def on_removed(self, sequence: Sequence) -> None:
        if offer := self._offers.pop(sequence, None):
            self._decline(offer)

    def admit(self) -> None:
        while self._only_cached:
            sequence = self._only_cached.pop()
            if sequence.table:  # unless it has been cancelled since
                self._loop.finish(sequence)
        for sequence in self._engine.batcher.admit():
            self._admitted[sequence] = self._landing_for(sequence)
        for sequence in [each for each, landing in self._admitted.items() if self._engine.is_over(landing.last_step)]:
            pull = asyncio.create_task(self._pull(sequence, self._offers.pop(sequence), self._admitted.pop(sequence)))
            self._pulls.add(pull)
            pull.add_done_callback(self._pulls.discard)

    def plan(self, batch: Batch) -> Step | None:
        return self._engine.plan(batch)

    def after_output(self, sequence: Sequence) -> None:
        if sequence.transcript.finish:
            self._loop.finish(sequence)

    def should_wait(self, batch: Batch) -> bool:
        """On cores shared with a prefill worker, sequences from it that are in no hurry may wait for a larger batch."""
        if not self._runner.shares_device:
            return False
        if any(each.handoff_s is None or each.request.deadline or each.request.timed for each in batch):
            return False
        urgency = urgency_of(min(each.priority for each in batch))
        step_s = self._engine.step_timer.step_s
        return self._runner.should_wait(urgency, len(batch), min(each.steps_foreseen for each in batch) * step_s)

    def on_cluster(self, cluster: Cluster) -> None:
        self._peers.forget_the_gone()
        for sender in list(filter(cluster.has_lost, self._handoff_problems)):
            del self._handoff_problems[sender]

    def on_disconnect(self, partition: int) -> None:
        """Forgets the partition's senders now. If it never joins again, no heartbeat will say that they are gone."""
        for sender in [each for each in self._handoff_problems if partition_of(each) == partition]:
            del self._handoff_problems[sender]

    def status(self, common: WorkerStatus) -> DecodeStatus:
        return DecodeStatus(
            **asdict(common),
            transports={name_of(sender): name for sender, name in self._peers.transports().items()},
            handoff_problems={name_of(sender): problem for sender, problem in self._handoff_problems.items()},
            phrases=self._worker.phrases.sizes(),
            phrases_problems=self._worker.phrases.problems(),
        )

    def _decline(self, offer: Offer) -> None:
        if offer.addresses:
            self._links.send(offer.addresses[0].worker, Release(offer.transfer))

    def _landing_for(self, sequence: Sequence) -> _Landing:
        table, recurrence = sequence.table, self._engine.recurrence
        assert table
        states = recurrence.make_room(sequence, self._offers[sequence].states) if recurrence else {}
        blocks = table.ids[table.length // BLOCK_TOKENS : blocks_for(sequence.offered_tokens)]
        blocks += [block for state in states.values() for block in state.ids]
        return _Landing(blocks, states, self._engine.last_step_to_touch(set(blocks)))

    async def _pull(self, sequence: Sequence, offer: Offer, landing: _Landing) -> None:
        began = time.perf_counter()
        sender, has_arrived = offer.addresses[0].worker, False
        try:
            await self._take_kv(sequence, offer, landing.blocks)
            has_arrived = True
            self._handoff_problems.pop(sender, None)
        except Exception as error:  # whatever it is, the request must not wait for ever
            self._decline(offer)
            if not sequence.cancelled:
                reason = error if isinstance(error, HandoffError) else f"{type(error).__name__}: {error}"
                log.warning(
                    "computing a prompt here, as its hand-off failed: %s", reason, extra=about(offer.request.attempt)
                )
                self._engine.counters["handoffs_failed"] += 1
                self._handoff_problems[sender] = str(reason)[:_LONGEST_PROBLEM]
        if self._engine.recurrence:
            self._engine.recurrence.land(sequence, landing.states, has_arrived)
        sequence.handoff_s, sequence.handoff_failed = time.perf_counter() - began, not has_arrived
        sequence.state, sequence.offered_tokens = State.RUNNING, 0
        if sequence.transcript.finish:
            self._only_cached.append(sequence)
        self._loop.wake.set()

    async def _take_kv(self, sequence: Sequence, offer: Offer, targets: list[int]) -> None:
        table, request = sequence.table, sequence.request
        assert table
        began = time.perf_counter()
        first_block = table.length // BLOCK_TOKENS
        own_address, *other_addresses = offer.addresses
        # Rank 0's part moves last. The sender then confirms that it still holds the blocks, which covers all ranks.
        if other_addresses:
            await self._worker.model.followers.pull(other_addresses, offer.transfer, first_block, targets)
        transport = await asyncio.wrap_future(self._peers.pull(own_address, offer.transfer, first_block, targets))
        sequence.computed = sequence.offered_tokens
        self._engine.batcher.publish_kv(sequence)
        self._loop.outbox.progress_of(request).landed.append(request.attempt)
        size = len(targets) * self._worker.model.block_bytes
        seconds = time.perf_counter() - began
        self._engine.counters.update({"handoffs": 1, f"handoff_bytes_{transport}": size})
        self._worker.metrics.on_handoff(transport, size, seconds)
        report_stage("handoff", request.traceparent, seconds, transport=transport, bytes=size)
