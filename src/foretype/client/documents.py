"""An open document: the client's side of an editing stream. If the stream is lost, the next request opens it again."""

import asyncio
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, field
from typing import Any, Self, Unpack

import grpc

from foretype.client.document_state import DocumentState
from foretype.client.requests import Options, Outcome, report_request
from foretype.client.results import Completion, ForetypeError, join_responses
from foretype.v1 import completion_pb2 as pb

REOPEN_FOR_S = 20.0  # as long as a gateway waits for a lost worker
_LONGEST_PAUSE_S = 0.5
_CLOSE_WITHIN_S = 2.0
_ENDED = pb.SuggestionError(code=grpc.StatusCode.CANCELLED.value[0], message="the stream has ended")

_Event = pb.EditResponse | ForetypeError  # an error here is the end of the call


@dataclass
class _Call:
    send: Callable[[pb.EditRequest | None], None]  # None is the end of the client's messages
    cancel: Callable[[], object]
    listeners: dict[int, Callable[[_Event], None]] = field(default_factory=dict)  # by the version that they await


@dataclass
class _Ask:
    """One request for a suggestion, which may be sent on several calls in turn."""

    cursor: int
    version: int = 0
    lost_at: float | None = None


class _BaseDocument(ABC):
    def __init__(self, state: DocumentState, stub: Any, metadata: Any) -> None:
        self._state = state
        self._stub, self._metadata = stub, metadata
        self._call: _Call | None = None
        self._latest: _Ask | None = None  # until an edit or another request makes it stale
        self._has_been_open = False
        self._is_closed = False
        self._lock = threading.RLock()

    @property
    def text(self) -> str:
        with self._lock:
            return self._state.document.text

    def edit(self, position: int, deleted: int, text: str) -> None:
        """Replaces `deleted` positions with `text`. Edits are sent with the next request."""
        with self._lock:
            self._state.edit(position, deleted, text)
            self._latest = None

    def set_text(self, text: str) -> None:
        """For an editor that does not say what has changed. Only the difference is sent."""
        with self._lock:
            self._state.set_text(text)
            self._latest = None

    def set_options(self, **options: Unpack[Options]) -> None:
        """Changes these options, such as context_files, and keeps the others."""
        with self._lock:
            self._state.set_options(options)

    def report(self, request_id: str, outcome: Outcome, index: int = 0, characters: int | None = None) -> None:
        """As the client's own, but it does not wait, and is lost if the stream is."""
        message = pb.EditRequest(report=report_request(request_id, outcome, index, characters))
        with self._lock:
            (self._call or self._send_change(None)).send(message)

    @abstractmethod
    def _connect(self) -> _Call: ...

    def _send_change(self, cursor: int | None) -> _Call:
        if self._is_closed:
            raise ValueError("the document is closed")
        if self._call is None:
            self._call = self._connect()
            self._state.start_over()
        for message in self._state.messages(cursor):
            self._call.send(message)
        return self._call

    def _begin(self, cursor: int) -> _Ask:
        with self._lock:
            self._state.document.check_position(cursor)
            self._latest = _Ask(cursor)
            return self._latest

    def _send(self, ask: _Ask, listener: Callable[[_Event], None]) -> None:
        with self._lock:
            if ask is self._latest:
                call = self._send_change(ask.cursor)
                ask.version = self._state.version
                call.listeners[ask.version] = listener
            else:  # it has become stale while its stream was lost
                cancelled = pb.CompleteResponse(finish_reason=pb.FINISH_REASON_CANCELLED, usage=pb.Usage())
                listener(pb.EditResponse(suggestion=cancelled))

    def _abandon(self, ask: _Ask) -> None:
        """Stops its work, if it is still running."""
        with self._lock:
            if self._call and self._call.listeners.pop(ask.version, None) and ask.version == self._state.version:
                self._send_change(None)

    def _pause_before_reopening(self, ask: _Ask, error: ForetypeError) -> float:
        """Raises the error if opening the document again would not help, or has been tried for long enough."""
        is_lost = error.is_connection_error and self._has_been_open
        is_out_of_step = error.reason == "out_of_step" and ask.lost_at is None
        ask.lost_at = ask.lost_at or time.monotonic()
        waited_s = time.monotonic() - ask.lost_at
        may_help = is_lost or is_out_of_step or error.reason in ("document_closed", "unavailable")
        if not may_help or waited_s > REOPEN_FOR_S:
            raise error
        return min(waited_s, _LONGEST_PAUSE_S)

    def _on_response(self, call: _Call, response: pb.EditResponse) -> None:
        with self._lock:
            self._has_been_open = True
            listener = call.listeners.get(response.version)
            if _is_last(response):
                call.listeners.pop(response.version, None)
        if listener:
            listener(response)

    def _on_end(self, call: _Call, error: grpc.RpcError | None) -> None:
        ending = ForetypeError(error or _ENDED)
        with self._lock:
            self._has_been_open |= bool(ending.request_id)
            if self._call is call:
                self._call = None
            for listener in call.listeners.values():
                listener(ending)

    def _hang_up(self) -> _Call | None:
        """Ends the call in order, so that the server still reads the last reports."""
        with self._lock:
            call = self._call
            if call and call.listeners:
                self._send_change(None)
            if call:
                call.send(None)
            self._call, self._latest, self._is_closed = None, None, True
            return call


