"""What a caller gets: a whole completion, or an error."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from foretype.v1 import completion_pb2 as pb

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_BROKEN_CONNECTION = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class ForetypeError(Exception):
    """`reason` is a code such as "rate_limited". It is empty for an error that no gateway sent."""

    def __init__(self, error: Any) -> None:
        """From a call's error, or from an editing stream's SuggestionError."""
        facts = error if isinstance(error, pb.SuggestionError) else _read_status(error)
        super().__init__(facts.message)
        self.code: grpc.StatusCode = _CODES[facts.code]
        self.reason = facts.reason.lower()
        self.request_id = facts.request_id
        self.retry_after_s = facts.retry_after_ms / 1000 if facts.HasField("retry_after_ms") else None

    @property
    def is_connection_error(self) -> bool:
        return not self.reason and self.code in _BROKEN_CONNECTION


def _read_status(error: Any) -> pb.SuggestionError:
    metadata = dict((*(error.initial_metadata() or ()), *(error.trailing_metadata() or ())))
    info = error_details_pb2.ErrorInfo()
    for detail in status_pb2.Status.FromString(metadata.get("grpc-status-details-bin", b"")).details:
        detail.Unpack(info)  # which leaves it alone for a detail of another type
    return pb.SuggestionError(
        code=error.code().value[0],
        reason=info.reason,
        message=error.details(),
        retry_after_ms=int(metadata["retry-after-ms"]) if "retry-after-ms" in metadata else None,
        request_id=metadata.get("x-request-id"),
    )


@dataclass(frozen=True)
class Choice:
    text: str
    token_ids: list[int]
    logprobs: list[pb.TokenLogprob]
    finish_reason: str  # "stop", "length" or "cancelled"
    probability: float | None = field(default=None, kw_only=True)  # with `ranked`
    replaces: str = field(default="", kw_only=True)  # the end of the prompt that a phrase's text takes the place of


@dataclass(frozen=True)
class Completion(Choice):
    """The first choice, with what belongs to the whole request."""

    choices: list[Choice]
    usage: pb.Usage
    timings: pb.Timings
    request_id: str
    model: str = ""
    revision: str = ""
    window: pb.Window | None = None  # of a document


def join_responses(responses: list[pb.CompleteResponse], window: pb.Window | None = None) -> Completion:
    count = max(response.index for response in responses) + 1
    choices = [_choice(response for response in responses if response.index == index) for index in range(count)]
    last = responses[-1]
    totals = {name: getattr(last, name) for name in ("usage", "timings", "request_id", "model", "revision")}
    return Completion(**vars(choices[0]), choices=choices, window=window, **totals)


def _choice(responses: Iterable[pb.CompleteResponse]) -> Choice:
    whole, text = pb.CompleteResponse(), ""
    for response in responses:
        whole.MergeFrom(response)
        text += response.text
    reason = pb.FinishReason.Name(whole.finish_reason).removeprefix("FINISH_REASON_").lower()
    probability = whole.probability if whole.HasField("probability") else None
    tokens, logprobs = list(whole.token_ids), list(whole.logprobs)
    return Choice(text, tokens, logprobs, reason, probability=probability, replaces=whole.replaces)
