"""Which revisions of which models would be served now."""

import itertools
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from foretype.broker import diagnosis
from foretype.broker.cluster import Cluster, merge
from foretype.broker.errors import describe_address
from foretype.broker.links import Links
from foretype.keys.file import ApiKey
from foretype.protocol.names import Role
from foretype.protocol.status import DecodeStatus, SchedulerStatus, WorkerStatus
from foretype.startup.settings import GatewaySettings
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.models.served_model import ServedModel

_MOST_WARNINGS = 8
_MERGE_EVERY_S = 0.1
_NO_VIEW = Cluster()


@dataclass(frozen=True)
class Revision:
    id: str
    model: ServedModel
    context: int  # the smallest among its workers
    workers: int
    slots: int  # of its decode workers' batches
    decoders_checksum: int  # it changes when a decode worker comes or goes
    phrases: frozenset[str] = frozenset()  # the names of its decode workers' lists


class Availability:
    def __init__(self, catalog: Catalog, links: Links, settings: GatewaySettings) -> None:
        self._catalog = catalog
        self._recovery_s = settings.recovery_s
        self._partitions = settings.partitions
        self._views: dict[int, Cluster] = {}  # of the partitions that this gateway has joined
        self._served: dict[int, set[tuple[str, str]]] = {}  # the models and revisions in each of those
        self._cluster: Cluster | None = None  # all of them together
        self._is_merged = True  # whether `_cluster` has all of their changes
        self._merged_at = 0.0
        self._with_draining_workers: set[str] = set()  # models, counting the workers that it could use
        self._links = links
        self._redis_address = describe_address(settings)
        self._warnings: dict[str | None, list[str]] = {}  # found since the last change
        self.is_draining = False  # this gateway itself is shutting down
        self.revisions: dict[str, list[Revision]] = {name: [] for name in catalog.models}
        self.tokenizers = {  # for its heartbeats
            name: tuple(each for model in models for each in _fingerprints(model))
            for name, models in catalog.models.items()
        }
        # A proxy sends requests as soon as the ports are open, before the first heartbeat has listed any worker.
        first_wait_s = min(settings.lease_s, settings.recovery_s)
        self._expected_until = dict.fromkeys(catalog.models, time.monotonic() + first_wait_s)

    def update(self, partition: int, view: Cluster | None) -> bool:
        """`view` is None while the partition is out of reach. Returns whether anything has changed."""
        earlier = self._views.pop(partition, None)
        if view:
            self._views[partition] = view
        has_changed = view is None or earlier is None or view.differs_from(earlier)
        is_urgent = self._partitions == 1
        if has_changed:
            listed = view or Cluster()
            served = {(name, revision) for name in self._catalog.models for revision in listed.revisions(name)}
            is_urgent |= served != self._served.get(partition)
            self._served[partition] = served
            self._is_merged = False
        # A member that joins changes every partition, so unless what is served has changed, merging can wait a moment.
        if not self._is_merged and (is_urgent or time.monotonic() - self._merged_at > _MERGE_EVERY_S):
            self._merge_views()
            has_changed = True
        for name, revisions in self.revisions.items():
            # A draining worker's replacement may not start until it has gone, so the wait is counted from then.
            if revisions or name in self._with_draining_workers:
                self._expected_until[name] = time.monotonic() + self._recovery_s
        return has_changed

    def _merge_views(self) -> None:
        views = [self._views[partition] for partition in sorted(self._views)]
        cluster = self._cluster = merge(views, self._partitions) if views else None
        self._is_merged, self._merged_at = True, time.monotonic()
        self._warnings.clear()
        statuses = cluster.statuses(WorkerStatus).values() if cluster else ()
        self._with_draining_workers = {
            status.model
            for status in statuses
            if status.draining and status.has_tokenizer_among(self.tokenizers.get(status.model, ()))
        }
        if cluster:
            self._catalog.served_by_workers = {status.model for status in statuses}
        for name, models in self._catalog.models.items():
            self.revisions[name] = _served_revisions(cluster, name, models) if cluster else []

    def problem(self, name: str | None = None) -> str | None:
        """Why no request for this model, or for any, would be served now."""
        if self.is_draining:
            return "this gateway is shutting down"
        is_served = bool(self.revisions[name]) if name else any(self.revisions.values())
        return None if is_served else self.why_unserved(name or self._catalog.resolve(""))

    def is_served_in(self, partition: int, name: str, revision: str) -> bool:
        return (name, revision) in self._served.get(partition, ())

    def estimator_in(self, partition: int) -> str | None:
        """The partition's leader, if it would answer an AskEstimate."""
        view = self._views.get(partition, _NO_VIEW)
        leader = view.members.get(view.leader or "")
        return view.leader if isinstance(leader, SchedulerStatus) and leader.gives_estimates else None

    def choose(self, name: str, editor: str, previous: str) -> Revision:
        """An editor keeps its `previous` revision, which has its KV. Others are spread by the number of workers."""
        for revision in self.revisions[name]:
            if revision.id == previous:
                return revision
        weighted = [revision for revision in self.revisions[name] for _ in range(revision.workers)]
        return weighted[zlib.crc32(editor.encode()) % len(weighted)]

    def model(self, name: str) -> ServedModel:
        """With the tokenizer that is being served, if any is."""
        served = self.revisions[name]
        return served[0].model if served else self._catalog.models[name][0]

    def revision_ids(self, name: str) -> list[str]:
        return [revision.id for revision in self.revisions[name]]

    def phrases(self, name: str, key: ApiKey) -> list[str]:
        """The lists that this key could use with this model."""
        lists = {each for revision in self.revisions[name] for each in revision.phrases}
        return sorted(filter(key.may_use_phrases, lists))

    def context(self, name: str) -> int:
        return min((revision.context for revision in self.revisions[name]), default=self.model(name).context)

    def is_awaited(self, name: str) -> bool:
        """Whether nothing serves it now, but something may well do so in a moment."""
        return not self.revisions[name] and time.monotonic() < self._expected_until[name]

    def able_to_take(self, model: ServedModel, context: int) -> list[str]:
        """The revisions that can run a request that was tokenized for `model` and needs `context` tokens."""
        return [each.id for each in self.revisions[model.name] if each.model is model and each.context >= context]

    def why_unable(self, model: ServedModel, context: int) -> str:
        name = model.name
        if contexts := [each.context for each in self.revisions[name] if each.model is model]:
            return f"the workers of {name} now have a context of {max(contexts)}, and this request needs {context}"
        if self.revisions[name]:
            return f"{name} moved to another tokenizer during this request; send it again"
        return self.why_unserved(name)

    def why_unserved(self, name: str) -> str:
        cluster = self._cluster
        if cluster is None:
            return self._links.problem
        if isolation := diagnosis.describe_isolation(cluster, self._redis_address):
            return isolation
        if not cluster.workers(Role.DECODE, name):
            return diagnosis.why_no_decode_worker(cluster, name, self._redis_address)
        if not cluster.revisions(name):
            lack = f"no prefill worker serves {name} with the decode workers' weights and arithmetic"
            return "; ".join([lack, *(self.warnings(name) or self.warnings())[:1]])
        lack = f"the workers of {name} have another tokenizer than this gateway"
        return f"{lack}; add their source to its --model, under the same name"

    def warnings(self, name: str | None = None) -> list[str]:
        """The mistakes in the set-up of this model, or of any."""
        if name not in self._warnings:
            models = {name} if name else self._catalog.served_by_workers
            problems = diagnosis.find_problems(self._cluster or Cluster(), models)
            self._warnings[name] = list(itertools.islice(itertools.chain(self._outages(), problems), _MOST_WARNINGS))
        return self._warnings[name]

    def _outages(self) -> Iterator[str]:
        away = [str(partition) for partition in range(self._partitions) if partition not in self._views]
        if away and self._views:
            yield f"other partitions stand in for those that are out of reach: {', '.join(away)}"