class Document(_BaseDocument):
    """Any thread may use it. A request supersedes the one before, which then ends as "cancelled"."""

    _reader: threading.Thread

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
        events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        has_begun = False
        try:
            self._send(ask, events.put)
            while True:
                event = events.get()
                if isinstance(event, pb.EditResponse):
                    has_begun = True
                    yield _checked(event)
                    if _is_last(event):
                        return
                elif has_begun and not may_restart:
                    raise event
                else:
                    time.sleep(self._pause_before_reopening(ask, event))
                    yield None
                    self._send(ask, events.put)
        finally:
            self._abandon(ask)

    def _connect(self) -> _Call:
        outgoing: queue.SimpleQueue[pb.EditRequest | None] = queue.SimpleQueue()
        responses = self._stub.Edit(iter(outgoing.get, None), metadata=self._metadata)
        call = _Call(outgoing.put, responses.cancel)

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


class AsyncDocument(_BaseDocument):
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
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _responses(self, cursor: int, may_restart: bool) -> AsyncGenerator[pb.EditResponse | None, None]:
        ask = self._begin(cursor)
        events: asyncio.Queue[_Event] = asyncio.Queue()
        has_begun = False
        try:
            self._send(ask, events.put_nowait)
            while True:
                event = await events.get()
                if isinstance(event, pb.EditResponse):
                    has_begun = True
                    yield _checked(event)
                    if _is_last(event):
                        return
                elif has_begun and not may_restart:
                    raise event
                else:
                    await asyncio.sleep(self._pause_before_reopening(ask, event))
                    yield None
                    self._send(ask, events.put_nowait)
        finally:
            self._abandon(ask)

    def _connect(self) -> _Call:
        outgoing: asyncio.Queue[pb.EditRequest | None] = asyncio.Queue()

        async def messages() -> AsyncIterator[pb.EditRequest]:
            while message := await outgoing.get():
                yield message

        responses = self._stub.Edit(messages(), metadata=self._metadata)
        call = _Call(outgoing.put_nowait, responses.cancel)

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


def _is_last(response: pb.EditResponse) -> bool:
    return response.HasField("error") or response.suggestion.HasField("usage")


def _checked(response: pb.EditResponse) -> pb.EditResponse:
    if response.HasField("error"):
        raise ForetypeError(response.error)
    return response


def _join(responses: list[pb.EditResponse]) -> Completion:
    first = responses[0]
    return join_responses([each.suggestion for each in responses], first.window if first.HasField("window") else None)
