"""Checks a request, and settles what it leaves to its key and to the server."""

import time

from msgspec import Struct

from foretype.keys.file import ApiKey
from foretype.keys.scope import Scope
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.request import Priority
from foretype_gateway.access.call import Call
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.offload import offload_if_large
from foretype_gateway.request import CompletionRequest
from foretype_gateway.validation import MAX_DEADLINE_MS, validate


class Deadline(Struct, frozen=True):
    at: float  # on the monotonic clock
    allowed_ms: float

    @property
    def seconds_left(self) -> float:
        return self.at - time.monotonic()

    def error(self) -> RequestError:
        return RequestError(Fault.DEADLINE, f"the deadline of {self.allowed_ms:.0f} ms passed")


class AdmittedRequest(Struct, frozen=True, kw_only=True):
    request: CompletionRequest
    call: Call
    key: ApiKey
    scope: Scope
    session: str  # as the cluster knows it, within its scope; empty if the request has none
    model: ServedModel  # under its served name. A revision may have another tokenizer than this one.
    priority: Priority
    default_min_confidence: float
    size: int  # in characters and token ids, which decides whether work on it leaves the event loop
    arrived: float  # on the monotonic clock
    deadline: Deadline | None
    traceparent: str  # empty unless it is traced


class Admission:
    def __init__(self, catalog: Catalog, min_confidence: float | None) -> None:
        self._catalog = catalog
        self._min_confidence = min_confidence

    async def admit(
        self, request: CompletionRequest, call: Call, key: ApiKey, arrived: float, traceparent: str
    ) -> AdmittedRequest:
        model = self._catalog.models[self._catalog.resolve(request.model, request.plugin.sends_any_model_name)][0]
        size = request.size
        await offload_if_large(size, validate, request, len(model.vocabulary.pieces))
        scope = Scope.of(key, request.cache_salt)
        min_confidence = self._min_confidence if key.min_confidence is None else key.min_confidence
        return AdmittedRequest(
            request=request,
            call=call,
            key=key,
            scope=scope,
            session=scope.session(request.session),
            model=model,
            priority=key.allowed_priority(request.priority),
            default_min_confidence=request.plugin.default_min_confidence if min_confidence is None else min_confidence,
            size=size,
            arrived=arrived,
            deadline=_deadline(request, call, arrived),
            traceparent=traceparent,
        )


def _deadline(request: CompletionRequest, call: Call, arrived: float) -> Deadline | None:
    """The earlier of the request's own and its call's. A call's that is above the limit is capped, not refused."""
    allowed_ms = request.deadline_ms
    if call.timeout_s is not None:
        allowed_ms = min(max(1000 * call.timeout_s, 1), allowed_ms or MAX_DEADLINE_MS)
    return Deadline(arrived + allowed_ms / 1000, allowed_ms) if allowed_ms else None
