"""The client's side of an editing stream, with or without asyncio. The next request reopens a lost stream."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Unpack

import grpc

from foretype.client.document_state import DocumentState
from foretype.client.repeats import Repeats
from foretype.client.requests import Options, Outcome, report_request
from foretype.client.results import ForetypeError
from foretype.v1 import completion_pb2 as pb

REOPEN_FOR_S = 20.0  # as long as a gateway waits for a lost worker
_LONGEST_PAUSE_S = 0.5
_ENDED = pb.SuggestionError(code=grpc.StatusCode.CANCELLED.value[0], message="the stream has ended")

Event = pb.EditResponse | ForetypeError  # an error here is the end of the call


@dataclass
class EditCall:
    send: Callable[[pb.EditRequest | None], None]  # None is the end of the client's messages
    cancel: Callable[[], object]
    listeners: dict[int, Callable[[Event], None]] = field(default_factory=dict)  # by the version that they await


@dataclass
class _Ask:
    """One request for a suggestion, which may be sent on several calls in turn."""

    cursor: int
    version: int = 0
    lost_at: float | None = None
    repeats: Repeats = field(default_factory=Repeats)  # while the document has never been open


class BaseDocument(ABC):
    def __init__(self, state: DocumentState, stub: Any, metadata: Any) -> None:
        self._state = state
        self._stub, self._metadata = stub, metadata
        self._call: EditCall | None = None
        self._latest: _Ask | None = None  # until an edit or another request makes it stale
        self._has_been_open = False
        self._is_closed = False
        self._lock = threading.RLock()

    @property
    def text(self) -> str:
        with self._lock:
            return self._state.document.text

    @property
    def has_stream(self) -> bool:
        """Without one, the next message carries the whole text."""
        return self._call is not None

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

    def switch_to(self, text: str, **options: Unpack[Options]) -> None:
        """Turns to another file, whose `path` is among the options. The one before stays in the workspace."""
        with self._lock:
            self._state.switch_to(text, options)
            self._latest = None

    def set_files(self, files: Mapping[str, str | None]) -> None:
        """Adds other files to the workspace by their paths, the most useful last. None removes one."""
        with self._lock:
            self._state.set_files(files)

    def prepare(self) -> None:
        """Sends the text and the files unless the server has them, so that it can prepare the document's start."""
        with self._lock:
            if self._call is None or self._state.has_unsent_text:
                self._send_change(None)

    def move_to(self, cursor: int) -> None:
        """Says that the cursor has arrived there, so that the server can prepare. It asks for nothing."""
        with self._lock:
            self._state.document.check_position(cursor)
            self._latest = None
            self._send_change(None, moved_to=cursor)

    def set_options(self, **options: Unpack[Options]) -> None:
        """Changes these options, such as context_files, and keeps the others."""
        with self._lock:
            self._state.set_options(options)

    def report(self, request_id: str, outcome: Outcome, index: int = 0, characters: int | None = None) -> None:
        """As the client's own, but it does not wait, and is lost if the stream is."""
        message = pb.EditRequest(report=report_request(request_id, outcome, index, characters))
        with self._lock:
            self._open().send(message)

    @abstractmethod
    def _connect(self) -> EditCall: ...

    def _open(self) -> EditCall:
        with self._lock:
            return self._call or self._send_change(None)

    def _send_change(self, cursor: int | None, moved_to: int | None = None) -> EditCall:
        if self._is_closed:
            raise ValueError("the document is closed")
        if self._call is None:
            self._call = self._connect()
            self._state.start_over()
        for message in self._state.messages(cursor, moved_to):
            self._call.send(message)
        return self._call

    def _begin(self, cursor: int) -> _Ask:
        with self._lock:
            self._state.document.check_position(cursor)
            self._latest = _Ask(cursor)
            return self._latest

    def _send(self, ask: _Ask, listener: Callable[[Event], None]) -> None:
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
        is_lost = error.is_connection_error
        if is_lost and not self._has_been_open:
            return ask.repeats.pause_after(error)
        is_out_of_step = error.reason == "out_of_step" and ask.lost_at is None
        ask.lost_at = ask.lost_at or time.monotonic()
        waited_s = time.monotonic() - ask.lost_at
        may_help = is_lost or is_out_of_step or error.reason in ("document_closed", "unavailable")
        if not may_help or waited_s > REOPEN_FOR_S:
            raise error
        return min(waited_s, _LONGEST_PAUSE_S)

    def _on_response(self, call: EditCall, response: pb.EditResponse) -> None:
        with self._lock:
            self._has_been_open = True
            listener = call.listeners.get(response.version)
            if is_last(response):
                call.listeners.pop(response.version, None)
        if listener:
            listener(response)

    def _on_end(self, call: EditCall, error: grpc.RpcError | None) -> None:
        ending = ForetypeError(error or _ENDED)
        with self._lock:
            self._has_been_open |= bool(ending.request_id)
            if self._call is call:
                self._call = None
            for listener in call.listeners.values():
                listener(ending)

    def _hang_up(self) -> EditCall | None:
        """Ends the call in order, so that the server still reads the last reports."""
        with self._lock:
            call = self._call
            if call and call.listeners:
                self._send_change(None)
            if call:
                call.send(None)
            self._call, self._latest, self._is_closed = None, None, True
            return call


def is_last(response: pb.EditResponse) -> bool:
    return response.HasField("error") or response.suggestion.HasField("usage")
