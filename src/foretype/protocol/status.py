"""What a process says of itself in its heartbeat."""

import os
import socket
from collections.abc import Container, Iterable
from importlib import metadata
from typing import ClassVar, Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from foretype.protocol.messages import PROTOCOL
from foretype.protocol.names import Role


class Version(Struct, frozen=True):
    release: str
    protocol: int

    def __str__(self) -> str:
        return f"{self.release} (protocol {self.protocol})"

    def mixes_with(self, other: "Version") -> bool:
        return self.protocol == other.protocol


THIS_VERSION = Version(metadata.version("foretype"), PROTOCOL)


class Recent(Struct):
    """A gateway's answers of the last seconds."""

    requests_per_s: float
    first_token_p50_ms: float
    total_p50_ms: float
    total_p95_ms: float


class Acceptance(Struct, array_like=True):
    """A gateway's counts of suggestions since its start."""

    model: str
    revision: str
    tenant: str
    source: str  # "reported" or "inferred"
    shown: int = 0
    accepted: int = 0
    dismissed: int = 0
    characters: int = 0  # accepted


def total_acceptance(rows: Iterable[Acceptance]) -> list[Acceptance]:
    """Adds up the rows that have the same labels."""
    totals: dict[tuple[str, str, str, str], Acceptance] = {}
    for row in rows:
        labels = row.model, row.revision, row.tenant, row.source
        total = totals.setdefault(labels, Acceptance(*labels))
        total.shown += row.shown
        total.accepted += row.accepted
        total.dismissed += row.dismissed
        total.characters += row.characters
    return list(totals.values())


class _Status(Struct, kw_only=True, tag_field="role"):
    role: ClassVar[Role]
    _volatile_fields: ClassVar[tuple[str, ...]]

    version: Version = THIS_VERSION
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    draining: bool = False
    metrics: str = ""  # the address of its /metrics

    def without_volatile_fields(self) -> Self:
        """For comparison only. The other members read a status again when this part of it has changed."""
        return replace(self, **dict.fromkeys(self._volatile_fields))


class OfferingStatus(_Status, kw_only=True):
    """The status of a process that states which models clients can ask for."""

    models: tuple[str, ...] = ()  # the names in --model
    tokenizers: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by model: their fingerprints

    def can_use(self, worker: "WorkerStatus") -> bool:
        """If no tokenizer is stated for the worker's model, any is taken to be right."""
        fingerprints = self.tokenizers.get(worker.model)
        return worker.model in self.models and (fingerprints is None or worker.has_tokenizer_among(fingerprints))


class GatewayStatus(OfferingStatus, kw_only=True, tag=Role.GATEWAY.value):
    role = Role.GATEWAY
    _volatile_fields = ("running", "recent", "acceptance")

    running: int = 0
    recent: Recent | None = None
    acceptance: list[Acceptance] = field(default_factory=list)
    keys_problem: str = ""  # why it still uses an earlier version of its keys file
    blocked_problem: str = ""  # and of its blocked words

    @property
    def open_requests(self) -> int:
        return self.running


class SchedulerStatus(OfferingStatus, kw_only=True, tag=Role.SCHEDULER.value):
    """It repeats the models and tokenizers of all gateways, because workers read no status but their leader's."""

    role = Role.SCHEDULER
    _volatile_fields = ("waiting", "leads_its_share")

    waiting: int = 0
    needs_prefill: bool = False  # it sends everything through prefill
    gives_estimates: bool = False  # in a rolling upgrade, a gateway must not wait for one that does not
    leads_its_share: bool = False  # it leaves further partitions to the other schedulers

    @property
    def open_requests(self) -> int:
        return self.waiting


class WorkerStatus(_Status, kw_only=True):
    """What prefill and decode workers have in common."""

    _volatile_fields = (
        *("step_s", "token_s", "running", "waiting"),
        *("kv_blocks_in_use", "kv_blocks_cached", "kv_host_blocks_cached", "counters"),
    )

    model: str
    revision: str
    source: str = ""  # of its weights: a hub name with its commit, a folder or a file. Only for operators to see.
    adapter: str = ""  # the same, of an adapter that is merged into them
    tokenizer: str = ""  # its file's fingerprint
    canonical_tokenizer: str = ""  # the same for all files that give the same tokens
    backend: str = ""
    context: int = 0
    max_running: int = 0
    step_tokens: int = 0
    stages: int = 1  # of its pipeline, each of which takes a step of its own
    step_s: float = 0.0  # a step of one token
    token_s: float = 0.0  # each token of a large step
    running: int = 0
    waiting: int = 0
    kv_blocks: int = 0
    kv_blocks_in_use: int = 0
    kv_blocks_cached: int = 0
    kv_host_blocks: int = 0  # the size of its second tier, which holds what the pool has evicted
    kv_host_blocks_cached: int = 0
    # For a hybrid model: the blocks of each running request's state, and those of all saved states in both tiers.
    # The latter is rounded, since the scheduler reads a status again whenever it changes.
    working_state_blocks: int = 0
    kv_blocks_in_states: int = 0
    kv_idle_s: float = 0.0  # it drops KV that is unused for this long; 0 for never
    usable_transports: tuple[str, ...] = ("tcp",)  # those of its --transport; every back end has this one
    counters: dict[str, int] = field(default_factory=dict)

    @property
    def open_requests(self) -> int:
        return self.running + self.waiting

    def has_tokenizer_among(self, fingerprints: Container[str]) -> bool:
        return self.tokenizer in fingerprints or self.canonical_tokenizer in fingerprints

    def can_hand_off_to(self, other: "WorkerStatus") -> bool:
        """As far as their settings tell. The network, or a wrong cluster secret, may still prevent it."""
        is_alike = self.model == other.model and self.revision == other.revision
        return is_alike and any(name in other.usable_transports for name in self.usable_transports)


class PrefillStatus(WorkerStatus, kw_only=True, tag=Role.PREFILL.value):
    role = Role.PREFILL

    recycles_kv: bool = False  # it would rather overwrite what it has handed off than take more memory


class DecodeStatus(WorkerStatus, kw_only=True, tag=Role.DECODE.value):
    role = Role.DECODE

    transports: dict[str, str] = field(default_factory=dict)  # by prefill worker: the transport from it
    handoff_problems: dict[str, str] = field(default_factory=dict)  # by prefill worker: why its latest hand-off failed
    phrases: dict[str, int] = field(default_factory=dict)  # how many each of its lists has
    phrases_problems: dict[str, str] = field(default_factory=dict)  # why it still uses an earlier version of a list


MemberStatus = GatewayStatus | SchedulerStatus | PrefillStatus | DecodeStatus
WORKER_STATUS_TYPES: dict[Role, type[PrefillStatus | DecodeStatus]] = {
    Role.PREFILL: PrefillStatus,
    Role.DECODE: DecodeStatus,
}


class ForeignStatus(Struct):
    """All that is read from a process of another protocol. Every protocol must keep these two fields."""

    role: str
    version: Version


_decode_foreign = msgspec.json.Decoder(ForeignStatus).decode
_decode_member = msgspec.json.Decoder(MemberStatus).decode


def decode_status(heartbeat: bytes) -> MemberStatus | ForeignStatus:
    foreign = _decode_foreign(heartbeat)
    status: MemberStatus | ForeignStatus = (
        _decode_member(heartbeat) if foreign.version.mixes_with(THIS_VERSION) else foreign
    )
    return status
