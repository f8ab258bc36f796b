"""What a process knows of the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from foretype.protocol.names import Role, name_of, partition_of
from foretype.protocol.status import ForeignStatus, GatewayStatus, MemberStatus, SchedulerStatus, WorkerStatus

_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class Cluster:
    """A view of one partition. Whoever joined before `as_of` (on the monotonic clock) and is missing, is dead.

    While nothing has changed, the next view has the very same `members`, so `is` tells whether to look at them.
    """

    leader: str | None = None
    members: dict[str, MemberStatus] = field(default_factory=dict)
    as_of: float = 0.0
    alive: frozenset[str] = frozenset()  # every member's id; workers get these, and no statuses
    partition: int = 0
    other_versions: dict[str, ForeignStatus] = field(default_factory=dict)  # they are not among `members`
    other_partitions: int = 0  # without a leader: the --partitions of a scheduler that leads in the same Redis

    def statuses(self, kind: type[_Kind]) -> dict[str, _Kind]:
        """The members of one kind, by id, whether or not they are draining."""
        return {name: status for name, status in self.members.items() if isinstance(status, kind)}

    @property
    def models(self) -> set[str]:
        """Those that a worker serves or a gateway offers."""
        offered = (model for gateway in self.statuses(GatewayStatus).values() for model in gateway.models)
        return {*offered, *(worker.model for worker in self.statuses(WorkerStatus).values())}

    @property
    def gateways(self) -> dict[str, GatewayStatus]:
        """Those that take new requests."""
        return {name: each for name, each in self.statuses(GatewayStatus).items() if not each.draining}

    @property
    def offer(self) -> GatewayStatus:
        """The models and tokenizers of all gateways, as if they were one."""
        gateways = self.gateways.values()
        models = sorted({model for gateway in gateways for model in gateway.models})
        tokenizers = {}
        for model in models:
            stated = [gateway.tokenizers.get(model, ()) for gateway in gateways if model in gateway.models]
            if all(stated):
                tokenizers[model] = tuple(sorted(set().union(*stated)))
        return GatewayStatus(models=tuple(models), tokenizers=tokenizers)

    @property
    def needs_prefill(self) -> bool:
        leader = self.members.get(self.leader or "")
        return isinstance(leader, SchedulerStatus) and leader.needs_prefill

    def differs_from(self, earlier: "Cluster") -> bool:
        return self.members is not earlier.members or self.other_partitions != earlier.other_partitions

    def has_lost(self, member: str, heard_at: float = 0.0) -> bool:
        """Whether one that was there at `heard_at` belongs to this partition, and is dead."""
        return member not in self.alive and heard_at < self.as_of and partition_of(member) == self.partition

    def workers(self, role: Role, model: str) -> list[WorkerStatus]:
        """Those that take new work."""
        workers = self.statuses(WorkerStatus).values()
        return [each for each in workers if each.role is role and each.model == model and not each.draining]

    def revisions(self, model: str) -> dict[str, list[WorkerStatus]]:
        """The revisions of a model for which a request would be served now, each with its workers."""
        if self.leader not in self.members:
            return {}
        decoders: dict[str, list[WorkerStatus]] = {}
        for status in self.workers(Role.DECODE, model):
            decoders.setdefault(status.revision, []).append(status)
        found = {revision: list(statuses) for revision, statuses in decoders.items()}
        prefilled = set()
        for status in self.workers(Role.PREFILL, model):
            prefilled.add(status.revision)
            if any(map(status.can_hand_off_to, decoders.get(status.revision, ()))):
                found[status.revision].append(status)
        if self.needs_prefill:
            return {revision: statuses for revision, statuses in found.items() if revision in prefilled}
        return found


def have_same_members(views: Sequence[Cluster], earlier: Sequence[Cluster]) -> bool:
    return len(views) == len(earlier) and all(a.members is b.members for a, b in zip(views, earlier, strict=True))


def merge(views: Sequence[Cluster], partitions: int) -> Cluster:
    """All partitions as one, with each process once, under its name. Its leader is that of any partition."""
    if partitions == 1:
        return views[0]
    members: dict[str, MemberStatus] = {}
    for view in views:
        for member, status in view.members.items():
            name = name_of(member)
            if name not in members or members[name].draining:  # a worker may be leaving just one partition
                members[name] = status
    return Cluster(
        leader=next((name_of(view.leader) for view in views if view.leader), None),
        members=members,
        as_of=min(view.as_of for view in views),
        alive=frozenset(name_of(member) for view in views for member in view.alive),
        other_versions={name_of(each): status for view in views for each, status in view.other_versions.items()},
        other_partitions=max(view.other_partitions for view in views),
    )
