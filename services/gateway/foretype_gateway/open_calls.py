"""This gateway's open requests and editing streams. An operator can list them and end them, as a revoked key's are."""

import time
from collections.abc import Callable

from foretype.broker.links import Links
from foretype.keys.file import ApiKey
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import FindEnded, FindRequests, RequestsFound
from foretype.protocol.open_requests import RequestSummary, Stage
from foretype_gateway.access.admission import AdmittedRequest
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.access.call import Call
from foretype_gateway.dispatch.attempt import AttemptState
from foretype_gateway.dispatch.choice import Choice
from foretype_gateway.dispatch.dispatcher import Dispatcher
from foretype_gateway.response.completion import Completion
from foretype_gateway.response.recent import RecentRequests

_STAGES = list(Stage)  # in the order in which a request reaches them


class OpenCall:
    """An authenticated call, with how far it has come."""

    __slots__ = (
        "admitted",
        "arrived",
        "call",
        "completion",
        "ended_by",
        "first_stage",
        "interrupt",
        "key",
        "opened",
        "traceparent",
        "unserved_s",
    )

    def __init__(
        self, call: Call, key: ApiKey, first_stage: Stage, interrupt: Callable[[RequestError], object]
    ) -> None:
        self.call = call
        self.key = key
        self.first_stage = first_stage  # until it has a completion
        self.interrupt = interrupt  # ends it in that stage
        self.opened = time.monotonic()
        self.arrived = 0.0  # when its body had been read; 0 until that has been parsed
        self.unserved_s = 0.0  # how long it has waited for its model to be served, before it had a completion
        self.traceparent = ""  # empty unless it is traced
        self.admitted: AdmittedRequest | None = None
        self.completion: Completion | None = None
        self.ended_by: RequestError | None = None

    def summary(self, gateway: str) -> RequestSummary:
        """A request with several choices is where its least advanced one is."""
        places = map(_stage_and_worker, self.completion.choices if self.completion else ())
        stage, worker = min(places, key=lambda place: _STAGES.index(place[0]), default=(self.first_stage, ""))
        return RequestSummary(
            id=self.call.id,
            client_request_id=self.call.client_request_id,
            tenant=self.key.tenant,
            key=self.key.name,
            peer=self.call.peer,
            model=self.admitted.model.name if self.admitted else "",
            priority=(self.admitted.priority if self.admitted else self.key.max_priority).label,
            age_s=round(time.monotonic() - self.opened, 3),
            stage=stage,
            worker=worker,
            gateway=gateway,
        )


class OpenCalls:
    def __init__(self, links: Links, dispatcher: Dispatcher) -> None:
        self._links = links
        self._dispatcher = dispatcher
        self._by_key: dict[bytes, dict[str, OpenCall]] = {}  # by the key's digest, and then by id
        self.ended = RecentRequests()

    def add(self, open_call: OpenCall) -> None:
        self._by_key.setdefault(open_call.key.digest, {})[open_call.call.id] = open_call

    def remove(self, open_call: OpenCall) -> None:
        of_key = self._by_key[open_call.key.digest]
        del of_key[open_call.call.id]
        if not of_key:
            del self._by_key[open_call.key.digest]

    def on_message(self, question: FindRequests | FindEnded) -> None:
        own_id = self._links.id_beside(question.reply_to)
        if isinstance(question, FindEnded):
            self._links.send(question.reply_to, self.ended.answer(question, own_id))
            return
        found = []
        for open_call in [open_call for of_key in self._by_key.values() for open_call in of_key.values()]:
            summary = open_call.summary(own_id)
            is_selected = question.selection.matches(
                summary.id, summary.client_request_id, summary.tenant, summary.key, summary.priority
            )
            if is_selected and not (question.cancel and summary.stage is Stage.SENDING):
                found.append(summary)
                if question.cancel:
                    self._end(
                        open_call, RequestError(Fault.CANCELLED_BY_OPERATOR, "an operator cancelled this request")
                    )
        self._links.send(question.reply_to, RequestsFound(own_id, found))

    def end_unauthorized(self, authenticator: Authenticator) -> None:
        for of_key in self._by_key.values():
            if error := authenticator.why_invalid(next(iter(of_key.values())).key):
                for open_call in of_key.values():
                    self._end(open_call, RequestError(error.fault, str(error)))

    def _end(self, open_call: OpenCall, error: RequestError) -> None:
        if open_call.ended_by:
            return
        open_call.ended_by = error
        if open_call.completion is None:
            open_call.interrupt(error)
            return
        for choice in open_call.completion.choices:
            if not choice.finish:
                self._dispatcher.withdraw(choice)
                choice.fail(error)


def _stage_and_worker(choice: Choice) -> tuple[Stage, str]:
    attempt = choice.run.attempt
    if choice.finish or choice.error:
        return Stage.SENDING, ""
    if attempt is None or attempt.state in (AttemptState.SUBMITTED, AttemptState.ENDED):
        return Stage.WAITING, ""
    if attempt.state is AttemptState.QUEUED:
        return Stage.QUEUED, ""
    if attempt.state is AttemptState.PLACED:
        return Stage.PREFILL, attempt.workers[0]
    return Stage.DECODE, attempt.workers[-1]
