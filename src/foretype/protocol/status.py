"""What a process says of itself in its heartbeat."""

import os
import socket
from collections.abc import Container, Iterable
from importlib import metadata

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
UNSTATED_VERSION = Version("0.1", 1)  # its heartbeats have none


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


_CHANGING = dict.fromkeys(
    (
        *("recent", "acceptance", "leads_its_share", "step_s", "token_s", "running", "waiting"),
        *("kv_blocks_in_use", "kv_blocks_cached", "kv_host_blocks_cached", "counters"),
    )
)


class MemberStatus(Struct, kw_only=True):
    """What a process says of itself in every heartbeat."""

    role: Role
    version: Version = UNSTATED_VERSION  # a link fills in this process's
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    draining: bool = False
    metrics: str = ""  # the address of its /metrics
    recent: Recent | None = None
    acceptance: list[Acceptance] = field(default_factory=list)
    keys_problem: str = ""  # why a gateway still uses an earlier version of its keys file
    # The names in a gateway's --model, and the fingerprints of each one's tokenizers. A scheduler repeats those of all
    # gateways, because workers read no status but its own.
    models: tuple[str, ...] = ()
    tokenizers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    needs_prefill: bool = False  # a scheduler that sends everything through prefill
    leads_its_share: bool = False  # a scheduler that leaves further partitions to the others
    # The rest describes a worker.
    model: str = ""
    revision: str = ""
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
    usable_transports: tuple[str, ...] = ("tcp",)  # those of its --transport; every back end has this one
    recycles_kv: bool = False  # a prefill worker that would rather overwrite what it has handed off than take memory
    transports: dict[str, str] = field(default_factory=dict)  # prefill worker: the transport from it
    handoff_problems: dict[str, str] = field(default_factory=dict)  # prefill worker: why its latest hand-off failed
    counters: dict[str, int] = field(default_factory=dict)

    def profile(self) -> "MemberStatus":
        """Without what changes all the time. The others read a status when this has changed."""
        return replace(self, **_CHANGING)

    def has_tokenizer_among(self, fingerprints: Container[str]) -> bool:
        return self.tokenizer in fingerprints or self.canonical_tokenizer in fingerprints

    def can_use(self, worker: "MemberStatus") -> bool:
        """Of a gateway. One that does not state its tokenizers is taken to have the right one."""
        fingerprints = self.tokenizers.get(worker.model)
        return worker.model in self.models and (fingerprints is None or worker.has_tokenizer_among(fingerprints))

    def can_hand_off_to(self, other: "MemberStatus") -> bool:
        """As far as their settings tell. The network, or a wrong cluster secret, may still prevent it."""
        is_alike = self.model == other.model and self.revision == other.revision
        return is_alike and any(name in other.usable_transports for name in self.usable_transports)
