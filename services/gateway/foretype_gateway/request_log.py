"""What is written down of a call: a completion's outcome, log line and span, and the refusal of any other."""

import asyncio
import logging
import time

from foretype.keys.file import ApiKey
from foretype.protocol.ended_requests import LogLine, TimedStage
from foretype.protocol.errors import Fault, RequestError
from foretype.telemetry.logs import fields
from foretype.telemetry.tracing import Attributes, start_root_span
from foretype.text.unicode import fix_surrogates
from foretype_gateway import metrics
from foretype_gateway.access.call import Call
from foretype_gateway.dispatch.retries import LossCause
from foretype_gateway.open_calls import OpenCall
from foretype_gateway.response import accounting, explanation
from foretype_gateway.response.recent import RecentRequests
from foretype_gateway.usage import UsageMetrics

log = logging.getLogger("foretype.gateway")

CLIENT_GONE = (ConnectionError, TimeoutError)  # it has hung up, or has stopped reading

# A client's deadline is a little earlier than ours: gRPC sends it as a duration, rounded up, which then has to travel.
_DEADLINE_SLACK_S = 0.01
_DEADLINE_SLACK_SHARE = 0.02
_LONGEST_CAUSE = 1000  # characters


class RequestRecord:
    """Of one completion, from before its key is known."""

    def __init__(self, call: Call, usage: UsageMetrics, recent: RecentRequests) -> None:
        self._call = call
        self._usage = usage
        self._recent = recent
        self._began = time.monotonic()
        self._span = start_root_span("complete", call.headers)
        self.traceparent = self._span.traceparent if self._span else ""

    def write(self, key: ApiKey | None, open_call: OpenCall | None, error: BaseException | None) -> None:
        """`error` is what ended the request, if it did not end well."""
        now = time.monotonic()
        if open_call and open_call.arrived:  # gRPC has read a message before its handler starts
            self._began = min(self._began, open_call.arrived)
        elapsed_s = now - self._began
        completion = open_call.completion if open_call else None
        outcome, cause = self._outcome_and_cause(error, elapsed_s)
        if error is None and completion and completion.was_superseded:
            outcome = "cancelled"
        metrics.series(metrics.REQUESTS, self._call.protocol, outcome).inc()
        if key:
            key_usage = self._usage.of(key)
            key_usage.count_request(outcome)
            if completion:
                accounting.count(completion, key_usage)

        values = _call_fields(self._call, key)
        if open_call and open_call.admitted:
            values["model"], values["priority"] = open_call.admitted.model.name, open_call.admitted.priority.label
        if completion:
            values |= accounting.log_fields(completion)
        if cause:
            values["cause"] = fix_surrogates(cause[:_LONGEST_CAUSE])
        values["outcome"] = outcome
        if empty := explanation.why_empty(completion, outcome):
            values["empty"] = empty
        if completion and (cut := explanation.why_cut(completion, outcome)):
            values["cut"] = cut
        deadline = open_call.admitted.deadline if open_call and open_call.admitted else None
        if deadline:
            values["deadline_ms"] = round(deadline.allowed_ms)
        if outcome == Fault.DEADLINE or (deadline and now > deadline.at):
            values["late"] = "deadline"
        elif values.get("answer") == "late":
            values["late"] = "answer_within_ms"
        values |= self._time_fields(open_call, now)

        self._recent.add(values, time.time())
        if self._span:
            self._span.end(values, failed=outcome not in ("ok", "cancelled"))
        if log.isEnabledFor(logging.INFO):
            log.info("request", extra=fields(**values))

    def _time_fields(self, open_call: OpenCall | None, now: float) -> LogLine:
        """Where its time went, and on which workers."""
        total_s = now - self._began
        if open_call is None:
            return explanation.stage_fields({}, total_s)
        if not open_call.arrived:  # it ended before its body was parsed, and only over HTTP is that waited for
            return explanation.stage_fields(
                {TimedStage.CLIENT: total_s} if self._call.protocol == "http" else {}, total_s
            )
        values: LogLine = {}
        seconds: dict[TimedStage, float] = {}
        answered_at = now
        if open_call.completion:
            choice, answered_at = explanation.slowest_choice(open_call.completion, now)
            values, seconds = explanation.route_fields(choice.clock), choice.clock.read(answered_at)
        seconds[TimedStage.CLIENT] = (open_call.arrived - self._began) + (now - answered_at)
        if open_call.unserved_s:
            seconds[TimedStage.LOST] = seconds.get(TimedStage.LOST, 0) + open_call.unserved_s
            values.setdefault("lost_cause", LossCause.UNSERVED)
        return values | explanation.stage_fields(seconds, total_s)

    def _outcome_and_cause(self, error: BaseException | None, elapsed_s: float) -> tuple[str, str]:
        if error is None:
            return "ok", ""
        if isinstance(error, RequestError):
            return error.fault.value, str(error)
        timeout_s = self._call.timeout_s
        if timeout_s is not None and elapsed_s >= timeout_s * (1 - _DEADLINE_SLACK_SHARE) - _DEADLINE_SLACK_S:
            return Fault.DEADLINE.value, "the call's deadline passed"
        return "cancelled", ""


def for_client(call: Call, error: BaseException) -> BaseException:
    """An unexpected exception becomes a RequestError, so that its text reaches the log and not the client."""
    if isinstance(error, (RequestError, asyncio.CancelledError, *CLIENT_GONE)) or not isinstance(error, Exception):
        return error
    log.error("a request failed", exc_info=error, extra=fields(request_id=call.id))
    return RequestError(Fault.INTERNAL, f"internal error; the gateway's log has it under {call.id}")


def log_refusal(call: Call, key: ApiKey | None, method: str, error: RequestError) -> LogLine:
    """For a call that is not a completion, or that is refused before it is known to be one."""
    cause = fix_surrogates(str(error)[:_LONGEST_CAUSE])
    values = _call_fields(call, key) | {"method": method, "outcome": error.fault.value, "cause": cause}
    log.info("refused", extra=fields(**values))
    return values


def log_opened_document(call: Call, key: ApiKey) -> None:
    log.info("opened a document", extra=fields(**_call_fields(call, key)))


def _call_fields(call: Call, key: ApiKey | None) -> Attributes:
    values: Attributes = {
        "request_id": call.id,
        "protocol": call.protocol,
        "tenant": key.tenant if key else "",
        "key": key.name if key else "",
        "peer": call.peer,
    }
    # These two are whatever the client says.
    if client_request_id := call.client_request_id:
        values["client_request_id"] = client_request_id
    if forwarded_for := call.forwarded_for:
        values["forwarded_for"] = forwarded_for
    return values
