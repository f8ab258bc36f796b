"""Gives each request, on either protocol, a span, and counts and logs its outcome."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from foretype.protocol.errors import Fault, RequestError
from foretype.telemetry.logs import fields
from foretype.telemetry.tracing import RootSpan, root_span
from foretype_gateway import metrics
from foretype_gateway.access.call import Call
from foretype_gateway.usage import UsageMetrics

log = logging.getLogger("foretype.gateway")


@contextmanager
def logged_request(call: Call, usage: UsageMetrics) -> Iterator[RootSpan]:
    """Yields the request's span, whose attributes become the fields of its log line."""
    began = time.monotonic()
    call.is_logged = True
    outcome = "ok"
    with root_span("complete", str(call.headers.get("traceparent", ""))) as span:
        try:
            with hiding_faults(call):
                yield span
            outcome = str(span.attributes.get("outcome", outcome))
        except RequestError as error:
            outcome = error.fault.value
            span.attributes["cause"] = str(error)
            raise
        except (asyncio.CancelledError, ConnectionError, TimeoutError):  # the client left, or stopped reading
            outcome = "cancelled"
            if time.monotonic() >= call.expires_at:
                outcome = Fault.DEADLINE.value
                span.attributes["cause"] = "the call's deadline passed"
            raise
        finally:
            metrics.REQUESTS.labels(call.protocol, outcome).inc()
            if call.key:
                usage.of(call.key).count_request(outcome)
            span.failed = outcome not in ("ok", "cancelled")
            span.attributes = call.log_fields() | span.attributes | {"outcome": outcome}
            elapsed_ms = round(1000 * (time.monotonic() - began), 1)
            log.info("request", extra=fields(**span.attributes, ms=elapsed_ms))


@contextmanager
def hiding_faults(call: Call) -> Iterator[None]:
    """An unexpected exception becomes a RequestError, so that its text reaches the log and not the client."""
    try:
        yield
    except (RequestError, ConnectionError, TimeoutError):
        raise
    except Exception:
        log.exception("a request failed", extra=fields(request_id=call.id))
        raise RequestError(Fault.INTERNAL, f"internal error; the gateway's log has it under {call.id}") from None


def log_refusal(call: Call, method: str, error: RequestError) -> None:
    """For a call that is not a completion, or that is refused before it is known to be one."""
    log.info("refused", extra=fields(**call.log_fields(), method=method, outcome=error.fault.value, cause=str(error)))
