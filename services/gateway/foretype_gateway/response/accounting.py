"""What is recorded of a completion that has ended: its latencies and its token counts."""

import time

from msgspec.structs import asdict

from foretype.telemetry.tracing import Attributes
from foretype_gateway import metrics
from foretype_gateway.metrics import series
from foretype_gateway.response.completion import Completion, Usage
from foretype_gateway.usage import KeyUsage


def count(completion: Completion, key_usage: KeyUsage) -> None:
    usage = completion.usage()
    key_usage.count_tokens(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
    if completion.prepared.timing.within_s:
        window = "cut" if completion.prepared.timing.cut_tokens else "whole"
        series(metrics.TIMED, completion.model, window, _punctuality(completion)).inc()
    if completion.choices[0].times.first_token:
        _observe_latency(completion)
        _count_tokens(completion, usage)


def log_fields(completion: Completion) -> Attributes:
    """Each prompt token counts as one of computed, cached, typed through and cancelled."""
    computed = cached = typed_through = cancelled = 0
    for choice in completion.first_choices:
        if not choice.times.first_token:
            cancelled += choice.prompt_tokens
        elif choice.attempt is None or choice.cached_tokens is None:
            typed_through += choice.prompt_tokens
        else:
            cached += choice.cached_tokens
            computed += choice.prompt_tokens - choice.cached_tokens
    fields: Attributes = asdict(completion.usage()) | {
        "revision": completion.revision_id,
        "computed_tokens": computed,
        "cached_tokens": cached,
        "typed_through_tokens": typed_through,
        "cancelled_tokens": cancelled,
    }
    if completion.request.ranked:
        fields["ranked"] = True
    if within_s := completion.prepared.timing.within_s:
        fields |= {"answer_within_ms": round(1000 * within_s), "answer": _punctuality(completion)}
    return fields


def _punctuality(completion: Completion) -> str:
    if time.monotonic() - completion.prepared.admitted.arrived > completion.prepared.timing.within_s:
        return "late"
    if not completion.is_over or completion.was_superseded:
        return "none"
    return "ended" if any(choice.was_ended_for_time for choice in completion.choices) else "in_time"


def _observe_latency(completion: Completion) -> None:
    admitted, choice = completion.prepared.admitted, completion.choices[0]
    labels = completion.model, admitted.priority.label
    first_s = choice.times.first_token - admitted.arrived
    last_s = choice.times.last_token - admitted.arrived
    series(metrics.FIRST_TOKEN, *labels).observe(first_s)
    if completion.is_over:
        series(metrics.LATENCY, *labels).observe(last_s)
        metrics.note_recent(choice.times.last_token, first_s, last_s)
    if last_s > first_s:
        gaps = max(len(choice.tokens) - 1, 1)
        series(metrics.BETWEEN_TOKENS, *labels).observe((last_s - first_s) / gaps)


def _count_tokens(completion: Completion, usage: Usage) -> None:
    model = completion.model
    series(metrics.TOKENS, model, "completion").inc(usage.completion_tokens)
    if completion.prepared.is_repeat:
        # A repeat finds its prompt cached by the original. Counting that would overstate reuse between keystrokes.
        series(metrics.TOKENS, model, "repeated").inc(usage.prompt_tokens)
        return
    series(metrics.TOKENS, model, "prompt").inc(usage.prompt_tokens)
    series(metrics.TOKENS, model, "cached").inc(usage.cached_tokens)
    series(metrics.TOKENS, model, "omitted").inc(usage.omitted_tokens)
    if completion.prepared.timing.within_s:
        series(metrics.TOKENS, model, "cut_for_time").inc(usage.cut_for_time_tokens)
    if not any(choice.attempt for choice in completion.choices):
        series(metrics.TYPED_THROUGH, model).inc()
