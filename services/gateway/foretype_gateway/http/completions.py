"""The one handler that every completion route shares. An ApiAdapter supplies what differs between them."""

import time
from functools import partial

from aiohttp import web

from foretype.protocol.errors import RequestError
from foretype_gateway.access.call import Call
from foretype_gateway.gate import Gate
from foretype_gateway.http.adapter import ApiAdapter
from foretype_gateway.http.parsing import BodyReader
from foretype_gateway.http.replies import error_reply, json_reply
from foretype_gateway.offload import offload_if_large
from foretype_gateway.pipeline import Pipeline
from foretype_gateway.request import CompletionRequest
from foretype_gateway.request_log import CLIENT_GONE
from foretype_gateway.response.chunks import Chunk
from foretype_gateway.response.completion import Completion
from foretype_gateway.timeouts import WRITE_TIMEOUT_S, SharedTimeout


class _EventStream(web.StreamResponse):
    _send_headers_immediately = False  # so that they go in one packet with the first event, as a web.Response's do


class CompletionRoutes:
    def __init__(self, gate: Gate, pipeline: Pipeline, bodies: BodyReader) -> None:
        self._gate = gate
        self._pipeline = pipeline
        self._bodies = bodies
        self._write_timeout = SharedTimeout(WRITE_TIMEOUT_S)
        self.closes_connections = False  # after each answer, so that clients move to another gateway

    async def complete(
        self, adapter_class: type[ApiAdapter], http: web.Request, call: Call, errors_as_text: bool
    ) -> web.StreamResponse:
        """It writes while the request holds its slot, so that unread answers are bounded and a drain waits for them."""
        stream = _EventStream()
        try:
            with self._gate.open_completion(call) as open_call:
                data = await self._bodies.read(http)
                arrived = (
                    time.monotonic()
                )  # before any wait for a thread, so that a session's requests keep their order
                adapter, request = await offload_if_large(len(data), _parse, adapter_class, data)
                if adapter.body.stream:
                    respond = partial(self._write_events, http, stream, adapter)
                else:
                    respond = partial(self._write_whole, http, adapter)
                return await self._pipeline.complete(request, open_call, arrived, respond)
        except RequestError as error:
            if not stream.prepared:
                return error_reply(error, as_text=errors_as_text, request_id=call.id)
            assert open_call.completion
            event = adapter.error_event(open_call.completion, error)
            await stream.write_eof(adapter.frame(event) + adapter.end_of_stream)
        except CLIENT_GONE:
            if http.transport:
                http.transport.abort()
        return stream

    async def _write_events(
        self, http: web.Request, stream: web.StreamResponse, adapter: ApiAdapter, completion: Completion
    ) -> web.StreamResponse:
        while not completion.is_over:
            chunks = await completion.next_chunks()
            data = await offload_if_large(completion.logprobs_size(chunks), _format_events, adapter, completion, chunks)
            with self._write_timeout:
                if not stream.prepared:  # only now, so that a refusal can still have its status code
                    headers = stream.headers
                    headers["Content-Type"] = adapter.content_type
                    headers["Cache-Control"] = "no-cache"
                    headers["X-Accel-Buffering"] = "no"
                    await self._prepare(http, stream, completion)
                await (stream.write_eof(data) if completion.is_over else stream.write(data))
        return stream

    async def _write_whole(self, http: web.Request, adapter: ApiAdapter, completion: Completion) -> web.StreamResponse:
        chunks = await completion.whole()
        size = completion.logprobs_size(chunks)
        response = await offload_if_large(size, lambda: json_reply(adapter.whole(completion, chunks)))
        with self._write_timeout:
            await self._prepare(http, response, completion)
            await response.write_eof()
        return response

    async def _prepare(self, http: web.Request, response: web.StreamResponse, completion: Completion) -> None:
        response.headers["X-Request-Id"] = completion.id
        if self.closes_connections:
            response.force_close()
        await response.prepare(http)


def _parse(adapter_class: type[ApiAdapter], data: bytes) -> tuple[ApiAdapter, CompletionRequest]:
    adapter = adapter_class(data)
    return adapter, adapter.request()


def _format_events(adapter: ApiAdapter, completion: Completion, chunks: list[Chunk]) -> bytes:
    events = [event for chunk in chunks for event in adapter.events(completion, chunk)]
    if completion.is_over:
        return b"".join(map(adapter.frame, events + adapter.closing_events(completion))) + adapter.end_of_stream
    return b"".join(map(adapter.frame, events))
