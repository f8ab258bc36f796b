"""The connection to the gateway, and what is wrong with it."""

import asyncio
import time
from typing import NamedTuple

from grpc import StatusCode

from foretype.client import AsyncClient, ForetypeError
from foretype.lsp.settings import LspSettings
from foretype.lsp.status import Fate, Status

_SILENCE_S = 2.0  # of requests without an answer, after which the connection is checked
_CHECK_WITHIN_S = 3.0
# Each try sends a whole file, and these refusals stand until somebody changes a setting.
_PAUSE_S = 3.0
_LASTING = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED, StatusCode.NOT_FOUND, StatusCode.UNIMPLEMENTED)
_LONGEST_PAUSE_S = 60.0
_HINTS = {
    StatusCode.UNAUTHENTICATED: "; set FORETYPE_API_KEY, or the option api_key",
    StatusCode.UNIMPLEMENTED: "; is that the address of a Foretype gateway?",
}


class Problem(NamedTuple):
    fate: Fate
    message: str


class Gateway:
    def __init__(self, settings: LspSettings, status: Status) -> None:
        key = settings.api_key.get_secret_value() if settings.api_key else None
        self.client = AsyncClient(settings.address, key, settings.trust())
        self._settings = settings
        self._status = status
        self._problem: Problem | None = None
        self._paused_until = 0.0
        self._watch: asyncio.Task[None] | None = None

    @property
    def standing_refusal(self) -> Problem | None:
        """While there is one, nothing is to be sent."""
        return self._problem if time.monotonic() < self._paused_until else None

    @property
    def outage(self) -> Problem | None:
        """Requests are still sent during one, and the first that gets through ends it."""
        return self._problem if self._problem and self._problem.fate is Fate.UNREACHABLE else None

    def check_soon(self, after_s: float = _SILENCE_S) -> None:
        """Unless an answer comes first. A lost stream is tried again in silence, so only this finds an outage."""
        if self._watch is None or self._watch.done():
            self._watch = asyncio.create_task(self._check_after(after_s))

    async def check(self) -> Problem | None:
        """One call that needs the right address, key and model, and sends no text."""
        try:
            async with asyncio.timeout(_CHECK_WITHIN_S):
                await self.client.count_tokens("", self._settings.model)
        except ForetypeError as error:
            return self._note(error)
        except TimeoutError:
            return self._note_unreachable(f"it was silent for {_CHECK_WITHIN_S:g} s")
        self._problem = None
        return None

    def note_answer(self) -> None:
        self._problem = None
        self._stop_watching()

    def note_error(self, error: ForetypeError) -> Problem:
        self._stop_watching()
        return self._note(error)

    async def close(self) -> None:
        self._stop_watching()
        await self.client.close()

    async def _check_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self.check()

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()
            self._watch = None

    def _note(self, error: ForetypeError) -> Problem:
        if error.is_connection_error:
            return self._note_unreachable(str(error).rpartition("last error: ")[2])
        pause_s = _PAUSE_S if error.code in _LASTING else min(error.retry_after_s or 0, _LONGEST_PAUSE_S)
        self._paused_until = time.monotonic() + pause_s
        self._problem = Problem(Fate.REFUSED, f"{error}{_HINTS.get(error.code, '')}")
        self._status.tell(error.reason or error.code.name, self._problem.message)
        return self._problem

    def _note_unreachable(self, detail: str) -> Problem:
        message = f"no gateway answers at {self._settings.address}; check its gRPC address, and tls"
        self._status.tell("unreachable", message)  # without the detail, as a long message makes Neovim wait for a key
        self._problem, self._paused_until = Problem(Fate.UNREACHABLE, f"{message} ({detail})"), 0
        return self._problem
