"""Gives each request, on either protocol, a span, and counts and logs its outcome."""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from foretype.protocol.errors import Fault, RequestError
from foretype.telemetry.logs import fields
from foretype.telemetry.tracing import RootSpan, root_span
from foretype_gateway import metrics

log = logging.getLogger("foretype.gateway")


@contextmanager
def logged_request(request_id: str, protocol: str, headers: Mapping[str, Any]) -> Iterator[RootSpan]:
    """Yields the request's span, whose attributes, "request_id" among them, become the fields of its log line.

    An unexpected exception becomes a RequestError, so that its text reaches the log and not the client.
    """
    began = time.monotonic()
    outcome = "ok"
    with root_span("complete", str(headers.get("traceparent", ""))) as span:
        span.attributes["request_id"] = request_id
        try:
            yield span
            outcome = str(span.attributes.get("outcome", outcome))
        except RequestError as error:
            outcome = error.fault.value
            raise
        except (asyncio.CancelledError, ConnectionError, TimeoutError):  # the client left, or stopped reading
            outcome = "cancelled"
            raise
        except Exception:
            outcome = Fault.INTERNAL.value
            log.exception("a request failed", extra=fields(request_id=request_id))
            raise RequestError(Fault.INTERNAL, f"internal error; the gateway's log has it under {request_id}") from None
        finally:
            metrics.REQUESTS.labels(protocol, outcome).inc()
            span.failed = outcome not in ("ok", "cancelled")
            span.attributes.update(protocol=protocol, outcome=outcome)
            elapsed_ms = round(1000 * (time.monotonic() - began), 1)
            log.info("request", extra=fields(**span.attributes, ms=elapsed_ms))
