"""The two kinds of error that users see."""

from enum import StrEnum


class StartupError(Exception):
    """A service or command cannot start. The message is one line that says what to do."""


class Fault(StrEnum):
    """Why a request was not answered. Each front end maps these to its own status codes."""

    INVALID = "invalid_request"
    UNKNOWN_MODEL = "model_not_found"
    UNAUTHENTICATED = "invalid_api_key"
    FORBIDDEN = "forbidden"
    TOO_LARGE = "too_large"
    RATE_LIMITED = "rate_limited"
    OVERLOADED = "overloaded"
    DEADLINE = "deadline_exceeded"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"
    CANCELLED_BY_OPERATOR = "cancelled_by_operator"
    # These two end an editing stream, whose client may open the document again.
    OUT_OF_STEP = "out_of_step"
    DOCUMENT_CLOSED = "document_closed"


class RequestError(Exception):
    """Ends one request. The message goes to its client, so it never quotes a prompt."""

    def __init__(self, fault: Fault, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.fault = fault
        self.retry_after_s = retry_after_s


def invalid(message: str) -> RequestError:
    return RequestError(Fault.INVALID, message)
