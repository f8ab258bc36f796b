"""The gateway's Prometheus metrics. No label takes a value from a request."""

import time
from collections import deque
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from cachetools.func import ttl_cache
from prometheus_client import Counter, Gauge, Histogram

from foretype.protocol.status import Recent
from foretype.telemetry.metrics import SECONDS

_RECENT_S = 10.0
_MOST_RECENT = 2048

REQUESTS = Counter(
    "foretype_requests", "Requests by outcome: ok, cancelled, or an error's code.", ["protocol", "outcome"]
)
OPEN_REQUESTS = Gauge("foretype_open_requests", "Requests that this gateway holds open.")
OPEN_DOCUMENTS = Gauge("foretype_open_documents", "Documents that editing streams hold open on this gateway.")
DOCUMENT_BYTES = Gauge("foretype_document_bytes", "The memory that they take.")
KEYS_STALE = Gauge("foretype_keys_stale", "1 while the keys file has a mistake, and earlier keys stay in force.")
ATTEMPTS_LOST = Counter("foretype_attempts_lost", "Attempts that had to be submitted again.", ["cause"])
HANDOVERS_FAILED = Counter(
    "foretype_editor_handovers_failed", "Editors that could not be fetched from other gateways.", ["cause"]
)
_LABELS = ["model", "priority"]
LATENCY = Histogram("foretype_request_seconds", "Arrival to last token.", _LABELS, buckets=SECONDS)
FIRST_TOKEN = Histogram("foretype_first_token_seconds", "Arrival to first token.", _LABELS, buckets=SECONDS)
BETWEEN_TOKENS = Histogram(
    "foretype_between_tokens_seconds", "An answer's mean time a token.", _LABELS, buckets=SECONDS
)
TOKENS = Counter(
    "foretype_tokens",
    "Tokens: prompt, cached, omitted, cut_for_time, repeated, completion or background.",
    ["model", "kind"],
)
TIMED = Counter(
    "foretype_timed_requests",
    "Requests with a time to aim for. The window is whole or cut; the answer is in_time, ended for time, late or none.",
    ["model", "window", "answer"],
)
TYPED_THROUGH = Counter("foretype_typed_through", "Requests answered with no forward pass.", ["model"])
_ACCEPTANCE = ["model", "revision", "tenant", "source"]
SUGGESTIONS = Counter("foretype_suggestions", "Suggestions shown, accepted or dismissed.", [*_ACCEPTANCE, "outcome"])
ACCEPTED_CHARACTERS = Counter("foretype_accepted_characters", "Characters of suggestions accepted.", _ACCEPTANCE)

_Metric = TypeVar("_Metric", Counter, Histogram)


def _series(metric: _Metric, *labels: str) -> _Metric:
    return metric.labels(*labels)


if TYPE_CHECKING:  # the cache would hide the types
    series = _series
else:
    series = cache(_series)  # `labels` takes longer than counting does. Only for series that are never removed.

# Of the latest answers: when each ended on the monotonic clock, and the seconds to its first token and to its last.
_recent: deque[tuple[float, float, float]] = deque(maxlen=_MOST_RECENT)


def note_recent(ended: float, first_token_s: float, total_s: float) -> None:
    _recent.append((ended, first_token_s, total_s))


@ttl_cache(maxsize=1, ttl=1)  # it sorts thousands of numbers, and every heartbeat asks
def recent() -> Recent | None:
    """The rate and latencies of the last seconds, for `foretype status`."""
    now = time.monotonic()
    while _recent and _recent[0][0] < now - _RECENT_S:
        _recent.popleft()
    if not _recent:
        return None
    window_s = now - _recent[0][0] if len(_recent) == _MOST_RECENT else _RECENT_S
    _, first_tokens, totals = map(sorted, zip(*_recent, strict=True))
    return Recent(
        requests_per_s=round(len(_recent) / window_s, 1),
        first_token_p50_ms=_quantile_ms(first_tokens, 0.5),
        total_p50_ms=_quantile_ms(totals, 0.5),
        total_p95_ms=_quantile_ms(totals, 0.95),
    )


def _quantile_ms(sorted_seconds: list[float], quantile: float) -> float:
    return round(1000 * sorted_seconds[int(quantile * len(sorted_seconds))], 1)