def _fingerprints(model: ServedModel) -> tuple[str, ...]:
    return model.tokenizer_fingerprint, model.canonical_tokenizer


def _served_revisions(cluster: Cluster, name: str, models: list[ServedModel]) -> list[Revision]:
    """Leaves out the revisions whose tokenizer this gateway does not have."""
    return [
        Revision(
            revision,
            model,
            context=min(status.context for status in statuses),
            workers=len(statuses),
            slots=sum(status.max_running for status in statuses if status.role is Role.DECODE),
            decoders_checksum=_decoders_checksum(statuses),
            phrases=frozenset(name for each in statuses if isinstance(each, DecodeStatus) for name in each.phrases),
        )
        for revision, statuses in sorted(cluster.revisions(name).items())
        if (model := _with_tokenizer_of(statuses[0], models))
    ]


def _decoders_checksum(statuses: list[WorkerStatus]) -> int:
    return sum(zlib.crc32(f"{each.host} {each.pid}".encode()) for each in statuses if each.role is Role.DECODE)


def _with_tokenizer_of(worker: WorkerStatus, models: list[ServedModel]) -> ServedModel | None:
    """One with the very same file goes first, since its other files are likelier to be the worker's too."""
    fitting = [model for model in reversed(models) if worker.has_tokenizer_among(_fingerprints(model))]
    return min(fitting, key=lambda model: model.tokenizer_fingerprint != worker.tokenizer, default=None)
