"""Connects a session to the protocol, on standard input and output."""

import logging
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from lsprotocol import types
from pygls.exceptions import FeatureRequestError
from pygls.lsp.server import LanguageServer

from foretype.lsp.editor import Editor
from foretype.lsp.files import path_of
from foretype.lsp.items import ACCEPT_COMMAND
from foretype.lsp.session import Session
from foretype.lsp.settings import LspSettings
from foretype.lsp.status import Status
from foretype.protocol.errors import StartupError

STATUS_COMMAND = "foretype.status"
_MENU_TRIGGERS = list(" .([{<,:=>")  # besides the letters, on which editors ask anyway
_NOTIFICATIONS: dict[str, Callable[[Session, Any], None]] = {
    types.TEXT_DOCUMENT_DID_OPEN: Session.did_open,
    types.TEXT_DOCUMENT_DID_CHANGE: Session.did_change,
    types.TEXT_DOCUMENT_DID_CLOSE: Session.did_close,
    "textDocument/didFocus": Session.did_focus,
    "textDocument/didShowCompletion": Session.did_show,
    "textDocument/didPartiallyAcceptCompletion": Session.did_partially_accept,
}


class Server(LanguageServer):
    """With wrong settings it stays up without a session, since editors show a message but not why a server has left."""

    def __init__(self, settings: LspSettings) -> None:
        super().__init__("foretype", version("foretype"))
        self._settings = settings
        self._status = Status(lambda message: self._show(types.MessageType.Warning, message))
        self._session: Session | None = None
        self._why_no_session = "the editor has not initialized it"
        self._register()

    def report_server_error(self, error: Exception, source: Any) -> None:
        """Its text may quote the user's file, and editors keep messages in logs."""
        if source is not FeatureRequestError:  # those have their own replies
            self._status.tell("bad message", "a message from the editor could not be read; is a file not valid text?")

    def _register(self) -> None:
        for method, handle in _NOTIFICATIONS.items():
            self._on_notification(method, handle)

        @self.feature(types.INITIALIZE)
        def initialize(params: types.InitializeParams) -> None:
            self._start_session(params)

        @self.feature(types.INITIALIZED)
        def initialized(_: Any) -> None:
            if self._session:
                self._session.start()
            else:
                self._status.tell("settings", self._why_no_session)

        @self.feature(types.SHUTDOWN)
        async def shutdown(_: Any) -> None:
            session, self._session = self._session, None
            if session:
                await session.close()

        # An empty list clears what is showing. After null or an error, Neovim would leave it there.
        @self.feature(types.TEXT_DOCUMENT_INLINE_COMPLETION, types.InlineCompletionOptions())
        async def inline_completion(params: types.InlineCompletionParams) -> types.InlineCompletionList:
            return types.InlineCompletionList(await self._session.inline_completion(params) if self._session else [])

        @self.command(ACCEPT_COMMAND)
        def accept(request_id: str, choice: int) -> None:
            if self._session:
                self._session.did_accept(request_id, choice)

        @self.command(STATUS_COMMAND)
        async def status(*_: Any) -> str:
            text = await self._session.describe() if self._session else self._why_no_session
            self._show(types.MessageType.Info, text)
            return text

    def _on_notification(self, method: str, handle: Callable[[Session, Any], None]) -> None:
        # pygls's own handlers keep a copy of each file, which they split and join again at every keystroke.
        self.protocol.fm.builtin_features.pop(method, None)

        @self.feature(method)
        def notified(params: Any) -> None:
            if self._session:
                handle(self._session, params)

    def _start_session(self, params: types.InitializeParams) -> None:
        uris = [folder.uri for folder in params.workspace_folders or ()] or filter(None, [params.root_uri])
        editor = Editor.of(params, self.workspace.position_encoding)
        try:
            settings = self._settings.with_options(params.initialization_options)
            session = self._session = Session(settings, editor, list(map(path_of, uris)), self._status)
        except StartupError as error:
            self._why_no_session = str(error)
            return
        if session.has_menu:
            options = types.CompletionOptions(trigger_characters=_MENU_TRIGGERS)

            @self.feature(types.TEXT_DOCUMENT_COMPLETION, options)
            async def completion(params: types.CompletionParams) -> types.CompletionList:
                return types.CompletionList(is_incomplete=True, items=await session.completion(params))

    def _show(self, kind: types.MessageType, message: str) -> None:
        self.window_show_message(types.ShowMessageParams(kind, f"Foretype: {message}"))


def serve(settings: LspSettings) -> None:
    # From here on, whatever a library prints goes to standard error.
    protocol_output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.getLogger("pygls").setLevel(logging.CRITICAL)  # it would log the messages, and so the user's text
    Server(settings).start_io(sys.stdin.buffer, protocol_output)
