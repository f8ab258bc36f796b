"""foretype.v1.Completion, with the standard health and reflection services."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from foretype.protocol.errors import Fault, RequestError, StartupError
from foretype.startup.network import join_address, listen, stop_listening
from foretype.startup.settings import GatewaySettings
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.offload import offload_if_large
from foretype_gateway.pipeline import WRITE_TIMEOUT_S, Pipeline
from foretype_gateway.request import MAX_BODY_BYTES
from foretype_gateway.request_log import logged_request
from foretype_gateway.response.completion import Completion
from foretype_gateway.rpc.translate import parse_request, read_report, to_response

SERVICE = pb.DESCRIPTOR.services_by_name["Completion"].full_name
LIVENESS = "liveness"  # a health service name that is SERVING for as long as the process answers

_SPARE_BACKLOG = 8192  # so that calls beyond the limit of open requests reach the handler, which says why it refuses
_QUIET_S = 0.25
_QUIET_TRIES = 8  # bounded, because a client with an open connection keeps calling until the server stops

_CODES = {
    Fault.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Fault.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Fault.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Fault.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Fault.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Fault.RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Fault.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Fault.DEADLINE: grpc.StatusCode.DEADLINE_EXCEEDED,
    Fault.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Fault.INTERNAL: grpc.StatusCode.INTERNAL,
}


class GrpcFrontEnd:
    def __init__(self, settings: GatewaySettings, pipeline: Pipeline) -> None:
        self._settings = settings
        self._pipeline = pipeline
        self._health = health.aio.HealthServicer()
        backlog = settings.max_open_requests + _SPARE_BACKLOG
        self._server = grpc.aio.server(
            interceptors=[_GuardReflection(pipeline.authenticator)],
            options=[
                ("grpc.so_reuseport", 0),  # or a second gateway would silently share the port
                ("grpc.max_receive_message_length", MAX_BODY_BYTES),
                # By default gRPC drops calls at random, as a bare CANCELLED, once 1,000 wait for their handler.
                ("grpc.server.max_pending_requests", backlog),
                ("grpc.server.max_pending_requests_hard_limit", backlog),
            ],
        )
        complete: Any = grpc.unary_stream_rpc_method_handler(
            self._complete, response_serializer=pb.CompleteResponse.SerializeToString
        )
        report: Any = grpc.unary_unary_rpc_method_handler(
            self._report, response_serializer=pb.ReportResponse.SerializeToString
        )
        methods = {"Complete": complete, "Report": report}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        self._serving: dict[str, bool] = {}  # by the name of a health service
        self._arrivals = 0

    async def start(self) -> None:
        await asyncio.to_thread(self._bind)
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.update_health()
        await self._server.start()

    def _bind(self) -> None:
        """Blocks while it reads the TLS files and resolves the host."""
        settings = self._settings
        listen(settings.host, settings.grpc_port, "--grpc-port").close()  # gRPC's own error does not say why
        address = join_address(settings.host, settings.grpc_port)
        try:
            if settings.tls_cert and settings.tls_key:
                pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
                self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"gRPC cannot listen on {address}; check --grpc-port and the TLS files") from None

    async def update_health(self) -> None:
        pipeline = self._pipeline
        statuses = health_pb2.HealthCheckResponse
        serving = dict.fromkeys(("", SERVICE), pipeline.problem() is None)
        serving |= {f"model/{name}": pipeline.problem(name) is None for name in pipeline.catalog.models}
        changed = serving.items() - self._serving.items()
        self._serving = serving
        for name, is_serving in changed:
            await self._health.set(name, statuses.SERVING if is_serving else statuses.NOT_SERVING)

    async def stop_listening(self) -> None:
        """Returns when calls have stopped arriving, because `stop` cancels those that have not reached a handler."""
        await asyncio.to_thread(stop_listening, self._settings.grpc_port)  # it examines every open file
        for _ in range(_QUIET_TRIES):
            before = self._arrivals
            await asyncio.sleep(_QUIET_S)
            if self._arrivals == before:
                return

    async def stop(self, grace_s: float | None) -> None:
        await self._server.stop(grace_s)

    async def _complete(self, data: bytes, context: Any) -> None:
        # Not a generator: a cancelled call would leave one paused at its yield, with its work still running.
        self._arrivals += 1
        arrived = time.monotonic()
        pipeline = self._pipeline
        headers = dict(context.invocation_metadata() or ())
        try:
            with logged_request(pipeline.acceptance.new_request_id(), "grpc", headers) as span:
                key = pipeline.authenticator.authenticate(headers)
                with pipeline.limits.slot():
                    request = await offload_if_large(len(data), parse_request, data, context.time_remaining())
                    request.arrived = arrived
                    async with pipeline.complete(request, key, span) as completion:
                        await _stream(context, completion)
        except RequestError as error:
            await _abort(context, error)
        except (TimeoutError, ConnectionError):
            await context.abort(grpc.StatusCode.CANCELLED, "the client stopped reading")

    async def _report(self, data: bytes, context: Any) -> pb.ReportResponse:
        pipeline = self._pipeline
        try:
            key = pipeline.authenticator.authenticate(dict(context.invocation_metadata() or ()))
            pipeline.acceptance.report(read_report(data, key.tenant))
        except RequestError as error:
            await _abort(context, error)
        return pb.ReportResponse()


async def _stream(context: Any, completion: Completion) -> None:
    while chunks := await completion.next_chunks():
        for chunk in chunks:
            is_last = completion.is_over and chunk is chunks[-1]
            size = completion.formatted_size([chunk])
            response = await offload_if_large(size, to_response, completion, chunk, is_last)
            await _write(context, response)


async def _write(context: Any, response: pb.CompleteResponse) -> None:
    try:
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            await context.write(response)
    except grpc.aio.InternalError:  # raised if the call ends during the write
        raise ConnectionResetError from None


async def _abort(context: Any, error: RequestError) -> None:
    metadata = []
    if error.retry_after_s is not None:
        metadata.append(("retry-after-ms", str(math.ceil(error.retry_after_s * 1000))))
    await context.abort(_CODES[error.fault], str(error), tuple(metadata))


class _GuardReflection(grpc.aio.ServerInterceptor):
    """Requires a key for reflection. Our calls check their own, and health needs none, as probes cannot send one."""

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if not details.method.startswith((f"/{SERVICE}/", f"/{health.SERVICE_NAME}/")):
            try:
                self._authenticator.authenticate(dict(details.invocation_metadata or ()))
            except RequestError as error:
                refusal = error

                async def refuse(_: Any, context: Any) -> None:
                    await _abort(context, refusal)

                return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)
