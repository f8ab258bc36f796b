"""The routes, and the one handler that every completion route shares."""

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST

from foretype.protocol.errors import Fault, RequestError, StartupError, invalid
from foretype.protocol.messages import Report
from foretype.startup.network import listen
from foretype.startup.settings import GatewaySettings
from foretype_gateway.access.call import Call
from foretype_gateway.http import ollama
from foretype_gateway.http.adapter import ApiAdapter
from foretype_gateway.http.llama import LlamaCompletion, LlamaInfill
from foretype_gateway.http.model_routes import ModelRoutes
from foretype_gateway.http.openai import ChatCompletions, Completions
from foretype_gateway.http.origins import Origins
from foretype_gateway.http.paths import Route, find_route
from foretype_gateway.http.playground import Playground
from foretype_gateway.http.replies import Connection, error_reply, json_reply, peer_of
from foretype_gateway.http.reports import read_report, read_tabby_event
from foretype_gateway.offload import offload_if_large
from foretype_gateway.pipeline import WRITE_TIMEOUT_S, Pipeline
from foretype_gateway.processes.siblings import Siblings
from foretype_gateway.request import MAX_BODY_BYTES, CompletionRequest
from foretype_gateway.request_log import log_refusal
from foretype_gateway.response.chunks import Chunk
from foretype_gateway.response.completion import Completion

_READ_TIMEOUT_S = 30.0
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

    def __init__(self, settings: GatewaySettings, pipeline: Pipeline, siblings: Siblings) -> None:
        self._siblings = siblings
        self._settings = settings
        self._pipeline = pipeline
        self._origins = Origins(settings)
        self._model_routes = ModelRoutes(settings, pipeline, siblings)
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
        sock = await asyncio.to_thread(  # it resolves the host
            listen, settings.host, settings.http_port, "--http-port", self._siblings.share_ports
        )
        self._listener = await loop.create_server(connection, sock=sock, ssl=tls, backlog=2048)

    async def stop_listening(self) -> None:
        if self._listener:
            self._listener.close()

    async def stop(self) -> None:
        await self.stop_listening()
        await self._runner.cleanup()

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        route = find_route(http.path)
        call = self._pipeline.new_call("http", peer_of(http), http.headers)
        try:
            self._origins.check(http)
            return await self._route(http, route, call)
        except RequestError as error:
            return self._refuse(call, route, error)

    def _refuse(self, call: Call, route: Route, error: RequestError, status: int | None = None) -> web.Response:
        if not call.is_logged:
            self._pipeline.authenticator.identify(call)
            log_refusal(call, route.path if route.path in _METHODS else "", error)
        response = error_reply(error, status, as_text=route.is_ollama)
        response.headers["X-Request-Id"] = call.id
        return response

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
            return await self._complete(_ADAPTERS[path], http, call)
        if path in _REPORT_READERS:
            return await self._report(_REPORT_READERS[path], http, call)
        if path == "/health":
            return self._model_routes.health(http.query, for_tabby=False)
        if path == "/v1/health":
            self._pipeline.authenticator.check_if_given(call)  # Tabby's plug-ins learn of a wrong key here
            return self._model_routes.health(http.query, for_tabby=True)
        if path == "/metrics":
            return web.Response(body=await self._siblings.metrics(), headers={"Content-Type": CONTENT_TYPE_LATEST})
        if path == "/":
            return self._playground.reply()
        if path == "/tokenize":
            return await self._convert(self._model_routes.tokenize, http, call)
        if path == "/detokenize":
            return await self._convert(self._model_routes.detokenize, http, call)
        if path == "/api/show":
            return await self._convert(self._model_routes.ollama_show, http, call)
        self._pipeline.authenticator.authenticate(call)
        if path == "/api/tags":
            return self._model_routes.ollama_tags()
        if path == "/api/version":
            return json_reply({"version": ollama.API_VERSION})
        if path == "/props":
            return self._model_routes.props(http.query)
        return self._model_routes.models(model)

    async def _convert(
        self, convert: Callable[[bytes], Awaitable[web.Response]], http: web.Request, call: Call
    ) -> web.Response:
        pipeline = self._pipeline
        with pipeline.open_call(call) as key:
            async with pipeline.limits.for_key(key, session=""):
                return await convert(await _read(http))

    async def _report(self, read: Callable[[bytes, str], Report], http: web.Request, call: Call) -> web.Response:
        """It does not count against the key's limits, which are meant for keystrokes."""
        pipeline = self._pipeline
        with pipeline.open_call(call) as key:
            data = await _read(http)
            pipeline.acceptance.report(await offload_if_large(len(data), read, data, key.tenant))
        return json_reply({})

    async def _complete(self, adapter_class: type[ApiAdapter], http: web.Request, call: Call) -> web.StreamResponse:
        pipeline = self._pipeline
        stream = web.StreamResponse()
        if pipeline.member.draining:
            stream.force_close()
        try:
            with pipeline.receive(call) as span:
                adapter, request = await _parse(adapter_class, await _read(http))
                async with pipeline.complete(request, call, span) as completion:
                    if adapter.body.stream:
                        await _stream(http, stream, adapter, completion)
                        return stream
                    response = await _whole_reply(adapter, completion)
                    await _write_whole(http, response, pipeline.member.draining)
                    return response
        except RequestError as error:
            if not stream.prepared:
                raise
            await stream.write_eof(adapter.frame(adapter.error_event(completion, error)) + adapter.end_of_stream)
        except (TimeoutError, ConnectionError):
            if http.transport:
                http.transport.abort()
        return stream


