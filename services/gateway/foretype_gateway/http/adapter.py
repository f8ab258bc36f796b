"""What differs between the HTTP routes: how a body is read and how an answer is written."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from foretype.protocol.errors import RequestError
from foretype_gateway.http.bodies import Body
from foretype_gateway.request import CompletionRequest
from foretype_gateway.response.chunks import Chunk
from foretype_gateway.response.completion import Completion

Json = dict[str, Any]


class ApiAdapter(ABC):
    """Parses one request's body, and formats the answer to it. Each request gets a new one."""

    content_type: ClassVar[str] = "text/event-stream"
    end_of_stream: ClassVar[bytes] = b""
    body: Body

    @abstractmethod
    def __init__(self, data: bytes) -> None: ...

    @abstractmethod
    def request(self) -> CompletionRequest: ...

    @abstractmethod
    def whole(self, completion: Completion, chunks: list[Chunk]) -> Json | list[Json]: ...

    @abstractmethod
    def events(self, completion: Completion, chunk: Chunk) -> list[Json]: ...

    @abstractmethod
    def error_event(self, completion: Completion, error: RequestError) -> Json:
        """Shaped like any other event as well, since some clients panic on one that they cannot parse."""

    def closing_events(self, completion: Completion) -> list[Json]:
        return []

    def frame(self, event: Json) -> bytes:
        # twinny drops an event that has "data:" a second time, so inside the JSON that colon is escaped.
        return b"data: %s\n\n" % msgspec.json.encode(event).replace(b"data:", rb"data\u003a")


def entry_json(chunk: Chunk) -> Json:
    """What an entry of a ranked list has beside its text."""
    if chunk.probability is None:
        return {}
    return {"probability": chunk.probability} | ({} if chunk.replaces is None else {"replaces": chunk.replaces})


def error_json(error: RequestError) -> Json:
    return {"message": str(error), "type": error.fault, "code": error.fault, "param": None}
