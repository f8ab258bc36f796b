"""Checks a request, and settles what it leaves to its key and to the server."""

import time

from msgspec import Struct

from foretype.keys.file import ApiKey
from foretype.keys.scope import Scope
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.request import Priority
from foretype.startup.settings import GatewaySettings
from foretype.startup.watched_file import WatchedFile
from foretype.text.blocked import BlockedWords
from foretype.text.infill import Infill
from foretype_gateway.access.call import Call
from foretype_gateway.access.callers import Callers
from foretype_gateway.access.typed import without_typed
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.offload import offload_if_large
from foretype_gateway.request import CompletionRequest
from foretype_gateway.validation import MAX_DEADLINE_MS, validate, workspace_conflict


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
    answer_within_ms: float  # its own, or the default; 0 for none
    uses_workspace: bool
    blocked: tuple[BlockedWords, ...]  # its key's, the server's and its own
    size: int  # in characters and token ids, which decides whether work on it leaves the event loop
    arrived: float  # on the monotonic clock
    deadline: Deadline | None
    traceparent: str  # empty unless it is traced


class Admission:
    def __init__(self, catalog: Catalog, settings: GatewaySettings, blocked: WatchedFile[BlockedWords] | None) -> None:
        self._blocked = blocked
        self._callers = Callers(settings)
        self._catalog = catalog
        self._min_confidence = settings.min_confidence
        self._answer_within_ms = settings.answer_within_ms
        self._workspace = settings.workspace

    async def admit(
        self, request: CompletionRequest, call: Call, key: ApiKey, arrived: float, traceparent: str
    ) -> AdmittedRequest:
        model = self._catalog.models[self._catalog.resolve(request.model, key, request.plugin.sends_any_model_name)][0]
        size = request.size
        await offload_if_large(size, validate, request, len(model.vocabulary.pieces))
        if request.phrases:
            _check_may_use(key, request.phrases.name)
            request = await offload_if_large(size, without_typed, request)
        scope = Scope.of(key, request.cache_salt, self._callers.name(call))
        priority = key.allowed_priority(request.priority)
        answer_within_ms = self._time_to_aim_for(request, key, priority)
        if answer_within_ms and request.ending.max_tokens == 0 and not request.echo:
            # An editor's warm-up is of use only if it is whole, and nobody waits for it.
            answer_within_ms, priority = 0, Priority.BATCH
        return AdmittedRequest(
            request=request,
            call=call,
            key=key,
            scope=scope,
            session=scope.session(request.session),
            model=model,
            priority=priority,
            default_min_confidence=self._default_min_confidence(request, key),
            answer_within_ms=answer_within_ms,
            uses_workspace=self._uses_workspace(request, key),
            blocked=self._blocked_words(request, key),
            size=size,
            arrived=arrived,
            deadline=_deadline(request, call, arrived),
            traceparent=traceparent,
        )

    def _blocked_words(self, request: CompletionRequest, key: ApiKey) -> tuple[BlockedWords, ...]:
        lists = key.blocked
        if self._blocked and self._blocked.value:
            lists += (self._blocked.value,)
        if request.bad_words and (own := BlockedWords(request.bad_words)):
            lists += (own,)
        return lists

    def _default_min_confidence(self, request: CompletionRequest, key: ApiKey) -> float:
        clients_own = request.ending.min_confidence if request.ending.min_confidence_is_default else None
        choices = key.min_confidence, self._min_confidence, clients_own, request.plugin.default_min_confidence
        return next(each for each in choices if each is not None)

    def _uses_workspace(self, request: CompletionRequest, key: ApiKey) -> bool:
        if workspace_conflict(request):
            return False
        choices = request.workspace, key.workspace, self._workspace, request.plugin.default_workspace
        return next(each for each in choices if each is not None)

    def _time_to_aim_for(self, request: CompletionRequest, key: ApiKey, priority: Priority) -> float:
        """A default is only for a suggestion that a person waits for."""
        if request.ending.answer_within_ms is not None:
            return request.ending.answer_within_ms
        configured = self._answer_within_ms if key.answer_within_ms is None else key.answer_within_ms
        default = request.plugin.default_answer_within_ms if configured is None else configured
        if not default or priority is not Priority.INTERACTIVE or request.echo:
            return 0
        if request.ranked and not request.plugin.default_answer_within_ms:  # it is not known to be an editor's menu
            return 0
        return default if len(request.inputs) == 1 and isinstance(request.inputs[0], (str, Infill)) else 0


def _check_may_use(key: ApiKey, phrases: str) -> None:
    """The error is the same whether or not there is such a list."""
    if phrases and not key.may_use_phrases(phrases):
        reason = f"this key may not use the phrases {phrases!r}; name them in `phrases` of the key or of its tenant"
        raise RequestError(Fault.FORBIDDEN, reason)


def _deadline(request: CompletionRequest, call: Call, arrived: float) -> Deadline | None:
    """The earlier of the request's own and its call's. A call's that is above the limit is capped, not refused."""
    allowed_ms = request.deadline_ms
    if call.timeout_s is not None:
        allowed_ms = min(max(1000 * call.timeout_s, 1), allowed_ms or MAX_DEADLINE_MS)
    return Deadline(arrived + allowed_ms / 1000, allowed_ms) if allowed_ms else None
