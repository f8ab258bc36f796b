"""One call of Edit: it reads a document's changes, and runs one suggestion at a time, for the latest of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from foretype.protocol.errors import Fault, RequestError, invalid
from foretype.text.redaction import REDACTION_COST
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.acceptance import AcceptanceLedger
from foretype_gateway.access.call import Call
from foretype_gateway.gate import Gate
from foretype_gateway.offload import offload_if_large
from foretype_gateway.open_calls import OpenCall
from foretype_gateway.pipeline import Pipeline
from foretype_gateway.request import CompletionRequest
from foretype_gateway.request_log import CLIENT_GONE, log_opened_document
from foretype_gateway.response.completion import Completion
from foretype_gateway.rpc.documents import OpenDocuments
from foretype_gateway.rpc.edited_document import EditedDocument
from foretype_gateway.rpc.pacing import ANTICIPATION_BYTES, ITEM_BYTES, Pacers, work_beyond_bytes
from foretype_gateway.rpc.replies import Replies, write_responses
from foretype_gateway.rpc.suggestion_writer import SuggestionWriter
from foretype_gateway.rpc.translate import parse_message, read_report
from foretype_gateway.timeouts import SharedTimeout

OPEN_WITHIN_S = 30.0
_SETTLING_S = 0.05  # a cursor that moves on sooner than this is only passing

Read = Callable[[], Awaitable[Any]]


class Editing(NamedTuple):
    """What all of a gateway's editing streams share."""

    gate: Gate
    pipeline: Pipeline
    acceptance: AcceptanceLedger
    documents: OpenDocuments
    pacers: Pacers
    open_timeout: SharedTimeout  # for the first message
    idle_timeout: SharedTimeout  # for each later one


class _RunningSuggestion(NamedTuple):
    task: asyncio.Task[None]
    writer: SuggestionWriter


