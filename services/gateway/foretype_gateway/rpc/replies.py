"""What a gRPC call is sent: its id in the first metadata, its messages, and its error with google.rpc's details."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2 as details
from google.rpc import status_pb2

from foretype.protocol.errors import Fault, RequestError
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.offload import offload_if_large
from foretype_gateway.response.completion import Completion
from foretype_gateway.rpc.translate import to_response
from foretype_gateway.timeouts import SharedTimeout

ERROR_DOMAIN = "foretype"

# A gRPC client never retries a call whose headers have come. So they wait until the scheduler would have refused.
_HEADERS_AFTER_S = 0.25
_LONGEST_MESSAGE = 800  # characters. It is sent twice, and clients take only 8 KB of metadata.

_CODES = {
    Fault.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Fault.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Fault.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Fault.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Fault.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Fault.RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Fault.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Fault.DEADLINE: grpc.StatusCode.DEADLINE_EXCEEDED,
    Fault.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Fault.INTERNAL: grpc.StatusCode.INTERNAL,
    Fault.CANCELLED_BY_OPERATOR: grpc.StatusCode.FAILED_PRECONDITION,  # a code that no client retries
    Fault.OUT_OF_STEP: grpc.StatusCode.ABORTED,
    Fault.DOCUMENT_CLOSED: grpc.StatusCode.ABORTED,
}


class Replies:
    def __init__(self, context: Any, request_id: str, write_timeout: SharedTimeout) -> None:
        self._context = context
        self._request_id = request_id
        self._write_timeout = write_timeout
        self._has_begun = False  # its headers have been sent, or are on their way
        self._early_headers: asyncio.Task[None] | None = None

    @contextmanager
    def headers_soon(self) -> Iterator[None]:
        """Around a call that may have to wait, so that its client knows the id meanwhile."""
        timer = asyncio.get_running_loop().call_later(_HEADERS_AFTER_S, self._send_headers_early)
        try:
            yield
        finally:
            timer.cancel()

    async def send_headers(self) -> None:
        if self._early_headers:
            await self._early_headers
        elif not self._has_begun:
            self._has_begun = True
            await self._send_headers()

    async def write(self, message: Message) -> None:
        try:
            with self._write_timeout:
                if self._early_headers or not self._has_begun:
                    await self.send_headers()
                await self._context.write(message)
        except grpc.aio.InternalError:  # raised if the call ends during the write
            raise ConnectionResetError from None

    async def give_up(self) -> None:
        await self._context.abort(grpc.StatusCode.CANCELLED, "the client stopped reading")

    async def abort(self, error: RequestError) -> None:
        """An error that is worth retrying goes without headers if it can, and has the id in its only metadata."""
        if error.retry_after_s is None or self._has_begun:
            await self.send_headers()
        refusal = to_suggestion_error(error, self._request_id)
        status = status_pb2.Status(code=refusal.code, message=refusal.message)
        status.details.add().Pack(details.ErrorInfo(reason=refusal.reason, domain=ERROR_DOMAIN))
        status.details.add().Pack(details.RequestInfo(request_id=self._request_id))
        trailers: dict[str, str | bytes] = {"x-request-id": self._request_id}
        if refusal.HasField("retry_after_ms"):
            status.details.add().Pack(details.RetryInfo(retry_delay=timedelta(milliseconds=refusal.retry_after_ms)))
            trailers |= dict.fromkeys(("retry-after-ms", "grpc-retry-pushback-ms"), str(refusal.retry_after_ms))
        trailers["grpc-status-details-bin"] = status.SerializeToString()
        try:
            await self._context.abort(_CODES[error.fault], refusal.message, tuple(trailers.items()))
        except grpc.aio.InternalError:  # the call has just ended, as when its deadline passes on both sides at once
            raise asyncio.CancelledError from None

    def _send_headers_early(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._early_headers = asyncio.create_task(self._send_headers())

    async def _send_headers(self) -> None:
        with suppress(grpc.aio.BaseError):  # the call has ended, which its handler is told anyway
            await self._context.send_initial_metadata((("x-request-id", self._request_id),))


async def write_responses(write: Callable[[pb.CompleteResponse], Awaitable[None]], completion: Completion) -> None:
    while not completion.is_over:
        chunks = await completion.next_chunks()
        for chunk in chunks:
            is_last = completion.is_over and chunk is chunks[-1]
            if size := completion.logprobs_size([chunk]):
                await write(await offload_if_large(size, to_response, completion, chunk, is_last))
            else:
                await write(to_response(completion, chunk, is_last))


def to_suggestion_error(error: RequestError, request_id: str) -> pb.SuggestionError:
    wait_s = error.retry_after_s
    return pb.SuggestionError(
        code=_CODES[error.fault].value[0],
        reason=error.fault.value.upper(),
        message=str(error)[:_LONGEST_MESSAGE],
        retry_after_ms=None if wait_s is None else math.ceil(min(wait_s * 1000, 2**31 - 1)),
        request_id=request_id,
    )
