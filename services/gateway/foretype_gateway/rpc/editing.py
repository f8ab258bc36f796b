"""One call of Edit: it reads a document's changes, and runs one suggestion at a time, for the latest of them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import grpc

from foretype.keys.file import ApiKey
from foretype.protocol.errors import Fault, RequestError, invalid
from foretype.telemetry.logs import fields
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.access.call import Call
from foretype_gateway.offload import offload_if_large
from foretype_gateway.pipeline import Pipeline
from foretype_gateway.request import CompletionRequest
from foretype_gateway.rpc.documents import OpenDocuments
from foretype_gateway.rpc.edited_document import EditedDocument
from foretype_gateway.rpc.replies import Replies, responses_of, to_suggestion_error
from foretype_gateway.rpc.translate import parse_message, read_report

log = logging.getLogger("foretype.gateway")

OPEN_WITHIN_S = 30.0

_MOVED_BYTES_SHARE = 64  # moving the rest of a document for an edit is this much quicker than parsing as many bytes

Read = Callable[[], Awaitable[Any]]


@dataclass
class _Suggestion:
    call: Call
    version: int
    window: pb.Window | None  # until it has been sent
    is_over: bool = False  # its last message has been sent, or is on its way


class EditingStream:
    def __init__(
        self, pipeline: Pipeline, documents: OpenDocuments, call: Call, replies: Replies, idle_s: float
    ) -> None:
        self._pipeline = pipeline
        self._documents = documents
        self._call = call
        self._replies = replies
        self._idle_s = idle_s
        self._document: EditedDocument | None = None
        self._suggestion: _Suggestion | None = None
        self._suggesting: asyncio.Task[None] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._write_error: OSError | None = None
        self._closed_by: BaseException | None = None
        self._may_end = asyncio.get_running_loop().create_future()

    async def serve(self, read: Read) -> None:
        key = self._pipeline.authenticator.authenticate(self._call)
        try:
            with self._pipeline.limits.slot():  # until it counts as a document
                first = await self._next_message(read, OPEN_WITHIN_S)
                if first is None or not first.HasField("open"):
                    raise invalid("the first message must be an Open")
                await self._open(first.open, key)
                del first  # it holds the whole text
            log.info("opened a document", extra=fields(**self._call.log_fields()))
            await self._replies.send_headers()
            while await self._handle_next(read):
                pass
            if self._suggesting:
                await self._suggesting  # a client that has sent its last change still gets the answer
        finally:
            self._documents.remove(key.digest, self)
            for task in filter(None, (self._suggesting, self._writing)):
                task.cancel()

    def close(self, error: BaseException) -> None:
        """Forgets the document. The call ends with `error` after its running suggestion, or at its next message."""
        self._document = None
        self._closed_by = self._closed_by or error
        if self._suggestion is None or self._suggestion.is_over:
            self._end_if_closed()

    def _end_if_closed(self) -> None:
        if self._closed_by and not self._may_end.done():
            self._may_end.set_result(None)

    async def _next_message(self, read: Read, within_s: float) -> Any:
        """None once the client has sent its last."""
        reading = asyncio.ensure_future(read())
        try:
            await asyncio.wait([reading, self._may_end], timeout=within_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            has_arrived = not reading.cancel()
        if self._closed_by:
            await self._finish_writing()
            raise self._closed_by
        if not has_arrived:
            raise RequestError(Fault.DOCUMENT_CLOSED, f"no message came for {within_s:g} s; open the document again")
        data = reading.result()
        if data is grpc.aio.EOF:
            return None
        return await offload_if_large(len(data), parse_message, data, pb.EditRequest)

    async def _handle_next(self, read: Read) -> bool:
        message = await self._next_message(read, self._idle_s)
        if message is None:
            return False
        key = self._pipeline.authenticator.authenticate(self._call)  # it may have been revoked or changed meanwhile
        if message.HasField("report"):
            self._pipeline.acceptance.report(read_report(message.report, key.tenant))
        elif message.HasField("change"):
            await self._supersede()
            await self._change(message.change, key)
        elif message.HasField("open"):
            await self._supersede()
            await self._open(message.open, key)
        else:
            raise invalid("a message must have open, change or report")
        return True

    async def _open(self, opening: Any, key: ApiKey) -> None:
        document = await offload_if_large(opening.ByteSize(), EditedDocument, opening, self._document)
        await self._keep(document, key, has_new_options=True)

    async def _change(self, change: Any, key: ApiKey) -> None:
        document = self._document
        if document is None:
            return  # it has just been closed
        work = change.ByteSize() + len(change.edits) * document.size_bytes // _MOVED_BYTES_SHARE
        await offload_if_large(work, document.apply, change)
        await self._keep(document, key, change.HasField("options"))
        if change.HasField("cursor"):
            request, window = document.request_at(change.cursor)
            call = self._pipeline.new_call("grpc", self._call.peer, self._call.headers)
            self._suggestion = _Suggestion(call, document.version, window)
            self._suggesting = asyncio.create_task(self._suggest(self._suggestion, request))

    async def _keep(self, document: EditedDocument, key: ApiKey, has_new_options: bool) -> None:
        if has_new_options:
            await self._pipeline.admit(replace(document.options), key)  # so that a bad one is refused at once
        if not self._closed_by:
            self._document = document
            self._documents.note_use(key.digest, self, document.size_bytes)

    async def _supersede(self) -> None:
        suggestion, suggesting = self._suggestion, self._suggesting
        if suggestion is None or suggesting is None:
            return
        if not suggestion.is_over:
            suggesting.cancel()
        await asyncio.wait([suggesting])
        if not suggestion.is_over:
            cancelled = pb.CompleteResponse(request_id=suggestion.call.id, usage=pb.Usage(), timings=pb.Timings())
            cancelled.finish_reason = pb.FINISH_REASON_CANCELLED
            await self._send(suggestion, pb.EditResponse(suggestion=cancelled))

    async def _suggest(self, suggestion: _Suggestion, request: CompletionRequest) -> None:
        try:
            try:
                with self._pipeline.receive(suggestion.call) as span:
                    async with self._pipeline.complete(request, suggestion.call, span) as completion:
                        async for response in responses_of(completion):
                            await self._send(suggestion, pb.EditResponse(suggestion=response))
            except RequestError as error:
                await self._send(suggestion, pb.EditResponse(error=to_suggestion_error(error, suggestion.call.id)))
        except (TimeoutError, ConnectionError) as error:
            self.close(error)
        finally:
            self._end_if_closed()

    async def _send(self, suggestion: _Suggestion, response: pb.EditResponse) -> None:
        """gRPC allows one write at a time, and cannot take one back. So a write outlasts a cancellation."""
        await self._finish_writing()
        response.version = suggestion.version
        if suggestion.window:
            response.window.CopyFrom(suggestion.window)
            suggestion.window = None
        suggestion.is_over = response.HasField("error") or response.suggestion.HasField("usage")
        self._writing = asyncio.create_task(self._write(response))
        await self._finish_writing()

    async def _write(self, response: pb.EditResponse) -> None:
        try:
            await self._replies.write(response)
        except (TimeoutError, ConnectionError) as error:
            self._write_error = error

    async def _finish_writing(self) -> None:
        if self._writing:
            await asyncio.wait([self._writing])  # unlike awaiting the task, this does not pass a cancellation on
        if self._write_error:
            raise self._write_error
