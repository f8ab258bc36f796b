"""Reserves an attempt's room on its workers, sends it to them, and frees that room again."""

from foretype.kv import blocks_for
from foretype.protocol.messages import Assignment, Microbatch, Placed
from foretype.protocol.prompts import SentPrompts, without_prompt
from foretype.protocol.status import PrefillStatus
from foretype.startup.settings import SchedulerSettings
from foretype_scheduler.attempt import Attempt, State
from foretype_scheduler.deployments import Deployment, Deployments
from foretype_scheduler.fleet import WorkerLoad
from foretype_scheduler.microbatches import Microbatcher
from foretype_scheduler.outputs import Observer, Outbox
from foretype_scheduler.routing import Route


class Placer:
    def __init__(
        self, epoch: str, settings: SchedulerSettings, deployments: Deployments, outbox: Outbox, observer: Observer
    ) -> None:
        self._epoch = epoch
        self._settings = settings
        self._deployments = deployments
        self._outbox = outbox
        self._observer = observer
        self._sent_prompts = SentPrompts()
        self.microbatches = Microbatcher(settings)

    def place(self, attempt: Attempt, deployment: Deployment, route: Route, now: float) -> None:
        """An attempt that goes straight to its decode worker is sent now, and any other with its microbatch.

        Its prompt counts as cached at once. Background work may take long or be dropped, so it counts only when done.
        """
        counts_as_cached = not attempt.request.background
        attempt.uncached_tokens = route.uncached_tokens
        _reserve_decode_room(attempt, deployment, route.decode, now)
        if route.prefill is None:
            if counts_as_cached:
                deployment.decoders.record_cached(attempt, route.decode.id)
            self._send(route.decode.id, [attempt], deployment, now)
            return
        attempt.move_to(State.BATCHING)
        attempt.prefill_worker = route.prefill.id
        deployment.prefillers.place(attempt, route.prefill)
        if counts_as_cached:
            deployment.prefillers.record_cached(attempt, route.prefill.id)
        status = route.prefill.status
        if isinstance(status, PrefillStatus) and status.recycles_kv and self._settings.disaggregation == "auto":
            # A start that the decode worker has already, such as a header, will probably be asked for again.
            known_tokens = deployment.decoders.prefix_index.cached_tokens(route.decode.id, attempt.prefix_hashes)
            attempt.expendable_from = blocks_for(known_tokens)
        self.microbatches.add(attempt, route.prefill, now)

    def adopt(self, attempt: Attempt, deployment: Deployment, worker: WorkerLoad, now: float) -> None:
        """Counts an attempt that an earlier scheduler has sent to this decode worker."""
        attempt.move_to(State.RUNNING)
        _reserve_decode_room(attempt, deployment, worker, now)
        if not attempt.request.background:
            deployment.decoders.record_cached(attempt, worker.id)

    def send_closed_microbatches(self, now: float) -> None:
        for batch in self.microbatches.take_closed(now):
            self._send(batch.worker.id, batch.attempts, self._deployments.of(batch.attempts[0].request), now)

    def release(self, attempt: Attempt, deployment: Deployment) -> None:
        deployment.decoders.release(attempt)
        deployment.prefillers.release(attempt)
        if attempt.state is State.BATCHING:
            self.microbatches.discard(attempt)

    def _send(self, worker_id: str, batch: list[Attempt], deployment: Deployment, now: float) -> None:
        self._observer.on_dispatched(batch, now)
        assignments = []
        for attempt in batch:
            attempt.move_to(State.RUNNING)
            request = attempt.request
            placed = Placed(attempt.id, attempt.decode_worker, attempt.prefill_worker, attempt.waited_for)
            self._outbox.send(request.gateway, placed)
            assert attempt.queue_entry  # only an adopted attempt has none
            self._outbox.remove_entry(attempt.queue_entry)
            edit = self._sent_prompts.edit_for(worker_id, request)
            assignments.append(
                Assignment(without_prompt(request), edit, attempt.decode_worker, attempt.expendable_from)
            )
        prefill_workers = max(len(deployment.prefillers.accepting), 1)
        backlog_share = deployment.backlog.count(batch[0].request.priority) // prefill_workers
        self._outbox.send(worker_id, Microbatch(self._epoch, assignments, backlog_share))


def _reserve_decode_room(attempt: Attempt, deployment: Deployment, worker: WorkerLoad, now: float) -> None:
    attempt.decode_worker = attempt.session.decode_worker = worker.id
    attempt.placed_at = now
    deployment.decoders.place(attempt, worker)
