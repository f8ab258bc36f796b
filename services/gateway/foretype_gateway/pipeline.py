"""The path that every completion takes, whichever front end received it. Each stage gives the next a frozen value:

CompletionRequest -> AdmittedRequest -> RecognizedRequest -> PreparedRequest -> Choices -> Completion -> Chunks
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from foretype.protocol.errors import Fault, RequestError
from foretype.startup.service import until
from foretype_gateway.acceptance import AcceptanceLedger, Served
from foretype_gateway.access.admission import Admission, AdmittedRequest
from foretype_gateway.access.quotas import Quotas
from foretype_gateway.dispatch.background import BackgroundWork
from foretype_gateway.dispatch.choice_maker import ChoiceMaker
from foretype_gateway.dispatch.dispatcher import Dispatcher
from foretype_gateway.editors.recognition import session_name
from foretype_gateway.editors.tracker import EditorTracker
from foretype_gateway.models.availability import Availability
from foretype_gateway.open_calls import OpenCall
from foretype_gateway.prompt.preparation import Preparation, PreparedRequest
from foretype_gateway.request import CompletionRequest
from foretype_gateway.response.completion import Completion, Wakeup

_Response = TypeVar("_Response")


class Pipeline:
    def __init__(
        self,
        admission: Admission,
        availability: Availability,
        quotas: Quotas,
        editors: EditorTracker,
        preparation: Preparation,
        choice_maker: ChoiceMaker,
        dispatcher: Dispatcher,
        background: BackgroundWork,
        acceptance: AcceptanceLedger,
    ) -> None:
        self._admission = admission
        self._availability = availability
        self._quotas = quotas
        self._editors = editors
        self._preparation = preparation
        self._choice_maker = choice_maker
        self._dispatcher = dispatcher
        self._background = background
        self._acceptance = acceptance

    async def complete(
        self,
        request: CompletionRequest,
        open_call: OpenCall,
        arrived: float,
        respond: Callable[[Completion], Awaitable[_Response]],
    ) -> _Response:
        """`arrived` is when its body had been read. However `respond` ends, what is still running is stopped."""
        open_call.arrived = arrived
        admitted = await self.admit(request, open_call, arrived)
        try:
            await self._wait_until_served(admitted, open_call)
            async with self._quotas.counting(admitted.key, admitted.session, admitted.deadline):
                recognized = await self._editors.recognize(admitted)
                # Again, as a failover may have begun while Redis was asked.
                await self._wait_until_served(admitted, open_call)
                prepared = await self._preparation.prepare(recognized)
                is_prefetch = self._editors.note_prompt(recognized)
                completion = open_call.completion = self._completion_of(prepared)
                try:
                    self._dispatcher.start(completion.choices)
                    self._background.want(prepared)
                    return await respond(completion)
                finally:
                    completion.close()
                    for choice in completion.choices:
                        self._dispatcher.withdraw(choice)
                    self._editors.note_shown(recognized, completion.first_text, is_prefetch)
        except RequestError as error:
            raise self._with_warning(error, admitted) from None

    async def admit(self, request: CompletionRequest, open_call: OpenCall, arrived: float) -> AdmittedRequest:
        """The first stage alone, by which an editing stream has bad options refused at once."""
        call, key = open_call.call, open_call.key
        open_call.admitted = await self._admission.admit(request, call, key, arrived, open_call.traceparent)
        return open_call.admitted

    async def anticipate(self, request: CompletionRequest, open_call: OpenCall) -> None:
        """Starts on the prompt that this request would need, in the background. It must have a time to aim for."""
        admitted = await self.admit(request, open_call, time.monotonic())
        recognized = await self._editors.recognize(admitted)
        if self._availability.revisions[admitted.model.name]:
            self._background.want(await self._preparation.prepare(recognized, only_anticipates=True))

    def on_session_closed(self, admitted: AdmittedRequest, session: str) -> None:
        """`admitted` is any of its requests."""
        self._background.drop(session_name((admitted.model.name, admitted.scope.owner), session))

    def _completion_of(self, prepared: PreparedRequest) -> Completion:
        wakeup = Wakeup()
        completion = Completion(prepared, self._choice_maker.choices_of(prepared, wakeup.wake), wakeup)
        key, editor = prepared.admitted.key, prepared.editor.name
        served = Served(completion.model, completion.revisions, key, editor, completion.lengths)
        self._acceptance.remember(completion.id, served)
        return completion

    async def _wait_until_served(self, admitted: AdmittedRequest, open_call: OpenCall) -> None:
        """Waits during a failover or this gateway's own start. A model that has long been gone is refused at once."""
        availability, name, deadline = self._availability, admitted.model.name, admitted.deadline
        if availability.revisions[name]:
            return
        began = time.monotonic()
        try:
            async with asyncio.timeout(deadline.seconds_left if deadline else None):
                await until(lambda: not availability.is_awaited(name))
        except TimeoutError:
            assert deadline
            raise deadline.error() from None
        finally:
            open_call.unserved_s += time.monotonic() - began
        if not availability.revisions[name]:
            raise RequestError(Fault.UNAVAILABLE, availability.why_unserved(name), 1)

    def _with_warning(self, error: RequestError, admitted: AdmittedRequest) -> RequestError:
        """A mistake in the cluster's set-up may be why it is too slow."""
        is_too_slow = error.fault in (Fault.OVERLOADED, Fault.DEADLINE)
        if is_too_slow and (warnings := self._availability.warnings(admitted.model.name)):
            return RequestError(error.fault, f"{error}; besides, {warnings[0]}", error.retry_after_s)
        return error
