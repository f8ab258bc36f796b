"""Finds the API key that a request carries, and keeps the keys up to date with their file."""

import hmac
import logging
from pathlib import Path

from foretype.keys.file import EVERY_NAME, ApiKey, KeysFile, digest_of, read_keys
from foretype.protocol.errors import Fault, RequestError
from foretype.startup.watched_file import WatchedFile
from foretype_gateway import metrics
from foretype_gateway.access.call import Call
from foretype_gateway.usage import UsageMetrics

log = logging.getLogger("foretype.gateway")

_ANONYMOUS = ApiKey(tenant="anonymous", name="anonymous", phrases=EVERY_NAME)
_STRANGER = ApiKey(tenant="anonymous", name="anonymous", models=frozenset())


class Authenticator:
    def __init__(self, keys_file: Path | None, usage: UsageMetrics) -> None:
        self._usage = usage
        # A revocation must not wait for the file to come to rest.
        self._file = WatchedFile(keys_file, read_keys, "keys", must_settle=False) if keys_file else None
        metrics.KEYS_STALE.set_function(lambda: bool(self.problem))
        self._use(self._file.value if self._file else KeysFile({_ANONYMOUS.digest: _ANONYMOUS}, {}))

    @property
    def problem(self) -> str:
        """Why the keys in force are not those in the file."""
        return self._file.problem if self._file else ""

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

    def viewer(self, call: Call) -> ApiKey:
        """For a route that needs no key. Once some key is kept to its models, a caller without one is shown none."""
        key = self.identify(call)
        if key and key.state == "active":
            return key
        return _STRANGER if self._limits_models else _ANONYMOUS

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
        if self._file:
            await self._file.keep_reloading(self._use)

    def _use(self, file: KeysFile) -> None:
        self._keys = file.keys
        active = [key for key in file.keys.values() if key.state == "active"]
        self.has_several_keys = len(active) > 1
        self.has_several_tenants = len({key.tenant for key in active}) > 1
        self._limits_models = any(key.models is not EVERY_NAME for key in active)
        self._usage.start_at_zero(file.keys.values())
        for warning in file.warnings():
            log.warning("%s", warning)
