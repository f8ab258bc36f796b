"""The gateway's Prometheus metrics. No label takes a value from a request."""

from prometheus_client import Counter, Histogram

from foretype.messages import Priority
from foretype_gateway.completion import Completion

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.375, 0.5, 1, 2.5, 5, 10, 30, 120)

REQUESTS = Counter(
    "foretype_requests", "Requests by outcome: ok, cancelled, or an error's code.", ["protocol", "outcome"]
)
ATTEMPTS_LOST = Counter("foretype_attempts_lost", "Attempts that had to be submitted again.", ["cause"])
_LATENCY = Histogram("foretype_request_seconds", "Arrival to last token.", ["model", "priority"], buckets=_SECONDS)
_FIRST_TOKEN = Histogram(
    "foretype_first_token_seconds", "Arrival to first token.", ["model", "priority"], buckets=_SECONDS
)
_TOKENS = Counter("foretype_tokens", "Tokens in usage: prompt, cached or completion.", ["model", "kind"])
_TYPED_THROUGH = Counter("foretype_typed_through", "Requests answered with no forward pass.", ["model"])


def observe(completion: Completion, priority: Priority) -> None:
    if not completion.choices or not completion.choices[0].stages.first_token:
        return
    model, stages, usage = completion.model, completion.choices[0].stages, completion.usage()
    _FIRST_TOKEN.labels(model, priority.label).observe(stages.first_token - completion.began)
    if completion.is_over:
        _LATENCY.labels(model, priority.label).observe(stages.last_token - completion.began)
    _TOKENS.labels(model, "prompt").inc(usage.prompt_tokens)
    _TOKENS.labels(model, "cached").inc(usage.cached_tokens)
    _TOKENS.labels(model, "completion").inc(usage.completion_tokens)
    if not any(choice.record.attempts for choice in completion.choices):
        _TYPED_THROUGH.labels(model).inc()
