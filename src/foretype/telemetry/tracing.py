"""One OpenTelemetry trace for each request.

The gateway opens the root span, and its W3C `traceparent` travels in the request. Other services report a stage
once it is over, so they keep no span open. Without an endpoint, OpenTelemetry is not even imported.
"""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from foretype.protocol.errors import StartupError
from foretype.startup.network import is_this_host
from foretype.startup.settings import ServiceSettings

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span, Tracer

Attributes = dict[str, str | int | float]

MAX_QUEUED_SPANS = 4096  # more are dropped, so a slow collector never slows a request
_EXPORT_MS = 1000

_provider: "TracerProvider | None" = None
_tracer: "Tracer | None" = None


class RootSpan:
    def __init__(self, span: "Span") -> None:
        self._span = span
        ids = span.get_span_context()
        self.traceparent = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-01"

    def end(self, attributes: Attributes, failed: bool) -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(attributes)
        self._span.set_status(StatusCode.ERROR if failed else StatusCode.UNSET)
        self._span.end()


def start_tracing(service: str, settings: ServiceSettings) -> None:
    global _provider, _tracer
    if not settings.otlp_endpoint:
        return
    if not settings.otlp_endpoint.startswith(("http://", "https://")):
        raise StartupError("--otlp-endpoint must be an OTLP/HTTP address, such as http://127.0.0.1:4318")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

    address = settings.otlp_endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    resource = Resource.create({"service.name": f"foretype-{service}"})
    _provider = TracerProvider(ParentBasedTraceIdRatio(settings.trace_share), resource, shutdown_on_exit=False)
    if is_this_host(address):  # no proxy can reach it, and the exporter obeys only the proxy variables
        bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        os.environ["no_proxy"] = bypassed if bypassed == "*" else f"{urlsplit(address).hostname},{bypassed}"
    exporter = OTLPSpanExporter(address, timeout=2)
    _provider.add_span_processor(BatchSpanProcessor(exporter, MAX_QUEUED_SPANS, _EXPORT_MS))
    _tracer = _provider.get_tracer("foretype")


def stop_tracing() -> None:
    """Sends the spans that are still queued. A forked service runs no exit handler that could."""
    if _provider:
        _provider.shutdown()


def start_root_span(name: str, headers: Mapping[str, object]) -> RootSpan | None:
    """None unless this request is traced. It continues the client's trace, if the headers name one."""
    if _tracer is None:
        return None
    from opentelemetry.trace import SpanKind

    span = _tracer.start_span(name, _context(str(headers.get("traceparent", ""))), SpanKind.SERVER)
    return RootSpan(span) if span.is_recording() else None


def report_stage(name: str, traceparent: str, seconds: float, **attributes: str | int | float) -> None:
    """A stage that took `seconds` and has just ended."""
    if _tracer and traceparent:
        start_ns = time.time_ns() - int(seconds * 1e9)
        span = _tracer.start_span(name, _context(traceparent), attributes=attributes, start_time=start_ns)
        span.end()


def _context(traceparent: str) -> "Context":
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract({"traceparent": traceparent})
