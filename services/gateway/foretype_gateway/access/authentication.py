"""Finds the API key that a request carries, and keeps the keys up to date with their file."""

import asyncio
import hmac
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foretype.protocol.errors import Fault, RequestError, StartupError
from foretype_gateway import metrics
from foretype_gateway.access.keys_file import ApiKey, KeysFileError, digest_of, read_keys

log = logging.getLogger("foretype.gateway")

_RELOAD_S = 0.5
_ANONYMOUS = ApiKey("anonymous")


class Authenticator:
    def __init__(self, keys_file: Path | None) -> None:
        self._file = keys_file
        self._version = self._file_version()
        self.problem = ""  # why the keys in force are not those in the file
        metrics.KEYS_STALE.set_function(lambda: bool(self.problem))
        try:
            self._keys = read_keys(keys_file) if keys_file else None
        except KeysFileError as error:
            raise StartupError(str(error)) from None

    def authenticate(self, headers: Mapping[str, Any]) -> ApiKey:
        """`headers` are HTTP's or gRPC's."""
        if self._keys is None:
            return _ANONYMOUS
        secret = _secret_in(headers)
        if not secret:
            raise RequestError(Fault.UNAUTHENTICATED, "an API key is needed; send it as 'Authorization: Bearer KEY'")
        # Only digests are looked up and compared, so timing says nothing about any secret.
        digest = digest_of(secret)
        key = self._keys.get(digest)
        if key is None or not hmac.compare_digest(key.digest, digest):
            raise RequestError(Fault.UNAUTHENTICATED, "this API key is not valid")
        return key

    def check_if_given(self, headers: Mapping[str, Any]) -> None:
        if _secret_in(headers):
            self.authenticate(headers)

    async def keep_reloading(self) -> None:
        while self._file:
            await asyncio.sleep(_RELOAD_S)
            version = await asyncio.to_thread(self._file_version)  # even stat() can hang on a network file system
            if version == self._version:
                continue
            self._version = version
            try:
                self._keys = await asyncio.to_thread(read_keys, self._file)
                self.problem = ""
                log.info("reloaded %d API keys", len(self._keys))
            except KeysFileError as error:
                self.problem = str(error)
                log.error("keeping the previous keys: %s", error)

    def _file_version(self) -> tuple[int, int, int] | None:
        try:
            stat = self._file.stat() if self._file else None
        except OSError:
            return None
        return (stat.st_ino, stat.st_size, stat.st_ctime_ns) if stat else None


def _secret_in(headers: Mapping[str, Any]) -> str:
    scheme, _, secret = str(headers.get("authorization", "")).strip().partition(" ")
    if scheme.lower() != "bearer":
        secret = str(headers.get("x-api-key", ""))
    return secret.strip()
