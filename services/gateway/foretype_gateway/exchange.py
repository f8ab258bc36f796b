"""A request from its first byte to its outcome, on either protocol: its id, its count, its trace and its log line."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from foretype.protocol.errors import Fault, RequestError
from foretype.telemetry.logs import fields
from foretype.telemetry.tracing import Attributes, root_span
from foretype_gateway import metrics

log = logging.getLogger("foretype.gateway")


@dataclass(frozen=True)
class Exchange:
    id: str
    traceparent: str
    facts: Attributes  # added to as they become known


@contextmanager
def observed(protocol: str, headers: Mapping[str, Any]) -> Iterator[Exchange]:
    """A bug becomes a RequestError, so that its text reaches the log and not the client."""
    began, outcome = time.monotonic(), "ok"
    with root_span("complete", str(headers.get("traceparent", ""))) as root:
        exchange = Exchange(secrets.token_hex(10), root.traceparent, root.attributes)
        try:
            yield exchange
            outcome = str(exchange.facts.get("outcome", outcome))
        except RequestError as error:
            outcome = error.fault.value
            raise
        except (asyncio.CancelledError, ConnectionError, TimeoutError):  # the client left, or stopped reading
            outcome = "cancelled"
            raise
        except Exception:
            outcome = Fault.INTERNAL.value
            log.exception("a request failed", extra=fields(request_id=exchange.id))
            raise RequestError(
                Fault.INTERNAL, f"internal error; the gateway's log has it under {exchange.id}"
            ) from None
        finally:
            metrics.REQUESTS.labels(protocol, outcome).inc()
            root.failed = outcome not in ("ok", "cancelled")
            exchange.facts.update(request_id=exchange.id, protocol=protocol, outcome=outcome)
            log.info("request", extra=fields(**exchange.facts, ms=round(1000 * (time.monotonic() - began), 1)))
