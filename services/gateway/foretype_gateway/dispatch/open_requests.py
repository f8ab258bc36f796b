"""This gateway's open requests and editing streams. An operator can list them and end them, as a revoked key's are."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from foretype.broker.links import Links
from foretype.keys.file import ApiKey
from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.messages import FindRequests, RequestsFound
from foretype.protocol.open_requests import RequestSummary, Selection, Stage
from foretype.protocol.request import Priority
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.access.call import Call
from foretype_gateway.dispatch.choice import Choice
from foretype_gateway.dispatch.dispatcher import Dispatcher

_STAGES = list(Stage)


@dataclass
class OpenRequest:
    call: Call
    key: ApiKey
    first_stage: Stage  # while it has no choices
    interrupt: Callable[[RequestError], object]  # ends it then
    priority: Priority
    model: str = ""  # once its body has been read
    choices: Sequence[Choice] = ()
    ended_by: RequestError | None = None
    opened: float = field(default_factory=time.monotonic)

    def summary(self, gateway: str) -> RequestSummary:
        """A request with several choices is where its least advanced one is."""
        last = min(self.choices, key=lambda choice: _STAGES.index(choice.stage), default=None)
        stage = last.stage if last else self.first_stage
        worker = ""
        if last and stage in (Stage.PREFILL, Stage.DECODE):
            worker = last.placement.workers[0 if stage is Stage.PREFILL else -1]
        return RequestSummary(
            id=self.call.id,
            client_request_id=self.call.client_request_id,
            tenant=self.key.tenant,
            key=self.key.name,
            peer=self.call.peer,
            model=self.model,
            priority=self.priority.label,
            age_s=round(time.monotonic() - self.opened, 3),
            stage=stage,
            worker=worker,
            gateway=gateway,
        )


class OpenRequests:
    def __init__(self, links: Links, dispatcher: Dispatcher) -> None:
        self._links = links
        self._dispatcher = dispatcher
        self._by_key: dict[bytes, dict[str, OpenRequest]] = {}  # by the key's digest, and then by id

    def of(self, call: Call) -> OpenRequest:
        assert call.key
        return self._by_key[call.key.digest][call.id]

    @contextmanager
    def listing(self, call: Call) -> Iterator[None]:
        """Until the request has choices, it is ended by cancelling its task, wherever that is waiting."""
        task = asyncio.current_task()
        assert task
        with self._listed(call, Stage.WAITING, lambda _: task.cancel()) as listed:
            try:
                yield
            except asyncio.CancelledError:
                if listed.ended_by and not listed.choices and not task.uncancel():
                    raise listed.ended_by from None
                raise

    @contextmanager
    def listing_stream(self, call: Call, close: Callable[[RequestError], None]) -> Iterator[None]:
        with self._listed(call, Stage.EDITING, close):
            yield

    def on_message(self, question: FindRequests) -> None:
        own_id = self._links.id_beside(question.reply_to)
        found = []
        for listed in [listed for of_key in self._by_key.values() for listed in of_key.values()]:
            summary = listed.summary(own_id)
            if _matches(summary, question.selection) and not (question.cancel and summary.stage is Stage.SENDING):
                found.append(summary)
                if question.cancel:
                    self._end(listed, RequestError(Fault.CANCELLED_BY_OPERATOR, "an operator cancelled this request"))
        self._links.send(question.reply_to, RequestsFound(own_id, found))

    def end_unauthorized(self, authenticator: Authenticator) -> None:
        for of_key in self._by_key.values():
            if objection := authenticator.objection_to(next(iter(of_key.values())).key):
                for listed in of_key.values():
                    self._end(listed, RequestError(objection.fault, str(objection)))

    @contextmanager
    def _listed(self, call: Call, stage: Stage, interrupt: Callable[[RequestError], object]) -> Iterator[OpenRequest]:
        key = call.key
        assert key
        of_key = self._by_key.setdefault(key.digest, {})
        listed = of_key[call.id] = OpenRequest(call, key, stage, interrupt, key.max_priority)
        try:
            yield listed
        finally:
            del of_key[call.id]
            if not of_key:
                del self._by_key[key.digest]

    def _end(self, listed: OpenRequest, error: RequestError) -> None:
        if listed.ended_by:
            return
        listed.ended_by = error
        if not listed.choices:
            listed.interrupt(error)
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
