"""The routes, and the one handler that every completion route shares."""

import asyncio
import math
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

import msgspec
from aiohttp import web

from foretype.errors import Fault, RequestError, StartupError, invalid
from foretype.network import listen
from foretype.settings import GatewaySettings
from foretype.telemetry.metrics import serve_metrics
from foretype_gateway.completer import WRITE_TIMEOUT_S, Completer
from foretype_gateway.completion import Completion
from foretype_gateway.exchange import observed
from foretype_gateway.http.dialect import Dialect, Json, describe
from foretype_gateway.http.llama import LlamaCompletion, LlamaInfill
from foretype_gateway.http.openai import ChatCompletions, Completions
from foretype_gateway.request import MAX_BODY_BYTES

_READ_TIMEOUT_S = 30.0
_STATUSES = {
    Fault.INVALID: 400,
    Fault.UNAUTHENTICATED: 401,
    Fault.FORBIDDEN: 403,
    Fault.UNKNOWN_MODEL: 404,
    Fault.TOO_LARGE: 413,
    Fault.RATE_LIMITED: 429,
    Fault.OVERLOADED: 429,
    Fault.INTERNAL: 500,
    Fault.UNAVAILABLE: 503,
    Fault.DEADLINE: 504,
}
_DIALECTS: dict[str, type[Dialect]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": ChatCompletions,
    "/completion": LlamaCompletion,
    "/completions": LlamaCompletion,
    "/infill": LlamaInfill,
}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


class HttpFrontEnd:
    def __init__(self, settings: GatewaySettings, completer: Completer) -> None:
        self._settings, self._completer = settings, completer
        self._page = files(__package__).joinpath("playground.html").read_bytes()
        self._started = int(time.time())
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
        app.add_routes(web.post(path, partial(self._complete, dialect)) for path, dialect in _DIALECTS.items())
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", serve_metrics)
        app.router.add_get("/", self._playground)
        # A closed socket is the only way in which plug-ins cancel.
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1, keepalive_timeout=75
        )

    async def start(self) -> None:
        settings = self._settings
        tls = _tls_context(settings)
        await self._runner.setup()
        self._site = web.SockSite(
            self._runner, listen(settings.host, settings.http_port, "--http-port"), ssl_context=tls, backlog=2048
        )
        await self._site.start()

    async def stop_listening(self) -> None:
        await self._site.stop()

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _complete(self, kind: type[Dialect], http: web.Request) -> web.StreamResponse:
        completer, stream = self._completer, web.StreamResponse()
        if completer.relay.draining:
            stream.force_close()
        try:
            with observed("http", http.headers) as exchange:
                key = completer.access.authenticate(http.headers)
                with completer.slot():
                    dialect = kind(await _read(http))
                    async with completer.complete(dialect.request(), key, exchange) as completion:
                        if dialect.body.stream:
                            await _stream(http, stream, dialect, completion)
                            return stream
                        response = _json(dialect.whole(completion, await completion.whole()))
                        response.headers["X-Request-Id"] = completion.id
                        await _write_whole(http, response, completer.relay.draining)
                        return response
        except RequestError as error:
            if not stream.prepared:
                raise
            await stream.write_eof(_events([dialect.error_event(completion, error)]) + dialect.end_of_stream)
        except (TimeoutError, ConnectionError):
            if http.transport:
                http.transport.abort()
        return stream

    async def _models(self, http: web.Request) -> web.Response:
        catalog, revisions = self._completer.catalog, self._completer.availability.revisions
        self._completer.access.authenticate(http.headers)

        def entry(name: str) -> Json:
            context = min((revision.context for revision in revisions[name]), default=catalog.models[name][0].context)
            return {
                "id": name,
                "object": "model",
                "created": self._started,
                "owned_by": "foretype",
                "max_model_len": context,
            }

        if "name" in http.match_info:
            return _json(entry(catalog.resolve(http.match_info["name"])))
        return _json({"object": "list", "data": [entry(name) for name in catalog.models]})

    async def _health(self, _: web.Request) -> web.Response:
        problem = self._completer.problem()
        return _json({"status": "unavailable", "reason": problem}, 503) if problem else _json({"status": "ok"})

    async def _playground(self, _: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": _PAGE_POLICY}
        return web.Response(body=self._page, content_type="text/html", charset="utf-8", headers=headers)


async def _read(http: web.Request) -> bytes:
    try:
        if (http.content_length or 0) <= MAX_BODY_BYTES:
            async with asyncio.timeout(_READ_TIMEOUT_S):
                return await http.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except web.RequestPayloadError:
        raise invalid("the body's transfer or content encoding is broken") from None
    raise RequestError(Fault.TOO_LARGE, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


async def _stream(http: web.Request, stream: web.StreamResponse, dialect: Dialect, completion: Completion) -> None:
    while chunks := await completion.next_chunks():
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            if not stream.prepared:  # only now, so that a refusal can still have its status code
                stream.headers.update(
                    {
                        "Content-Type": "text/event-stream",
                        "Cache-Control": "no-cache",
                        "X-Accel-Buffering": "no",
                        "X-Request-Id": completion.id,
                    }
                )
                await stream.prepare(http)
            events = [dialect.event(completion, chunk) for chunk in chunks]
            if completion.is_over:
                await stream.write_eof(_events(events + dialect.closing_events(completion)) + dialect.end_of_stream)
            else:
                await stream.write(_events(events))


async def _write_whole(http: web.Request, response: web.Response, last_on_connection: bool) -> None:
    """While the request still counts as open, so that unread answers are bounded and a drain waits for them."""
    if last_on_connection:
        response.force_close()
    async with asyncio.timeout(WRITE_TIMEOUT_S):
        await response.prepare(http)
        await response.write_eof()


@web.middleware
async def _errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        message = f"no such route; POST to one of {', '.join(_DIALECTS)}"
        return _json({"error": describe(invalid(message))}, error.status)
    except RequestError as error:
        response = _json({"error": describe(error)}, _STATUSES[error.fault])
        if error.retry_after_s is not None:
            response.headers["Retry-After"] = str(max(math.ceil(error.retry_after_s), 1))
            response.headers["Retry-After-Ms"] = str(math.ceil(error.retry_after_s * 1000))
        if error.fault is Fault.UNAUTHENTICATED:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def _json(value: object, status: int = 200) -> web.Response:
    # Compact, as llama.vim drops a reply with a space after "content":.
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def _events(events: list[Json]) -> bytes:
    # twinny drops an event that has "data:" a second time, so inside the JSON that colon is escaped.
    bodies = (msgspec.json.encode(event).replace(b"data:", rb"data\u003a") for event in events)
    return b"".join(b"data: %s\n\n" % body for body in bodies)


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
