"""Finds the API key that a request carries, and keeps the keys up to date with their file."""

import asyncio
import hmac
import logging
from pathlib import Path

from foretype.keys.file import ApiKey, KeysFile, KeysFileError, digest_of, parse_keys, read_keys, read_text
from foretype.protocol.errors import Fault, RequestError
from foretype_gateway import metrics
from foretype_gateway.access.call import Call
from foretype_gateway.usage import UsageMetrics

log = logging.getLogger("foretype.gateway")

_RELOAD_S = 0.5
_ANONYMOUS = ApiKey(tenant="anonymous", name="anonymous")


class Authenticator:
    def __init__(self, keys_file: Path | None, usage: UsageMetrics) -> None:
        self._usage = usage
        self._file = keys_file
        self._version = self._file_version()
        self.problem = ""  # why the keys in force are not those in the file
        metrics.KEYS_STALE.set_function(lambda: bool(self.problem))
        self._use(read_keys(keys_file) if keys_file else KeysFile({_ANONYMOUS.digest: _ANONYMOUS}, {}))

    def identify(self, call: Call) -> ApiKey | None:
        """The call's key, even one that is no longer valid, so that a refusal can be logged under its name."""
        if not self._file:
            return _ANONYMOUS
        if not (secret := call.secret):
            return None
        # Only digests are looked up and compared, so timing says nothing about any secret.
        digest = digest_of(secret)
        key = self._keys.get(digest)
        return key if key and hmac.compare_digest(key.digest, digest) else None

    def authenticate(self, call: Call) -> ApiKey:
        key = self.identify(call)
        if key is None and not call.secret:
            raise RequestError(Fault.UNAUTHENTICATED, "an API key is needed; send it as 'Authorization: Bearer KEY'")
        if key is None:
            raise RequestError(Fault.UNAUTHENTICATED, "this API key is not valid")
        if error := self.why_invalid(key):
            raise error
        return key

    def why_invalid(self, key: ApiKey) -> RequestError | None:
        """For a key that was once in the file: None unless it has since expired, or been revoked or removed."""
        current = self._keys.get(key.digest)
        state = current.state if current else "revoked"
        return None if state == "active" else RequestError(Fault.UNAUTHENTICATED, f"this API key is {state}")

    async def keep_reloading(self) -> None:
        while self._file:
            await asyncio.sleep(_RELOAD_S)
            version = await asyncio.to_thread(self._file_version)  # even stat() can hang on a network file system
            if version == self._version:
                continue
            self._version = None  # a read that fails for a moment is tried again, so that no revocation is missed
            try:
                text = await asyncio.to_thread(read_text, self._file)
                self._version = version
                self._use(await asyncio.to_thread(parse_keys, text, self._file))
                self.problem = ""
                log.info("reloaded %d API keys", len(self._keys))
            except KeysFileError as error:
                if str(error) != self.problem:
                    log.error("keeping the previous keys: %s", error)
                self.problem = str(error)

    def _use(self, file: KeysFile) -> None:
        self._keys = file.keys
        active = [key for key in file.keys.values() if key.state == "active"]
        self.has_several_keys = len(active) > 1
        self.has_several_tenants = len({key.tenant for key in active}) > 1
        self._usage.start_at_zero(file.keys.values())
        for warning in file.warnings():
            log.warning("%s", warning)

    def _file_version(self) -> tuple[int, int, int] | None:
        try:
            stat = self._file.stat() if self._file else None
        except OSError:
            return None
        return (stat.st_ino, stat.st_size, stat.st_ctime_ns) if stat else None
