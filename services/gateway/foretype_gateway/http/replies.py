"""JSON replies, and errors as JSON, also for a request that never reaches a route."""

import logging
import math
import sys
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from foretype.protocol.errors import Fault, RequestError, invalid
from foretype.startup.network import join_address
from foretype_gateway.access.call import Call
from foretype_gateway.http.adapter import error_json
from foretype_gateway.request_log import log_refusal

log = logging.getLogger("foretype.gateway")

_STATUSES = {
    Fault.INVALID: 400,
    Fault.UNAUTHENTICATED: 401,
    Fault.FORBIDDEN: 403,
    Fault.UNKNOWN_MODEL: 404,
    Fault.CANCELLED_BY_OPERATOR: 410,  # not 409, which the openai package would send again
    Fault.TOO_LARGE: 413,
    Fault.RATE_LIMITED: 429,
    Fault.OVERLOADED: 429,
    Fault.INTERNAL: 500,
    Fault.UNAVAILABLE: 503,
    Fault.DEADLINE: 504,
}


def peer_of(http: web.BaseRequest) -> str:
    address = http.transport and http.transport.get_extra_info("peername")
    return join_address(*address[:2]) if address else ""


def json_reply(value: object, status: int = 200) -> web.Response:
    # Compact, as llama.vim drops a reply with a space after "content":.
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def error_reply(
    error: RequestError, status: int | None = None, as_text: bool = False, request_id: str = ""
) -> web.Response:
    """Ollama's clients need the error `as_text`."""
    response = json_reply({"error": str(error) if as_text else error_json(error)}, status or _STATUSES[error.fault])
    if request_id:
        response.headers["X-Request-Id"] = request_id
    if error.retry_after_s is not None:
        response.headers["Retry-After"] = str(max(math.ceil(error.retry_after_s), 1))
        response.headers["Retry-After-Ms"] = str(math.ceil(error.retry_after_s * 1000))
    if error.fault is Fault.UNAUTHENTICATED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


class Connection(web.RequestHandler):
    """Replaces aiohttp's error handling, which replies in plain text and logs the request, with its key or prompt."""

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        if isinstance(exc, HttpProcessingError):
            error = invalid(f"the request is not HTTP that this gateway can read ({type(exc).__name__})")
            log_refusal(Call("", "http", peer_of(request), {}), None, "", error)
        else:
            error = RequestError(Fault.INTERNAL, "internal error; the gateway's log has it")
            log.error("a request failed", exc_info=exc)
        if request.writer.output_size:
            raise ConnectionError("a part of the response has been sent")
        response = error_reply(error, status)
        response.force_close()
        return response

    def log_exception(self, *args: Any, **options: Any) -> None:
        # The route has already refused a broken body. aiohttp raises the same error again as it discards the rest.
        if not isinstance(sys.exception(), web.RequestPayloadError | HttpProcessingError):
            super().log_exception(*args, **options)
