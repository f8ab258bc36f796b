"""Keeps what was read from a file up to date with it."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from foretype.model.location import file_version
from foretype.protocol.errors import StartupError

log = logging.getLogger(__name__)

_POLL_S = 0.5
_SETTLING_S = 0.2
_RETRY_FACTOR = 5  # times as long as the failed read took

_Value = TypeVar("_Value")


class WatchedFile(Generic[_Value]):
    def __init__(self, path: Path, read: Callable[[Path], _Value], what: str, must_settle: bool = True) -> None:
        """`read` raises StartupError for a bad file. If it `must_settle`, a file that is being written is not used."""
        self._path = path
        self._read = read
        self._what = what
        self._must_settle = must_settle
        self._version: str | None = self._current_version()
        self.value = read(path)
        self.problem = ""  # why `value` is that of an earlier version

    async def keep_reloading(self, on_reload: Callable[[_Value], None] = lambda _: None) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            version = await asyncio.to_thread(self._current_version)  # even stat() can hang on a network file system
            if version == self._version:
                continue
            if self._must_settle:
                await asyncio.sleep(_SETTLING_S)
            began = time.monotonic()
            try:
                if not await self._is_still(version):
                    continue
                value = await asyncio.to_thread(self._read, self._path)
                if not await self._is_still(version):
                    continue
            except StartupError as error:
                if str(error) != self.problem:
                    log.error("keeping the previous %s: %s", self._what, error)
                self.problem = str(error)
                # A read that the system failed is tried again, so that no change is missed, but at a small cost.
                if isinstance(error.__context__, OSError):
                    self._version = None
                    await asyncio.sleep(_RETRY_FACTOR * (time.monotonic() - began))
                else:
                    self._version = version
            else:
                self.value, self.problem, self._version = value, "", version
                on_reload(value)
                log.info("reloaded the %s", self._what)

    async def _is_still(self, version: str) -> bool:
        return not self._must_settle or await asyncio.to_thread(self._current_version) == version

    def _current_version(self) -> str:
        try:
            return file_version(self._path)
        except OSError as error:
            return f"error {error.errno}"
