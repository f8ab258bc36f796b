"""This gateway's open requests, so that an operator can list them and end them, as a revoked key's are."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from foretype.broker.links import Links
from foretype.keys.file import ApiKey
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import FindRequests, RequestsFound
from foretype.protocol.open_requests import RequestSummary, Selection, Stage
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.access.call import Call
from foretype_gateway.dispatch.choice import Choice
from foretype_gateway.dispatch.dispatcher import Dispatcher
from foretype_gateway.request import CompletionRequest

_STAGES = list(Stage)


@dataclass
class OpenRequest:
    call: Call
    key: ApiKey
    request: CompletionRequest
    choices: Sequence[Choice] = ()
    ended_by: RequestError | None = None  # the pipeline raises it, if there are no choices yet

    def begin(self, choices: Sequence[Choice]) -> None:
        if self.ended_by:
            raise self.ended_by
        self.choices = choices

    def summary(self, gateway: str) -> RequestSummary:
        """A request with several choices is where its least advanced one is."""
        request = self.request
        assert request.priority is not None
        last = min(self.choices, key=lambda choice: _STAGES.index(choice.stage), default=None)
        stage = last.stage if last else Stage.WAITING
        worker = ""
        if last and stage in (Stage.PREFILL, Stage.DECODE):
            worker = last.placement.workers[0 if stage is Stage.PREFILL else -1]
        return RequestSummary(
            id=request.id,
            client_request_id=self.call.client_request_id,
            tenant=request.tenant,
            key=request.key_name,
            peer=request.peer,
            model=request.model,
            priority=request.priority.label,
            age_s=round(time.monotonic() - request.arrived, 3),
            stage=stage,
            worker=worker,
            gateway=gateway,
        )


class OpenRequests:
    def __init__(self, links: Links, dispatcher: Dispatcher) -> None:
        self._links = links
        self._dispatcher = dispatcher
        self._requests: dict[str, OpenRequest] = {}

    @contextmanager
    def listing(self, call: Call, request: CompletionRequest) -> Iterator[OpenRequest]:
        assert call.key
        listed = self._requests[call.id] = OpenRequest(call, call.key, request)
        try:
            yield listed
        finally:
            del self._requests[call.id]

    def on_message(self, question: FindRequests) -> None:
        own_id = self._links.id_beside(question.reply_to)
        summaries = (each.summary(own_id) for each in self._requests.values())
        found = [summary for summary in summaries if _matches(summary, question.selection)]
        if question.cancel:
            found = [summary for summary in found if summary.stage is not Stage.SENDING]
            for summary in found:
                error = RequestError(Fault.CANCELLED_BY_OPERATOR, "an operator cancelled this request")
                self._end(self._requests[summary.id], error)
        self._links.send(question.reply_to, RequestsFound(own_id, found))

    def end_unauthorized(self, authenticator: Authenticator) -> None:
        for listed in self._requests.values():
            if not listed.ended_by and (error := authenticator.objection_to(listed.key)):
                self._end(listed, error)

    def _end(self, listed: OpenRequest, error: RequestError) -> None:
        listed.ended_by = error
        for choice in listed.choices:
            if not choice.finish:
                self._dispatcher.withdraw(choice)
                choice.fail(error)


def _matches(summary: RequestSummary, selection: Selection) -> bool:
    return (
        (not selection.ids or summary.id in selection.ids or (summary.client_request_id or None) in selection.ids)
        and selection.key in (None, summary.key)
        and selection.tenant in (None, summary.tenant)
        and selection.priority in (None, summary.priority)
    )
