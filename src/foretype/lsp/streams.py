"""The editing streams of the few files in use. All text that leaves the machine goes through here."""

import asyncio
import secrets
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

MOST_STREAMS = 4
_COMMAND_FOLLOWS_WITHIN_S = 1.0  # the edit that accepts a suggestion
_LONGEST_PATH, _LONGEST_LANGUAGE = 4096, 64  # that a gateway takes


class Stream:
    def __init__(self, document: AsyncDocument, style: Style) -> None:
        self.document = document
        self.style = style
        self.offers = Offers(self._send_report, self._settle_soon)

    def _send_report(self, report: Report) -> None:
        if self.document.has_stream:  # or else it would send the text, which may be excluded by now
            self.document.report(*report)

    def _settle_soon(self, offer: Offer) -> None:
        asyncio.get_running_loop().call_later(_COMMAND_FOLLOWS_WITHIN_S, self.offers.settle, offer)


class Streams:
    def __init__(self, client: AsyncClient, settings: LspSettings, roots: Sequence[Path]) -> None:
        self._client = client
        self._settings = settings
        self._roots = roots
        # One session for all files: the gateway then counts one editor, and prepares only where its cursor is.
        self._session = secrets.token_hex(12)
        self._open: dict[OpenFile, Stream] = {}  # the least recently used first
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def all_offers(self) -> list[Offers]:
        return [stream.offers for stream in self._open.values()]

    def use(self, file: OpenFile, style: Style) -> Stream:
        """Raises Excluded."""
        self._check(file)
        stream = self._open.pop(file, None)
        if stream is None:
            if len(self._open) >= MOST_STREAMS:
                self.close(next(iter(self._open)))
            path, language = file.name_within(self._roots)[-_LONGEST_PATH:], file.language[:_LONGEST_LANGUAGE]
            options = options_for(style, self._settings) | Options(path=path, language=language, session=self._session)
            text = file.buffer.document
            stream = Stream(self._client.open_document(text.text, text.unit, **options), style)
        elif stream.style is not style:
            stream.style = style
            stream.document.set_options(**options_for(style, self._settings))
        self._open[file] = stream
        return stream

    def note_edit(self, file: OpenFile, edit: Edit | None) -> None:
        """The file has had this edit, or with None a new text. It is sent with the stream's next message."""
        stream = self._open.get(file)
        if stream is None:
            return
        with suppress(Excluded):  # the next request says so
            self._check(file)
            if edit:
                stream.document.edit(*edit)
            else:
                stream.document.set_text(file.buffer.document.text)
            stream.offers.note_edit(file.buffer.document)

    def close(self, file: OpenFile) -> None:
        if stream := self._open.pop(file, None):
            stream.offers.settle_all()
            task = asyncio.create_task(stream.document.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    async def close_all(self) -> None:
        for file in list(self._open):
            self.close(file)
        await asyncio.gather(*self._closing)

    def _check(self, file: OpenFile) -> None:
        try:
            if reason := file.why_withheld():
                raise Excluded(reason)
        except Excluded:
            self.close(file)
            raise
