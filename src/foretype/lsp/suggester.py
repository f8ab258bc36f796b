"""Runs one request at a time, for the latest place that the editor asks about, and warms the gateway in between."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from foretype.client import Completion, ForetypeError
from foretype.lsp.exclusions import Excluded, UnusableList
from foretype.lsp.files import OpenFile
from foretype.lsp.gateway import Gateway
from foretype.lsp.offers import Offer, Spot
from foretype.lsp.settings import LspSettings
from foretype.lsp.status import Fate, Status
from foretype.lsp.stream import Stream
from foretype.lsp.styles import Style

PATIENCE_S = 5.0  # beyond any time to aim for that the settings give. Some editors wait for a menu.
_SETTLING_S = 0.1  # a file that is left sooner than this was only passed, or opened among many


class Question(NamedTuple):
    file: OpenFile
    version: int
    cursor: int
    style: Style

    def answers(self, other: "Question") -> bool:
        """What the user has asked for is not to be replaced by the editor's own request at the same place."""
        is_automatic = other.style in (Style.LINE, Style.BLOCK)
        return self == other or (is_automatic and self == other._replace(style=Style.INVOKED))


@dataclass
class _Request:
    question: Question
    task: asyncio.Task[Offer | None]
    began: float
    waiters: int = 0


class Suggester:
    def __init__(self, gateway: Gateway, stream: Stream, status: Status, settings: LspSettings) -> None:
        self._gateway = gateway
        self._stream = stream
        self._status = status
        self._patience_s = PATIENCE_S + (settings.answer_within_ms or 0) / 1000
        self._latest: _Request | None = None
        self._warming: asyncio.TimerHandle | None = None
        self._warming_for: OpenFile | None = None
        self.editor_says_what_it_shows = False

    async def suggest(self, file: OpenFile, cursor: int, style: Style) -> Offer | None:
        """None if there is nothing to show, or if the editor has moved on. Equal requests share one answer."""
        self._stop_warming()
        question, request = Question(file, file.version, cursor, style), self._latest
        if request is None or not request.question.answers(question):
            self._end("a newer request came")
            request = self._latest = _Request(question, asyncio.create_task(self._ask(question)), time.monotonic())
        request.waiters += 1
        try:
            await asyncio.wait([request.task])
        finally:
            request.waiters -= 1
            if not request.waiters and request is self._latest and not request.task.done():
                self._end("the editor withdrew it")
        return request.task.result() if request is self._latest else None

    def note_change(self, file: OpenFile) -> None:
        """It is being edited or closed."""
        if self._latest and self._latest.question.file is file:
            self._end("the text changed")

    def note_closed(self, file: OpenFile) -> None:
        self.note_change(file)
        if file is self._warming_for:
            self._stop_warming()
        self._stream.note_closed(file)

    def warm_soon(self, file: OpenFile, style: Style) -> None:
        self._stop_warming()
        self._warming_for = file
        self._warming = asyncio.get_running_loop().call_later(_SETTLING_S, self._warm, file, style)

    def stop(self) -> None:
        self._stop_warming()
        self._end("the editor left")

    def _warm(self, file: OpenFile, style: Style) -> None:
        if self._gateway.standing_refusal or (self._latest and not self._latest.task.done()):
            return
        with suppress(Excluded, ValueError):  # nothing was asked. A request here will say what is wrong.
            document = self._stream.use(file, style, is_awaited=False)
            if file.cursor:
                document.move_to(file.buffer.position_of(file.cursor))
            else:
                document.prepare()

    def _stop_warming(self) -> None:
        if self._warming:
            self._warming.cancel()

    def _end(self, why: str) -> None:
        request, self._latest = self._latest, None
        if request and request.task.cancel():
            self._note_unanswered(request.question.file, f"{why} after {_ms_since(request.began)} ms")

    def _note_unanswered(self, file: OpenFile, why: str) -> None:
        fate, detail = self._gateway.outage or (Fate.LATE, why)
        self._status.record(fate, file.path.name, detail)

    def _fail(self, file: OpenFile, fate: Fate, detail: str) -> None:
        self._status.record(fate, file.path.name, detail)
        self._latest = None  # the same question may fare better next time

    async def _ask(self, question: Question) -> Offer | None:
        file, _, cursor, style = question
        if refusal := self._gateway.standing_refusal:
            self._fail(file, *refusal)
            return None
        began = time.monotonic()
        try:
            document = self._stream.use(file, style, is_awaited=True)
            self._gateway.check_soon()
            async with asyncio.timeout(self._patience_s):
                completion = await document.complete(cursor)
        except Excluded as reason:
            if isinstance(reason, UnusableList):
                self._status.tell(str(reason), f"{reason}; the files beside and below it get no suggestions")
            self._fail(file, Fate.EXCLUDED, str(reason))
        except ForetypeError as error:
            self._fail(file, *self._gateway.note_error(error))
        except TimeoutError:
            self._fail(file, *self._gateway.outage or (Fate.LATE, f"no answer came in {self._patience_s:g} s"))
        else:
            self._gateway.note_answer()
            offer = self._offer_of(completion, question, _ms_since(began))
            if offer:
                is_shown = offer.is_menu or not self.editor_says_what_it_shows
                self._stream.offers[file].add(offer, is_shown)
            return offer
        return None

    def _offer_of(self, completion: Completion, question: Question, took_ms: int) -> Offer | None:
        file, _, cursor, style = question
        texts = [choice.text for choice in completion.choices]
        facts = f"answered in {took_ms} ms, as request {completion.request_id}"
        if completion.usage.cut_for_time_tokens:
            facts += ", from the text near the cursor only"
        if completion.finish_reason == "cancelled":
            self._fail(file, Fate.LATE, "the gateway ended it for a newer one")
        elif not texts[0].strip():
            self._status.record(Fate.HELD_BACK, file.path.name, f"nothing was likely enough and fitted there; {facts}")
        else:
            self._status.record(Fate.SUGGESTED, file.path.name, facts)
            return Offer(completion.request_id, texts, style is Style.MENU, Spot(file.buffer.document, cursor))
        return None


def _ms_since(began: float) -> int:
    return round(1000 * (time.monotonic() - began))
