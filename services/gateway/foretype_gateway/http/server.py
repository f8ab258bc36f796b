"""The HTTP server and its routes."""

import asyncio
import re
import ssl
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from foretype.keys.file import EVERY_NAME, ApiKey
from foretype.protocol.errors import RequestError, StartupError, invalid
from foretype.protocol.messages import Report
from foretype.protocol.status import THIS_VERSION
from foretype.startup.network import listen
from foretype.startup.settings import GatewaySettings
from foretype.telemetry.metrics import metrics_reply
from foretype_gateway.acceptance import AcceptanceLedger
from foretype_gateway.access.call import Call
from foretype_gateway.gate import Gate
from foretype_gateway.http import ollama
from foretype_gateway.http.adapter import ApiAdapter
from foretype_gateway.http.completions import CompletionRoutes
from foretype_gateway.http.llama import LlamaCompletion, LlamaInfill
from foretype_gateway.http.model_routes import ModelRoutes
from foretype_gateway.http.openai import ChatCompletions, Completions
from foretype_gateway.http.origins import Origins
from foretype_gateway.http.parsing import BodyReader
from foretype_gateway.http.paths import Route, find_route
from foretype_gateway.http.playground import Playground
from foretype_gateway.http.replies import Connection, error_reply, json_reply, peer_of
from foretype_gateway.http.reports import read_report, read_tabby_event
from foretype_gateway.offload import offload_if_large
from foretype_gateway.pipeline import Pipeline
from foretype_gateway.processes.siblings import Siblings
from foretype_gateway.validation import MAX_BODY_BYTES

# Longer than proxies keep an idle connection (Envoy: an hour). If we closed it first, a request could cross the close.
_IDLE_S = 3630
_ADAPTERS: dict[str, type[ApiAdapter]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": ChatCompletions,
    "/completion": LlamaCompletion,
    "/completions": LlamaCompletion,
    "/infill": LlamaInfill,
    "/api/generate": ollama.Generate,
}
_REPORT_READERS = {"/v1/reports": read_report, "/v1/events": read_tabby_event}
_METHODS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_ADAPTERS, *_REPORT_READERS, "/tokenize", "/detokenize", "/api/show"), ("POST",)),
    **dict.fromkeys(("/v1/models", "/props", "/health", "/v1/health", "/metrics", "/"), ("GET", "HEAD")),
    **dict.fromkeys(("/api/tags", "/api/version"), ("GET", "HEAD")),
}