async def _read(http: web.Request) -> bytes:
    try:
        if (http.content_length or 0) <= MAX_BODY_BYTES:
            async with asyncio.timeout(_READ_TIMEOUT_S):
                return await http.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except (web.RequestPayloadError, HttpProcessingError):
        raise invalid("the body's transfer or content encoding is broken") from None
    except TimeoutError:
        raise invalid(f"the body did not arrive whole within {_READ_TIMEOUT_S:g} s") from None
    raise RequestError(Fault.TOO_LARGE, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


async def _parse(adapter_class: type[ApiAdapter], data: bytes) -> tuple[ApiAdapter, CompletionRequest]:
    arrived = time.monotonic()  # before any wait for a thread, so that a session's requests keep their order
    adapter = await offload_if_large(len(data), adapter_class, data)
    request = await offload_if_large(len(data), adapter.request)
    request.arrived = arrived
    return adapter, request


async def _stream(http: web.Request, stream: web.StreamResponse, adapter: ApiAdapter, completion: Completion) -> None:
    while chunks := await completion.next_chunks():
        data = await offload_if_large(completion.formatted_size(chunks), _format_events, adapter, completion, chunks)
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            if not stream.prepared:  # only now, so that a refusal can still have its status code
                stream.headers.update(
                    {
                        "Content-Type": adapter.content_type,
                        "Cache-Control": "no-cache",
                        "X-Accel-Buffering": "no",
                        "X-Request-Id": completion.id,
                    }
                )
                await stream.prepare(http)
            if completion.is_over:
                await stream.write_eof(data)
            else:
                await stream.write(data)


def _format_events(adapter: ApiAdapter, completion: Completion, chunks: list[Chunk]) -> bytes:
    events = [event for chunk in chunks for event in adapter.events(completion, chunk)]
    if completion.is_over:
        return b"".join(map(adapter.frame, events + adapter.closing_events(completion))) + adapter.end_of_stream
    return b"".join(map(adapter.frame, events))


async def _whole_reply(adapter: ApiAdapter, completion: Completion) -> web.Response:
    chunks = await completion.whole()
    size = completion.formatted_size(chunks)
    response = await offload_if_large(size, lambda: json_reply(adapter.whole(completion, chunks)))
    response.headers["X-Request-Id"] = completion.id
    return response


async def _write_whole(http: web.Request, response: web.Response, last_on_connection: bool) -> None:
    """Writes while the request holds its slot, so that unread answers are bounded and a drain waits for them."""
    if last_on_connection:
        response.force_close()
    async with asyncio.timeout(WRITE_TIMEOUT_S):
        await response.prepare(http)
        await response.write_eof()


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
