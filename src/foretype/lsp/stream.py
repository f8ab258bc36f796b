"""The one editing stream, whose document is the file in use. All text that leaves the machine goes through here."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from foretype.client import AsyncClient, AsyncDocument, Options
from foretype.lsp.buffer import Edit
from foretype.lsp.exclusions import Excluded
from foretype.lsp.files import OpenFile
from foretype.lsp.offers import Offer, Offers, Report
from foretype.lsp.settings import LspSettings
from foretype.lsp.styles import Style, options_for
from foretype.lsp.workspace import Workspace

_COMMAND_FOLLOWS_WITHIN_S = 1.0  # the edit that accepts a suggestion
_LONGEST_LANGUAGE = 64  # that a gateway takes


class Stream:
    def __init__(self, client: AsyncClient, settings: LspSettings, roots: Sequence[Path]) -> None:
        self._client = client
        self._settings = settings
        self._roots = roots
        self._workspace = Workspace(settings, roots)
        self._document: AsyncDocument | None = None
        self._file: OpenFile | None = None  # whose text the document has
        self._style: Style | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self.offers: dict[OpenFile, Offers] = {}  # of the open files that have been in use

    def note_opened(self, file: OpenFile) -> None:
        self._workspace.note_open(file)

    def use(self, file: OpenFile, style: Style, is_awaited: bool) -> AsyncDocument:
        """Raises Excluded. The fewer other files go along if a suggestion `is_awaited`."""
        self._check(file)
        if self._document is None or file is not self._file:
            self._document = self._turn_to(file, style)
        elif style is not self._style:
            self._document.set_options(**options_for(style, self._settings))
        self._file, self._style = file, style
        self._document.set_files(self._workspace.changes(file, is_awaited, not self._document.has_stream))
        if file not in self.offers:
            self.offers[file] = Offers(self._send_report, lambda offer: self._settle_soon(file, offer))
        return self._document

    def note_edit(self, file: OpenFile, edit: Edit | None) -> None:
        """The file has had this edit, or with None a new text. It is sent with the stream's next message."""
        if offers := self.offers.get(file):
            offers.note_edit(file.buffer.document)
        if self._document is None or file is not self._file:
            self._workspace.note_open(file)
            return
        with suppress(Excluded):  # the next request says so
            self._check(file)
            if edit:
                self._document.edit(*edit)
            else:
                self._document.set_text(file.buffer.document.text)

    def note_closed(self, file: OpenFile) -> None:
        if offers := self.offers.pop(file, None):
            offers.settle_all()
        self._workspace.note_closed(file)
        if file is self._file:
            self._file = None
        if not self._workspace.has_open_files:
            self._hang_up()

    async def close(self) -> None:
        self._hang_up()
        await asyncio.gather(*self._closing)

    def _turn_to(self, file: OpenFile, style: Style) -> AsyncDocument:
        text, language = file.buffer.document, file.language[:_LONGEST_LANGUAGE]
        options = options_for(style, self._settings) | Options(path=file.name_within(self._roots), language=language)
        self._workspace.note_in_use(file, self._file)
        if self._document is None:
            return self._client.open_document(text.text, text.unit, **options)
        self._document.switch_to(text.text, **options)
        return self._document

    def _hang_up(self) -> None:
        """The gateway then forgets the whole workspace."""
        for offers in self.offers.values():
            offers.settle_all()
        if self._document:
            task = asyncio.create_task(self._document.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
        self._document = self._file = None
        self._workspace.note_forgotten()

    def _check(self, file: OpenFile) -> None:
        try:
            if reason := file.why_withheld():
                raise Excluded(reason)
        except Excluded:
            if file is self._file:
                self._hang_up()
            raise

    def _send_report(self, report: Report) -> None:
        # Without a stream it would send the text, which may be excluded by now.
        if self._document and self._document.has_stream:
            self._document.report(*report)

    def _settle_soon(self, file: OpenFile, offer: Offer) -> None:
        if offers := self.offers.get(file):
            asyncio.get_running_loop().call_later(_COMMAND_FOLLOWS_WITHIN_S, offers.settle, offer)
