"""The model revisions that are served, each with its workers and its backlog."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from foretype.protocol.messages import AskEstimate, Estimate, Request, Share
from foretype.protocol.names import Role
from foretype.protocol.request import Priority
from foretype.protocol.status import WorkerStatus
from foretype.protocol.tombstones import Tombstones
from foretype_scheduler.backlog import Backlog
from foretype_scheduler.demands import Demands
from foretype_scheduler.estimates import AnswerLengths, affordable_tokens
from foretype_scheduler.fleet import Fleet, WorkerLoad
from foretype_scheduler.waits import Waits


@dataclass
class Deployment:
    """One revision of one model."""

    model: str
    backlog: Backlog
    waits: Waits = field(default_factory=Waits)
    decoders: Fleet = field(default_factory=Fleet)
    prefillers: Fleet = field(default_factory=Fleet)
    answer_lengths: AnswerLengths = field(default_factory=AnswerLengths)

    @property
    def is_unused(self) -> bool:
        """No worker takes its work, and no request waits or runs."""
        return self.decoders.is_empty and self.prefillers.is_empty and not self.has_backlog

    @property
    def has_backlog(self) -> bool:
        return any(map(self.backlog.count, Priority))

    def estimate(self, question: AskEstimate, always_prefills: bool, now: float) -> Estimate:
        index = (self.prefillers if always_prefills else self.decoders).prefix_index
        cached = [index.most_cached_tokens(prompt) for prompt in question.prompts]
        if self.backlog.count(question.priority) or not question.seconds > 0:
            return Estimate(question.question, cached, 0)  # there is no telling when it would start
        steps = self.answer_lengths.expected(question.max_tokens, may_stop=True)
        affordable = affordable_tokens(question.seconds, steps, question.priority, self.decoders, self.prefillers, now)
        return Estimate(question.question, cached, affordable)


class Deployments:
    def __init__(self, order: str, demands: Demands | None) -> None:
        """With `demands`, a worker has room only once it has given this partition a share."""
        self._order = order
        self._demands = demands
        self._deployments: dict[tuple[str, str], Deployment] = {}  # by model and revision
        self.workers: dict[str, WorkerLoad] = {}  # of all deployments, by id
        self._lost_workers = Tombstones()

    def __iter__(self) -> Iterator[Deployment]:
        return iter(self._deployments.values())

    def of(self, request: Request) -> Deployment:
        key = request.model, request.revision
        return self._deployments.get(key) or self._get_or_create(*key)

    def find(self, model: str, revision: str) -> Deployment | None:
        return self._deployments.get((model, revision))

    def forget_unused(self) -> None:
        self._deployments = {name: each for name, each in self._deployments.items() if not each.is_unused}

    def update_worker(self, worker_id: str, status: WorkerStatus, now: float) -> None:
        if worker_id in self._lost_workers:
            return  # a gateway saw it die, and this heartbeat is older than that
        if status.max_running < 1:
            return  # it has room for nothing, and shares of a worker are counted in its slots
        fleet = self._fleet_of(status)
        worker = self.workers.get(worker_id)
        if worker is None:
            worker = WorkerLoad(worker_id, status, [0 if self._demands else status.max_running] * len(Priority))
            self.workers[worker_id] = worker
            fleet.add(worker)
            if self._demands:
                self._demands.add(worker)
        worker.status = status
        if status.kv_idle_s:
            fleet.prefix_index.expire(worker_id, now - status.kv_idle_s)
        if status.draining:
            fleet.retire(worker)

    def remove_worker(self, worker_id: str, now: float) -> WorkerLoad | None:
        """Returns the worker, if it was known."""
        self._lost_workers.add(worker_id, now)
        worker = self.workers.pop(worker_id, None)
        if worker:
            self._fleet_of(worker.status).retire(worker)
            if self._demands:
                self._demands.remove(worker)
        return worker

    def on_share(self, share: Share) -> None:
        is_well_formed = len(share.slots) == len(share.others) == len(Priority)
        if self._demands and is_well_formed and (worker := self.workers.get(share.worker)):
            self._demands.on_share(share, worker, self._fleet_of(worker.status))

    def _fleet_of(self, status: WorkerStatus) -> Fleet:
        deployment = self._get_or_create(status.model, status.revision)
        return deployment.prefillers if status.role is Role.PREFILL else deployment.decoders

    def _get_or_create(self, model: str, revision: str) -> Deployment:
        deployment = self._deployments.get((model, revision))
        if deployment is None:
            deployment = Deployment(model, Backlog(self._order))
            self._deployments[model, revision] = deployment
        return deployment
