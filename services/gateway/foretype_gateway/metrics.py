"""The gateway's Prometheus metrics. No label takes a value from a request."""

import time
from collections import deque

from prometheus_client import Counter, Gauge, Histogram

from foretype.protocol.messages import Priority, Recent
from foretype.telemetry.metrics import SECONDS
from foretype_gateway.completion import Completion

_RECENT_S = 10.0
_MOST_RECENT = 2048

REQUESTS = Counter(
    "foretype_requests", "Requests by outcome: ok, cancelled, or an error's code.", ["protocol", "outcome"]
)
OPEN_REQUESTS = Gauge("foretype_open_requests", "Requests that this gateway holds open.")
KEYS_STALE = Gauge("foretype_keys_stale", "1 while the keys file has a mistake, and earlier keys stay in force.")
ATTEMPTS_LOST = Counter("foretype_attempts_lost", "Attempts that had to be submitted again.", ["cause"])
_LABELS = ["model", "priority"]
_LATENCY = Histogram("foretype_request_seconds", "Arrival to last token.", _LABELS, buckets=SECONDS)
_FIRST_TOKEN = Histogram("foretype_first_token_seconds", "Arrival to first token.", _LABELS, buckets=SECONDS)
_BETWEEN = Histogram("foretype_between_tokens_seconds", "An answer's mean time a token.", _LABELS, buckets=SECONDS)
_TOKENS = Counter("foretype_tokens", "Tokens: prompt, cached, omitted, repeated or completion.", ["model", "kind"])
_TYPED_THROUGH = Counter("foretype_typed_through", "Requests answered with no forward pass.", ["model"])

_recent: deque[tuple[float, float, float]] = deque(maxlen=_MOST_RECENT)  # ended at, to first token, to last


def observe(completion: Completion, priority: Priority) -> None:
    if not completion.choices or not completion.choices[0].stages.first_token:
        return
    model, stages, usage = completion.model, completion.choices[0].stages, completion.usage()
    first_s, last_s = stages.first_token - completion.began, stages.last_token - completion.began
    _FIRST_TOKEN.labels(model, priority.label).observe(first_s)
    if completion.is_over:
        _LATENCY.labels(model, priority.label).observe(last_s)
        _recent.append((stages.last_token, first_s, last_s))
    if last_s > first_s:
        _BETWEEN.labels(model, priority.label).observe(
            (last_s - first_s) / max(len(completion.choices[0].tokens) - 1, 1)
        )
    _TOKENS.labels(model, "completion").inc(usage.completion_tokens)
    if completion.choices[0].request.repeat:  # it finds its twin's work cached, which is no reuse between keystrokes
        _TOKENS.labels(model, "repeated").inc(usage.prompt_tokens)
        return
    _TOKENS.labels(model, "prompt").inc(usage.prompt_tokens)
    _TOKENS.labels(model, "cached").inc(usage.cached_tokens)
    _TOKENS.labels(model, "omitted").inc(usage.omitted_tokens)
    if not any(choice.record.attempts for choice in completion.choices):
        _TYPED_THROUGH.labels(model).inc()


def recent() -> Recent | None:
    """For `foretype status`."""
    now = time.monotonic()
    while _recent and _recent[0][0] < now - _RECENT_S:
        _recent.popleft()
    if not _recent:
        return None
    window_s = now - _recent[0][0] if len(_recent) == _MOST_RECENT else _RECENT_S
    firsts, lasts = (sorted(each[column] for each in _recent) for column in (1, 2))
    middle, high = len(_recent) // 2, int(0.95 * len(_recent))
    milliseconds = (round(1000 * seconds, 1) for seconds in (firsts[middle], lasts[middle], lasts[high]))
    return Recent(round(len(_recent) / window_s, 1), *milliseconds)
