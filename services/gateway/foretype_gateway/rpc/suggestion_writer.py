"""Writes one suggestion's messages to an editing stream, so that it ends exactly once however it is stopped."""

import asyncio

from foretype.protocol.errors import RequestError
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.editors.document_window import DocumentWindow
from foretype_gateway.rpc.replies import Replies, to_suggestion_error


class SuggestionWriter:
    def __init__(self, replies: Replies, request_id: str, version: int, window: DocumentWindow) -> None:
        self._replies = replies
        self._request_id = request_id
        self._version = version
        self.window = window  # it may be narrowed until the first message, which alone has it
        self._has_sent_window = False
        self._is_writing = False
        self._stops_after_write = False
        self.is_over = False  # its last message has been sent, or is on its way

    async def write(self, response: pb.CompleteResponse) -> None:
        self.is_over = response.HasField("usage")
        await self._write(pb.EditResponse(version=self._version, suggestion=response))

    async def write_error(self, error: RequestError) -> None:
        self.is_over = True
        refusal = to_suggestion_error(error, self._request_id)
        await self._write(pb.EditResponse(version=self._version, error=refusal))

    async def write_cancelled(self) -> None:
        response = pb.CompleteResponse(request_id=self._request_id, usage=pb.Usage(), timings=pb.Timings())
        response.finish_reason = pb.FINISH_REASON_CANCELLED
        await self.write(response)

    def stop(self, task: asyncio.Task[None]) -> None:
        """Cancels the task that uses this writer. gRPC cannot take a write back, so one that has begun ends first."""
        if self._is_writing:
            self._stops_after_write = True
        elif not self.is_over:
            task.cancel()

    async def _write(self, response: pb.EditResponse) -> None:
        if not self._has_sent_window:
            window, self._has_sent_window = self.window, True
            response.window.CopyFrom(pb.Window(start=window.start, end=window.end, middle_lines=window.middle_lines))
        self._is_writing = True
        try:
            await self._replies.write(response)
        finally:
            self._is_writing = False
        if self._stops_after_write and not self.is_over:
            raise asyncio.CancelledError
