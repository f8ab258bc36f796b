"""Runs the continuous batch. A request arrives with its KV on offer, or with a short tail to compute here."""

import asyncio
import logging
import time

from foretype.broker.membership import Cluster
from foretype.engine.engine import Step
from foretype.engine.sequence import Sequence, State
from foretype.handoff.peers import Peers
from foretype.handoff.wire import HandoffError
from foretype.kv import BLOCK_TOKENS, blocks_for
from foretype.protocol.messages import Assignment, MemberStatus, Message, Offer, Release, Role
from foretype.startup.service import run_service
from foretype.startup.settings import WorkerSettings
from foretype.telemetry.logs import about
from foretype.telemetry.tracing import report_stage
from foretype.worker.base import Worker

log = logging.getLogger("foretype.decode")

_STEPS_TO_A_STOP = 8
_MOST_STEPS_FORESEEN = 32


class DecodeWorker(Worker):
    role = Role.DECODE

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self._peers = Peers(self.handoff_config)
        self._offers: dict[Sequence, Offer] = {}  # until their pulls begin
        self._pulls: set[asyncio.Task[None]] = set()

    def take(self, job: Assignment) -> None:
        self.start(job.request)

    def on_message(self, message: Message) -> None:
        if not isinstance(message, Offer):
            super().on_message(message)
        elif sequence := self.start(message.request, offered_tokens=min(message.tokens, message.request.length)):
            self._offers[sequence] = message
        else:
            self._decline(message)

    def let_go(self, sequence: Sequence) -> None:
        if offer := self._offers.pop(sequence, None):
            self._decline(offer)
        super().let_go(sequence)

    def admit(self) -> None:
        for sequence in list(self.batcher.sequences.values()):
            if sequence.transcript.finish and sequence.has_reported and sequence.state is State.RUNNING:
                self.finish(sequence)  # it ended at prefill, and came only for the cache
        for sequence in self.batcher.admit():
            pull = asyncio.create_task(self._pull(sequence, self._offers.pop(sequence)))
            self._pulls.add(pull)
            pull.add_done_callback(self._pulls.discard)

    def claim_cores(self, step: Step) -> bool:
        """In a burst of cold prompts on shared cores, decoding each alone would read the weights for one row at a time.

        So wait for the next hand-off, when that costs those here less than it saves those in line.
        """
        if all(each.handoff_s is not None and each.request.deadline is None for each in step.sequences):
            in_line, seconds_each = self.model.board.lined_up(step.urgency)
            run_s = min(map(_steps_left, step.sequences)) * self.engine.step_timer.step_s
            if len(step.sequences) * seconds_each < (in_line - 1) * run_s:
                return False
        return super().claim_cores(step)

    def after_output(self, sequence: Sequence) -> None:
        if sequence.transcript.finish:
            self.finish(sequence)

    def on_cluster(self, cluster: Cluster) -> None:
        super().on_cluster(cluster)
        self._peers.forget_the_gone()

    def status(self) -> MemberStatus:
        status = super().status()
        status.transports = self._peers.transports()
        return status

    def _decline(self, offer: Offer) -> None:
        self.link.send(offer.addresses[0].worker, Release(offer.transfer))

    async def _pull(self, sequence: Sequence, offer: Offer) -> None:
        began = time.perf_counter()
        try:
            await self._take_kv(sequence, offer)
        except Exception as error:  # whatever it is, the request must not wait for ever
            self._decline(offer)
            if not sequence.cancelled:
                reason = error if isinstance(error, HandoffError) else f"{type(error).__name__}: {error}"
                log.warning(
                    "computing a prompt here, as its hand-off failed: %s", reason, extra=about(offer.request.attempt)
                )
                self.engine.counters["handoffs_failed"] += 1
        sequence.handoff_s = time.perf_counter() - began
        sequence.has_reported = sequence.transcript.finish is not None
        sequence.state, sequence.offered_tokens = State.RUNNING, 0
        self.wake.set()

    async def _take_kv(self, sequence: Sequence, offer: Offer) -> None:
        table, request, began = sequence.table, sequence.request, time.perf_counter()
        assert table
        first_block = table.length // BLOCK_TOKENS
        targets = table.ids[first_block : blocks_for(sequence.offered_tokens)]
        (first, *others), what = offer.addresses, (offer.transfer, first_block, targets)
        if others:
            await asyncio.to_thread(self.model.followers.pull, others, *what)
        transport = await asyncio.wrap_future(self._peers.pull(first, *what))
        self.engine.pool.commit(table, sequence.tokens, sequence.offered_tokens)
        self.progress[request.epoch].landed.append(request.attempt)
        size, seconds = (
            len(offer.addresses) * len(targets) * self.handoff_config.memory.block_bytes,
            time.perf_counter() - began,
        )
        self.engine.counters.update({"handoffs": 1, f"handoff_bytes_{transport}": size})
        self.metrics.on_handoff(transport, size, seconds)
        report_stage("handoff", request.traceparent, seconds, transport=transport, bytes=size)


def _steps_left(sequence: Sequence) -> int:
    stopping = sequence.request.stopping
    return min(
        stopping.max_tokens - sequence.transcript.count, _STEPS_TO_A_STOP if stopping.stops else _MOST_STEPS_FORESEEN
    )


def serve(settings: WorkerSettings) -> None:
    run_service("decode", settings, lambda: DecodeWorker(settings))
