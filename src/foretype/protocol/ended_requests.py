"""What `foretype why` reads of a request's log line. None of it is a user's text."""

from enum import StrEnum

from msgspec import Struct

SLOW_MS = 200  # the latency objective of the alert ForetypeSlowAnswers
MAX_LISTED = 1000  # in one answer of a gateway

LogLine = dict[str, str | int | float | bool]


class TimedStage(StrEnum):
    """A request is in one of these at a time. Its line has a field for each, such as `queue_ms`."""

    GATEWAY = "gateway"  # parsing, limits, tokenizing and choosing an excerpt
    QUEUE = "queue"
    PREFILL = "prefill"  # from its placement to a worker's first output
    HANDOFF = "handoff"  # the pull of its KV, and computing the prompt again if that fails
    DECODE = "decode"
    LOST = "lost"  # from its last progress before a loss to its next token, or with nothing to serve it
    CLIENT = "client"  # receiving an HTTP body, and sending what is left after the last token


class EndedRequest(Struct, frozen=True, kw_only=True):
    """A line leaves out what does not apply to its request. Lines from before 0.3.0 have no stages."""

    time: str
    request_id: str
    client_request_id: str = ""
    tenant: str
    key: str
    priority: str = ""
    outcome: str
    cause: str = ""
    ms: float = 0  # a call that was refused before it became a request has no time
    slowest_stage: TimedStage | None = None
    gateway_ms: float = 0
    queue_ms: float = 0
    prefill_ms: float = 0
    handoff_ms: float = 0
    decode_ms: float = 0
    lost_ms: float = 0
    client_ms: float = 0
    prefill_worker: str = ""
    decode_worker: str = ""
    waited_for: str = ""
    handoff_failed: bool = False
    lost_attempts: int = 0
    lost_cause: str = ""
    lost_workers: str = ""
    ranked: bool = False
    computed_tokens: int = 0
    cached_tokens: int = 0
    typed_through_tokens: int = 0
    cancelled_tokens: int = 0
    completion_tokens: int = 0
    answer_within_ms: int = 0
    deadline_ms: int = 0
    empty: str = ""
    cut: str = ""
    late: str = ""

    def stage_ms(self, stage: TimedStage) -> float:
        return float(getattr(self, f"{stage}_ms"))
