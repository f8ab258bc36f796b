"""What is written down of a call: a completion's outcome, log line and span, and the refusal of any other."""

import asyncio
import logging
import time

from foretype.keys.file import ApiKey
from foretype.protocol.errors import Fault, RequestError
from foretype.telemetry.logs import fields
from foretype.telemetry.tracing import Attributes, start_root_span
from foretype_gateway import metrics
from foretype_gateway.access.call import Call
from foretype_gateway.open_calls import OpenCall
from foretype_gateway.response import accounting
from foretype_gateway.usage import UsageMetrics

log = logging.getLogger("foretype.gateway")

CLIENT_GONE = (ConnectionError, TimeoutError)  # it has hung up, or has stopped reading

# A client's deadline is a little earlier than ours: gRPC sends it as a duration, rounded up, which then has to travel.
_DEADLINE_SLACK_S = 0.01
_DEADLINE_SLACK_SHARE = 0.02


class RequestRecord:
    """Of one completion, from before its key is known."""

    def __init__(self, call: Call, usage: UsageMetrics) -> None:
        self._call = call
        self._usage = usage
        self._began = time.monotonic()
        self._span = start_root_span("complete", call.headers)
        self.traceparent = self._span.traceparent if self._span else ""

    def write(self, key: ApiKey | None, open_call: OpenCall | None, error: BaseException | None) -> None:
        """`error` is what ended the request, if it did not end well."""
        elapsed_s = time.monotonic() - self._began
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
        if not (self._span or log.isEnabledFor(logging.INFO)):
            return

        values = _call_fields(self._call, key)
        if open_call and open_call.admitted:
            values["model"], values["priority"] = open_call.admitted.model.name, open_call.admitted.priority.label
        if completion:
            values |= accounting.log_fields(completion)
        if cause:
            values["cause"] = cause
        values["outcome"] = outcome
        if self._span:
            self._span.end(values, failed=outcome not in ("ok", "cancelled"))
        log.info("request", extra=fields(**values, ms=round(1000 * elapsed_s, 1)))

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


def log_refusal(call: Call, key: ApiKey | None, method: str, error: RequestError) -> None:
    """For a call that is not a completion, or that is refused before it is known to be one."""
    values = _call_fields(call, key)
    log.info("refused", extra=fields(**values, method=method, outcome=error.fault.value, cause=str(error)))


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
