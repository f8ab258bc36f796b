"""An open document, for threads and for asyncio."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator
from contextlib import aclosing, closing, suppress
from typing import Any, Self

import grpc

from foretype.client.base_document import BaseDocument, EditCall, Event, is_last
from foretype.client.document_state import DocumentState
from foretype.client.results import Completion, ForetypeError, join_responses
from foretype.v1 import completion_pb2 as pb

_CLOSE_WITHIN_S = 2.0


class Document(BaseDocument):
    """Any thread may use it. A request supersedes the one before, which then ends as "cancelled"."""

    _reader: threading.Thread

    def __init__(self, state: DocumentState, stub: Any, metadata: Any) -> None:
        super().__init__(state, stub, metadata)
        self.prepare()

    def complete(self, cursor: int) -> Completion:
        responses: list[pb.EditResponse] = []
        for response in self._responses(cursor, may_restart=True):
            if response is None:
                responses.clear()
            else:
                responses.append(response)
        return _join(responses)

    def stream(self, cursor: int) -> Generator[pb.CompleteResponse, None, None]:
        """Closing the generator cancels the suggestion. If its stream is lost after it has begun, it raises."""
        with closing(self._responses(cursor, may_restart=False)) as responses:
            yield from (response.suggestion for response in responses if response)

    def close(self) -> None:
        if call := self._hang_up():
            self._reader.join(_CLOSE_WITHIN_S)
            call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _responses(self, cursor: int, may_restart: bool) -> Generator[pb.EditResponse | None, None, None]:
        """None means that the suggestion starts again."""
        ask = self._begin(cursor)
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        has_begun = False
        try:
            self._send(ask, events.put)
            while True:
                event = events.get()
                if isinstance(event, pb.EditResponse):
                    has_begun = True
                    yield _checked(event)
                    if is_last(event):
                        return
                elif has_begun and not may_restart:
                    raise event
                else:
                    time.sleep(self._pause_before_reopening(ask, event))
                    yield None
                    self._send(ask, events.put)
        finally:
            self._abandon(ask)

    def _connect(self) -> EditCall:
        outgoing: queue.SimpleQueue[pb.EditRequest | None] = queue.SimpleQueue()
        responses = self._stub.Edit(iter(outgoing.get, None), metadata=self._metadata)
        call = EditCall(outgoing.put, responses.cancel)

        def read() -> None:
            try:
                for response in responses:
                    self._on_response(call, response)
                self._on_end(call, None)
            except grpc.RpcError as error:
                self._on_end(call, error)
            outgoing.put(None)  # gRPC's thread is waiting for the next message

        self._reader = threading.Thread(target=read, name="foretype-document", daemon=True)
        self._reader.start()
        return call


class AsyncDocument(BaseDocument):
    """The same for asyncio. Cancelling the task cancels its suggestion."""

    _reader: asyncio.Task[None]

    async def complete(self, cursor: int) -> Completion:
        responses: list[pb.EditResponse] = []
        async for response in self._responses(cursor, may_restart=True):
            if response is None:
                responses.clear()
            else:
                responses.append(response)
        return _join(responses)

    async def stream(self, cursor: int) -> AsyncGenerator[pb.CompleteResponse, None]:
        async with aclosing(self._responses(cursor, may_restart=False)) as responses:
            async for response in responses:
                if response:
                    yield response.suggestion

    async def close(self) -> None:
        if call := self._hang_up():
            await asyncio.wait([self._reader], timeout=_CLOSE_WITHIN_S)
            call.cancel()

    async def __aenter__(self) -> Self:
        self.prepare()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _responses(self, cursor: int, may_restart: bool) -> AsyncGenerator[pb.EditResponse | None, None]:
        ask = self._begin(cursor)
        events: asyncio.Queue[Event] = asyncio.Queue()
        has_begun = False
        try:
            self._send(ask, events.put_nowait)
            while True:
                event = await events.get()
                if isinstance(event, pb.EditResponse):
                    has_begun = True
                    yield _checked(event)
                    if is_last(event):
                        return
                elif has_begun and not may_restart:
                    raise event
                else:
                    await asyncio.sleep(self._pause_before_reopening(ask, event))
                    yield None
                    self._send(ask, events.put_nowait)
        finally:
            self._abandon(ask)

    def _connect(self) -> EditCall:
        outgoing: asyncio.Queue[pb.EditRequest | None] = asyncio.Queue()

        async def messages() -> AsyncIterator[pb.EditRequest]:
            while message := await outgoing.get():
                yield message

        responses = self._stub.Edit(messages(), metadata=self._metadata)
        call = EditCall(outgoing.put_nowait, responses.cancel)

        async def read() -> None:
            failure = None
            try:
                with suppress(asyncio.CancelledError):  # how grpc.aio reports that the channel has been closed
                    async for response in responses:
                        self._on_response(call, response)
            except grpc.RpcError as error:
                failure = error
            self._on_end(call, failure)
            outgoing.put_nowait(None)

        self._reader = asyncio.create_task(read())
        return call


def _checked(response: pb.EditResponse) -> pb.EditResponse:
    if response.HasField("error"):
        raise ForetypeError(response.error)
    return response


def _join(responses: list[pb.EditResponse]) -> Completion:
    first = responses[0]
    return join_responses([each.suggestion for each in responses], first.window if first.HasField("window") else None)