class EditingStream:
    """From its first moment it counts among its key's documents, with any message that it has yet to handle.

    The call's own task reads and applies the changes. Each suggestion has a task beside it.
    """

    def __init__(self, shared: Editing, call: Call, replies: Replies) -> None:
        self._shared = shared
        self._call = call
        self._key = shared.gate.authenticate(call)
        self._pacer = shared.pacers[self._key.digest]
        self._replies = replies
        self._document: EditedDocument | None = None
        self._suggestion: _RunningSuggestion | None = None  # for the latest change, until its task ends
        self._anticipation: asyncio.Task[None] | None = None  # for the cursor's latest arrival
        self._open_call: OpenCall | None = None
        self._session = ""  # the document's, which outlasts it
        self._closed_by: BaseException | None = None
        self._write_error: OSError | None = None  # after one, gRPC takes no further write
        self._waiting_reader: asyncio.Task[Any] | None = None  # the call's task, while `close` may interrupt it

    async def serve(self, read: Read) -> None:
        shared = self._shared
        try:
            with shared.gate.open_stream(self._call, self._key, self.close) as open_call:
                self._open_call = open_call
                self._count_memory()
                first = await self._next_message(read, shared.open_timeout)
                if first is None or not first.HasField("open"):
                    raise invalid("the first message must be an Open")
                await self._open(first.open, open_call)
                del first  # it holds the whole text
                log_opened_document(self._call, self._key)
                await self._replies.send_headers()
                while await self._handle_next(read, open_call):
                    pass
                if self._suggestion:
                    await self._suggestion.task  # a client that has sent its last change still gets the answer
        except RequestError:
            await self._stop_suggestion()  # the status must not overtake one of its messages
            raise
        finally:
            shared.documents.remove(self._key.digest, self)
            if self._suggestion:
                self._suggestion.task.cancel()
            self._stop_anticipating()
            if self._session and self._open_call and self._open_call.admitted:
                shared.pipeline.on_session_closed(self._open_call.admitted, self._session)

    def close(self, error: BaseException) -> None:
        """Forgets the document. The call ends with `error` after its running suggestion, or at its next message."""
        self._document = None
        self._closed_by = self._closed_by or error
        self._interrupt_reader_if_closed()

    def _interrupt_reader_if_closed(self) -> None:
        reader = self._waiting_reader
        if self._closed_by and reader and not self._suggestion and reader is not asyncio.current_task():
            self._waiting_reader = None
            reader.cancel()

    def _count_memory(self, message_bytes: int = 0) -> None:
        """It may close this stream, or others, to make room."""
        if not self._closed_by:
            document_bytes = self._document.size_bytes if self._document else 0
            self._shared.documents.note_use(self._key.digest, self, document_bytes + message_bytes)

    async def _next_message(self, read: Read, patience: SharedTimeout) -> Any:
        """None once the client has sent its last."""
        if self._closed_by and not self._suggestion:
            raise self._closed_by
        reader = self._waiting_reader = asyncio.current_task()
        assert reader
        try:
            message = await self._receive(read, patience)
        except asyncio.CancelledError:
            was_interrupted = self._waiting_reader is None
            if not was_interrupted or reader.uncancel():  # gRPC cancels the task when its client leaves
                raise
        finally:
            self._waiting_reader = None
        if self._closed_by:
            raise self._closed_by
        return message

    async def _receive(self, read: Read, patience: SharedTimeout) -> Any:
        try:
            with patience:
                data = await read()
        except TimeoutError:
            reason = f"no message came for {patience.seconds:g} s; open the document again"
            raise RequestError(Fault.DOCUMENT_CLOSED, reason) from None
        if data is grpc.aio.EOF:
            return None
        self._count_memory(len(data))
        if self._closed_by:
            return None
        await self._pacer.spend(len(data))
        message = await offload_if_large(len(data), parse_message, data, pb.EditRequest)
        await self._pacer.spend(work_beyond_bytes(message))
        return message

    async def _handle_next(self, read: Read, open_call: OpenCall) -> bool:
        message = await self._next_message(read, self._shared.idle_timeout)
        if message is None:
            return False
        open_call.key = self._shared.gate.authenticate(self._call)  # it may have been revoked or changed meanwhile
        if message.HasField("change"):
            change = message.change
            if change.edits or change.removed_files or change.HasField("cursor") or change.HasField("moved_to"):
                self._stop_anticipating()
            await self._supersede()
            await self._change(change, open_call)
        elif message.HasField("report"):
            self._shared.acceptance.report(read_report(message.report, open_call.key.tenant))
            self._count_memory()
        elif message.HasField("open"):
            self._stop_anticipating()
            await self._supersede()
            await self._open(message.open, open_call)
        else:
            raise invalid("a message must have open, change or report")
        return True

    async def _open(self, opening: Any, open_call: OpenCall) -> None:
        earlier = self._document  # it is indexed now, for the workspace
        size = opening.ByteSize() + (REDACTION_COST * earlier.document.length if earlier else 0)
        document = await offload_if_large(size, EditedDocument, opening, earlier)
        await self._shared.pipeline.admit(document.options, open_call, time.monotonic())
        if not self._closed_by:
            self._document, self._session = document, document.session
            self._count_memory()
            position = opening.moved_to if opening.HasField("moved_to") else document.first_position()
            self._anticipate_soon(document, position, open_call)

    async def _change(self, change: Any, open_call: OpenCall) -> None:
        document, call = self._document, self._call
        if document is None:
            return  # it has just been closed
        size = change.ByteSize() * (REDACTION_COST if change.files else 1) + ITEM_BYTES * len(change.edits)
        await offload_if_large(size, document.apply, change)
        if change.HasField("options"):
            await self._shared.pipeline.admit(document.options, open_call, time.monotonic())
            self._session = document.session
        self._count_memory()
        if change.HasField("cursor") and not self._closed_by:
            assert open_call.admitted
            request, window = document.request_at(change.cursor, open_call.admitted.uses_workspace)
            own_call = self._shared.gate.new_call(call.protocol, call.peer, call.headers)
            writer = SuggestionWriter(self._replies, own_call.id, document.version, window)
            task = asyncio.create_task(self._suggest(request, own_call, time.monotonic(), writer, document))
            self._suggestion = _RunningSuggestion(task, writer)
        elif change.HasField("moved_to") and not self._closed_by:
            self._anticipate_soon(document, change.moved_to, open_call)

    def _anticipate_soon(self, document: EditedDocument, position: int, open_call: OpenCall) -> None:
        document.check_position(position)
        if open_call.admitted and open_call.admitted.answer_within_ms:
            self._anticipation = asyncio.create_task(self._anticipate(position, open_call))

    async def _anticipate(self, position: int, open_call: OpenCall) -> None:
        await asyncio.sleep(_SETTLING_S)
        await self._pacer.spend(ANTICIPATION_BYTES)
        if self._document and open_call.admitted:
            request, _ = self._document.request_at(position, open_call.admitted.uses_workspace)
            with suppress(RequestError):  # nothing was asked. A request at this position will be told what is wrong.
                await self._shared.pipeline.anticipate(request, open_call)

    def _stop_anticipating(self) -> None:
        if self._anticipation:
            self._anticipation.cancel()
            self._anticipation = None

    async def _suggest(
        self, request: CompletionRequest, call: Call, arrived: float, writer: SuggestionWriter, edited: EditedDocument
    ) -> None:
        def respond(completion: Completion) -> Awaitable[None]:
            timing = completion.prepared.timing
            if timing.excerpt:
                writer.window = writer.window.narrowed(timing.excerpt, edited.document)
            elif timing.within_s:
                edited.note_served_in_time()
            return write_responses(writer.write, completion)

        try:
            try:
                with self._shared.gate.open_completion(call) as open_call:
                    await self._shared.pipeline.complete(request, open_call, arrived, respond)
            except RequestError as error:
                await writer.write_error(error)
        except CLIENT_GONE as error:
            self._write_error = error
            self.close(error)
        finally:
            self._suggestion = None
            self._interrupt_reader_if_closed()

    async def _supersede(self) -> None:
        if writer := await self._stop_suggestion():
            await writer.write_cancelled()

    async def _stop_suggestion(self) -> SuggestionWriter | None:
        """Returns its writer if its last message is still to be sent."""
        suggestion = self._suggestion
        if suggestion:
            suggestion.writer.stop(suggestion.task)
            await asyncio.wait([suggestion.task])
            self._suggestion = None  # a task that is cancelled before it starts does not do this itself
        if self._write_error:
            raise self._write_error
        return suggestion.writer if suggestion and not suggestion.writer.is_over else None
