"""The gRPC server: foretype.v1.Completion, with the standard health and reflection services."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from foretype.protocol.errors import RequestError, StartupError
from foretype.startup.network import join_address, listen, stop_listening
from foretype.startup.settings import GatewaySettings
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.access.call import Call
from foretype_gateway.gate import Gate
from foretype_gateway.models.availability import Availability
from foretype_gateway.processes.siblings import Siblings
from foretype_gateway.rpc.replies import Replies
from foretype_gateway.rpc.service import CompletionService
from foretype_gateway.validation import MAX_BODY_BYTES

SERVICE = pb.DESCRIPTOR.services_by_name["Completion"].full_name
LIVENESS = "liveness"  # a health service name that is SERVING for as long as the process answers

_SPARE_BACKLOG = 8192  # so that calls beyond the limit of open requests reach the handler, which says why it refuses
_SHORTEST_PING_INTERVAL_MS = 1000
_QUIET_S = 0.25
_QUIET_TRIES = 8  # bounded, because a client with an open connection keeps calling until the server stops


class GrpcFrontEnd:
    def __init__(
        self,
        settings: GatewaySettings,
        gate: Gate,
        service: CompletionService,
        availability: Availability,
        siblings: Siblings,
    ) -> None:
        self._share_port = siblings.share_ports
        self._settings = settings
        self._availability = availability
        self._health = health.aio.HealthServicer()
        self._service = service
        backlog = settings.max_open_requests + _SPARE_BACKLOG
        self._server = grpc.aio.server(
            interceptors=[_GuardReflection(gate, service)],
            options=[
                ("grpc.so_reuseport", int(self._share_port)),  # gRPC's default lets a second gateway share the port
                # More than we take, since gRPC's own refusal has no details and reaches no log.
                ("grpc.max_receive_message_length", 4 * MAX_BODY_BYTES),
                # By default gRPC drops an idle client that pings more often than every two hours.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", _SHORTEST_PING_INTERVAL_MS),
                # By default gRPC drops calls at random, as a bare CANCELLED, once 1,000 wait for their handler.
                ("grpc.server.max_pending_requests", backlog),
                ("grpc.server.max_pending_requests_hard_limit", backlog),
            ],
        )
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, self._service.handlers())])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        self._serving: dict[str, bool] = {}  # by the name of a health service

    async def start(self) -> None:
        await asyncio.to_thread(self._bind)
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.update_health()
        await self._server.start()

    def _bind(self) -> None:
        """Blocks while it reads the TLS files and resolves the host."""
        settings = self._settings
        if not self._share_port:  # or else the supervisor holds it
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
        availability = self._availability
        statuses = health_pb2.HealthCheckResponse
        serving = dict.fromkeys(("", SERVICE), availability.problem() is None)
        serving |= {f"model/{name}": availability.problem(name) is None for name in availability.revisions}
        changed = serving.items() - self._serving.items()
        self._serving = serving
        for name, is_serving in changed:
            await self._health.set(name, statuses.SERVING if is_serving else statuses.NOT_SERVING)

    async def stop_listening(self) -> None:
        """Returns when calls have stopped arriving, because `stop` cancels those that have not reached a handler."""
        await asyncio.to_thread(stop_listening, self._settings.grpc_port)  # it examines every open file
        for _ in range(_QUIET_TRIES):
            before = self._service.arrivals
            await asyncio.sleep(_QUIET_S)
            if self._service.arrivals == before:
                return

    async def stop(self, grace_s: float | None) -> None:
        self._service.documents.shut_down()
        await self._server.stop(grace_s)


class _GuardReflection(grpc.aio.ServerInterceptor):
    """Requires a key for reflection. Our calls check their own, and health needs none, as probes cannot send one."""

    def __init__(self, gate: Gate, service: CompletionService) -> None:
        self._gate = gate
        self._service = service

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if not details.method.startswith((f"/{SERVICE}/", f"/{health.SERVICE_NAME}/")):
            try:
                self._gate.authenticate(Call("", "grpc", "", dict(details.invocation_metadata or ())))
            except RequestError:
                return grpc.stream_stream_rpc_method_handler(self._refuse)
        return await continuation(details)

    async def _refuse(self, _: Any, context: Any) -> None:
        await self._service.answer("reflection", context, self._authenticate)

    async def _authenticate(self, call: Call, _: Replies) -> None:
        self._gate.authenticate(call)
