"""How an operator picks out open requests, and what is shown of each. None of it is a user's text."""

from enum import StrEnum

from msgspec import Struct


class Selection(Struct, frozen=True, omit_defaults=True):
    """The requests that match all that is set."""

    ids: frozenset[str] = frozenset()  # ours, or clients' own
    key: str | None = None
    tenant: str | None = None
    priority: str | None = None

    def matches(self, request_id: str, client_request_id: str, tenant: str, key: str, priority: str) -> bool:
        return (
            (not self.ids or request_id in self.ids or (client_request_id or None) in self.ids)
            and self.key in (None, key)
            and self.tenant in (None, tenant)
            and self.priority in (None, priority)
        )


class Stage(StrEnum):
    WAITING = "waiting"  # in its gateway: it is being read or tokenized, or its model has no worker or scheduler
    QUEUED = "queued"
    PREFILL = "prefill"  # on a worker of either kind, with no token yet
    DECODE = "decode"
    SENDING = "sending"  # its answer is complete, and its client has not taken all of it
    EDITING = "editing"  # an editing stream. Each of its suggestions is a request of its own.


class RequestSummary(Struct):
    id: str
    client_request_id: str
    tenant: str
    key: str
    peer: str
    model: str
    priority: str
    age_s: float
    stage: Stage
    worker: str
    gateway: str