class HttpFrontEnd:
    _playground: Playground  # from the start on

    def __init__(
        self,
        settings: GatewaySettings,
        gate: Gate,
        pipeline: Pipeline,
        acceptance: AcceptanceLedger,
        model_routes: ModelRoutes,
        siblings: Siblings,
    ) -> None:
        self._settings = settings
        self._gate = gate
        self._bodies = BodyReader()
        self._completions = CompletionRoutes(gate, pipeline, self._bodies)
        self._acceptance = acceptance
        self._model_routes = model_routes
        self._siblings = siblings
        self._origins = Origins(settings)
        self._listener: asyncio.Server | None = None
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        app.on_response_prepare.append(self._origins.add_headers)
        # Plug-ins cancel a request by closing its socket, so that must cancel the handler.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)

    async def start(self) -> None:
        settings = self._settings
        loop = asyncio.get_running_loop()
        self._playground = await asyncio.to_thread(Playground)
        tls = await asyncio.to_thread(_tls_context, settings)
        await self._runner.setup()
        assert self._runner.server
        connection = partial(Connection, self._runner.server, loop=loop, access_log=None, keepalive_timeout=_IDLE_S)  # type: ignore[arg-type]
        bind = partial(listen, settings.host, settings.http_port, "--http-port", self._siblings.share_ports)
        sock = await asyncio.to_thread(bind)  # it resolves the host
        self._listener = await loop.create_server(connection, sock=sock, ssl=tls, backlog=2048)

    async def stop_listening(self) -> None:
        self._completions.closes_connections = True
        if self._listener:
            self._listener.close()

    async def stop(self) -> None:
        await self.stop_listening()
        await self._runner.cleanup()

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        route = find_route(http.path)
        call = self._gate.new_call("http", peer_of(http), http.headers)
        try:
            self._origins.check(http)
            return await self._route(http, route, call)
        except RequestError as error:
            return self._refuse(call, route, error)

    def _refuse(self, call: Call, route: Route, error: RequestError, status: int | None = None) -> web.Response:
        self._gate.log_refusal(call, route.path if route.path in _METHODS else "", error)
        return error_reply(error, status, route.is_ollama, call.id)

    async def _route(self, http: web.Request, route: Route, call: Call) -> web.StreamResponse:
        path, model = route
        methods = _METHODS.get(path)
        if methods is None:
            return self._refuse(call, route, invalid(f"no such route; POST to one of {', '.join(_ADAPTERS)}"), 404)
        if http.method == "OPTIONS":
            return web.Response(status=204)
        if http.method not in methods:
            return self._refuse(call, route, invalid(f"{path} takes {methods[0]}"), 405)
        if path in _ADAPTERS:
            return await self._completions.complete(_ADAPTERS[path], http, call, route.is_ollama)
        if path in _REPORT_READERS:
            return await self._report(_REPORT_READERS[path], http, call)
        if path == "/health":
            return self._model_routes.health(http.query, self._gate.viewer(call), for_tabby=False)
        if path == "/v1/health":
            if call.secret:  # Tabby's plug-ins learn of a wrong key here
                self._gate.authenticate(call)
            return self._model_routes.health(http.query, self._gate.viewer(call), for_tabby=True)
        if path == "/metrics":
            return await self._public_metrics(call)
        if path == "/":
            return self._playground.reply()
        if path == "/tokenize":
            return await self._convert(self._model_routes.tokenize, http, call)
        if path == "/detokenize":
            return await self._convert(self._model_routes.detokenize, http, call)
        if path == "/api/show":
            return await self._convert(self._model_routes.ollama_show, http, call)
        key = self._gate.authenticate(call)
        if path == "/api/tags":
            return self._model_routes.ollama_tags(key)
        if path == "/api/version":
            return json_reply({"version": ollama.API_VERSION, "foretype": THIS_VERSION.release})
        if path == "/props":
            return self._model_routes.props(http.query, key)
        return self._model_routes.models(model, key)

    async def _public_metrics(self, call: Call) -> web.Response:
        """Anybody may read these, so they leave out the names that keys protect. --metrics-port has every series."""
        page = await self._siblings.metrics()
        if self._settings.api_keys:
            labels = b"tenant" if self._gate.viewer(call).models is EVERY_NAME else b"tenant|model"
            page = await asyncio.to_thread(re.sub, rb'(?m)^.*[{,](?:%b)=".*\n' % labels, b"", page)
        return metrics_reply(page)

    async def _convert(
        self, convert: Callable[[bytes, ApiKey], Awaitable[web.Response]], http: web.Request, call: Call
    ) -> web.Response:
        async with self._gate.open_counted(call) as key:
            return await convert(await self._bodies.read(http), key)

    async def _report(self, read: Callable[[bytes, str], Report], http: web.Request, call: Call) -> web.Response:
        """It does not count against the key's limits, which are meant for keystrokes."""
        with self._gate.open(call) as open_call:
            data = await self._bodies.read(http)
            self._acceptance.report(await offload_if_large(len(data), read, data, open_call.key.tenant))
        return json_reply({})


def _tls_context(settings: GatewaySettings) -> ssl.SSLContext | None:
    if not (settings.tls_cert or settings.tls_key):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise StartupError("--tls-cert and --tls-key go together; give both")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise StartupError(
            f"--tls-cert and --tls-key must be a PEM certificate and its unencrypted key: {error}"
        ) from None
    return context
