"""The fields of a request's log line that say where its time went, and why its answer was empty or cut."""

from foretype.protocol.ended_requests import LogLine, TimedStage
from foretype.protocol.errors import Fault
from foretype.text.transcript import EndCause, FinishReason
from foretype_gateway.dispatch.choice import Choice
from foretype_gateway.dispatch.stage_clock import StageClock
from foretype_gateway.response.completion import Completion

_FIELDS = {stage: f"{stage}_ms" for stage in TimedStage}
_NO_TIMES: LogLine = dict.fromkeys(_FIELDS.values(), 0.0)
_NATURAL_ENDS = (None, EndCause.END_OF_TEXT, EndCause.STOP)


def stage_fields(seconds: dict[TimedStage, float], total_s: float) -> LogLine:
    """They add up to `ms`, as the gateway has whatever the other stages leave, their rounding included."""
    fields = _NO_TIMES.copy()
    total = left = round(10_000 * total_s)  # in tenths of a millisecond
    slowest, longest = TimedStage.GATEWAY, 0
    for stage, spent_s in seconds.items():
        if stage is not TimedStage.GATEWAY:
            spent = min(int(10_000 * spent_s), left)
            fields[_FIELDS[stage]] = spent / 10
            left -= spent
            if spent > longest:
                slowest, longest = stage, spent
    fields["gateway_ms"] = left / 10
    fields["slowest_stage"] = slowest if longest > left else TimedStage.GATEWAY
    fields["ms"] = total / 10
    return fields


def slowest_choice(completion: Completion, now: float) -> tuple[Choice, float]:
    """The one that its client waited for, and when its answer was complete."""
    slowest, latest = completion.choices[0], 0.0
    for choice in completion.choices:
        ended_with_a_token = choice.finish not in (None, FinishReason.CANCELLED) and not choice.was_ended_for_time
        ended_at = choice.times.last_token if ended_with_a_token else now
        if ended_at > latest:
            slowest, latest = choice, ended_at
    return slowest, latest or now


def route_fields(clock: StageClock) -> LogLine:
    """The workers that it was placed on, and what went wrong on its way."""
    fields: LogLine = {}
    if placed := clock.placed:
        if placed.prefill_worker:
            fields["prefill_worker"] = placed.prefill_worker
        fields["decode_worker"] = placed.decode_worker
        if placed.waited_for:
            fields["waited_for"] = placed.waited_for
    if clock.handoff_failed:
        fields["handoff_failed"] = True
    if clock.lost_cause:
        fields["lost_attempts"], fields["lost_cause"] = clock.lost_attempts, clock.lost_cause
        if clock.lost_workers:
            fields["lost_workers"] = ",".join(clock.lost_workers)
    return fields


def why_empty(completion: Completion | None, outcome: str) -> str:
    """Nothing if any choice has text."""
    if completion and completion.has_given_text:
        return ""
    if completion is None or outcome != "ok":
        return _interruption(outcome)
    choice = completion.choices[0]
    if choice.request.ranked:
        return "no_entry"
    if not choice.request.ending.max_tokens:
        return "warm_up"
    return choice.transcript.cause or EndCause.STOP


def why_cut(completion: Completion, outcome: str) -> str:
    """What the prompt lost, and then what ended an answer with text before its natural end, joined by commas."""
    reasons: list[str] = []
    cut_tokens = completion.prepared.timing.cut_tokens
    if cut_tokens:
        reasons.append("excerpt")
    for choice in completion.first_choices:
        if choice.omitted_tokens > cut_tokens:
            reasons.append("trimmed_prompt")
            break
    has_given_text = completion.has_given_text
    for choice, length in zip(completion.choices, completion.lengths, strict=True):
        if length and has_given_text and not choice.request.ranked:  # a list's entries are meant to be short
            is_interrupted = choice.finish in (None, FinishReason.CANCELLED)
            reason = _interruption(outcome) if is_interrupted else choice.transcript.cause
            if reason and reason not in _NATURAL_ENDS and reason not in reasons:
                reasons.append(reason)
    return ",".join(reasons)


def _interruption(outcome: str) -> str:
    if outcome in ("cancelled", Fault.CANCELLED_BY_OPERATOR):
        return "cancelled"
    return "deadline" if outcome == Fault.DEADLINE else "error"
