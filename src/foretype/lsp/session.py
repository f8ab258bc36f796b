"""One editor's session: its open files, and an answer to each of its messages."""

from pathlib import Path
from typing import Any

from lsprotocol import types

from foretype.lsp import items
from foretype.lsp.buffer import Place
from foretype.lsp.editor import Editor
from foretype.lsp.files import OpenFile, path_of
from foretype.lsp.gateway import Gateway
from foretype.lsp.offers import Spot
from foretype.lsp.settings import LspSettings
from foretype.lsp.status import Fate, Status
from foretype.lsp.stream import Stream
from foretype.lsp.styles import Style, inline_style
from foretype.lsp.suggester import Suggester


class Session:
    def __init__(self, settings: LspSettings, editor: Editor, roots: list[Path], status: Status) -> None:
        """Raises StartupError."""
        self.has_menu = not editor.shows_inline if settings.menu is None else settings.menu
        self._usual_style = Style.MENU if self.has_menu and not editor.shows_inline else Style.LINE
        self._editor = editor
        self._status = status
        self._gateway = Gateway(settings, status)
        self._stream = Stream(self._gateway.client, settings, roots)
        self._suggester = Suggester(self._gateway, self._stream, status, settings)
        self._files: dict[str, OpenFile] = {}  # by URI
        self._menu_request: types.CompletionParams | None = None  # the latest

    def start(self) -> None:
        self._gateway.check_soon(after_s=0)

    async def close(self) -> None:
        self._suggester.stop()
        await self._stream.close()
        await self._gateway.close()

    def did_open(self, params: types.DidOpenTextDocumentParams) -> None:
        opened, editor = params.text_document, self._editor
        self._forget(opened.uri)
        language = getattr(opened.language_id, "value", opened.language_id)
        file = OpenFile(path_of(opened.uri), language, opened.text, editor.unit, editor.only_lf)
        self._files[opened.uri] = file
        self._stream.note_opened(file)
        self._suggester.warm_soon(file, self._usual_style)

    def did_change(self, params: types.DidChangeTextDocumentParams) -> None:
        file = self._files.get(params.text_document.uri)
        if file is None:
            return
        self._suggester.note_change(file)
        for change in params.content_changes:
            if isinstance(change, types.TextDocumentContentChangeWholeDocument):
                file.set_text(change.text)
                self._stream.note_edit(file, None)
                continue
            try:
                edit = file.replace(_place(change.range.start), _place(change.range.end), change.text)
            except ValueError as error:
                self._forget(params.text_document.uri)
                self._status.tell("bad edit", f"an edit of {file.path.name} is impossible ({error}); open it again")
                return
            self._stream.note_edit(file, edit)

    def did_close(self, params: types.DidCloseTextDocumentParams) -> None:
        self._forget(params.text_document.uri)

    def did_focus(self, params: Any) -> None:
        """Copilot's notification, which may name no file. The `position` is our own addition."""
        if file := self._files.get(getattr(getattr(params, "textDocument", None), "uri", "")):
            if position := getattr(params, "position", None):
                file.cursor = max(int(position.line), 0), max(int(position.character), 0)
            self._suggester.warm_soon(file, self._usual_style)

    def did_show(self, params: Any) -> None:
        if request_id := items.request_id_of(params):
            self._suggester.editor_says_what_it_shows = True
            for offers in self._stream.offers.values():
                offers.note_shown(request_id)

    def did_partially_accept(self, params: Any) -> None:
        if request_id := items.request_id_of(params):
            for offers in self._stream.offers.values():
                offers.note_partly_accepted(request_id, items.accepted_characters(params))

    def did_accept(self, request_id: str, choice: int) -> None:
        for offers in self._stream.offers.values():
            offers.note_accepted(request_id, choice)

    async def inline_completion(self, params: types.InlineCompletionParams) -> list[types.InlineCompletionItem]:
        file, cursor = self._find(params.text_document.uri, params.position)
        if file is None:
            return []
        is_invoked = params.context.trigger_kind == types.InlineCompletionTriggerKind.Invoked
        offer = await self._suggester.suggest(file, cursor, inline_style(file.buffer.document, cursor, is_invoked))
        return items.inline_items(offer, params.position, self._editor) if offer else []

    async def completion(self, params: types.CompletionParams) -> list[types.CompletionItem]:
        file, cursor = self._find(params.text_document.uri, params.position)
        if file is None:
            return []
        word, span = items.word_before(file.buffer, params.position.line, cursor)
        spot, typed = Spot(file.buffer.document, cursor), ""
        self._menu_request = params
        while True:
            offer = await self._suggester.suggest(file, cursor + file.buffer.document.length_of(typed), Style.MENU)
            if offer:
                return items.menu_items(offer, word + typed, span)
            # While its request is open, an editor does not ask again as the word grows. It means to filter the answer.
            grown = spot.inserted(file.buffer.document, items.LONGEST_WORD) or ""
            is_awaited = self._menu_request is params and self._files.get(params.text_document.uri) is file
            if grown == typed or not items.is_word(grown) or not is_awaited:
                return []
            typed = grown

    async def describe(self) -> str:
        problem = await self._gateway.check()
        last = self._status.describe()
        return f"{last} Now: {problem.message}." if problem and problem.message not in last else last

    def _find(self, uri: str, position: types.Position) -> tuple[OpenFile | None, int]:
        file = self._files.get(uri)
        try:
            if file is None:
                raise ValueError("the editor has not sent its text; open it again")
            cursor = file.buffer.position_of(_place(position))
            file.buffer.document.check_position(cursor)
        except ValueError as error:
            self._status.record(Fate.REFUSED, path_of(uri).name, str(error))
            return None, 0
        file.cursor = _place(position)
        return file, cursor

    def _forget(self, uri: str) -> None:
        if file := self._files.pop(uri, None):
            self._suggester.note_closed(file)


def _place(position: types.Position) -> Place:
    return position.line, position.character
