"""Who is asking: what a front end knows of a call before it reads the body."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

MAX_LOGGED_HEADER = 128  # characters


class Call(Struct, frozen=True):
    id: str
    protocol: str
    peer: str
    headers: Mapping[str, Any]  # HTTP's or gRPC's
    timeout_s: float | None = None  # what was left of gRPC's own deadline when the call arrived

    @property
    def secret(self) -> str:
        """Of the API key that it carries, if any."""
        scheme, _, secret = str(self.headers.get("authorization", "")).strip().partition(" ")
        if scheme.lower() != "bearer":
            secret = str(self.headers.get("x-api-key", ""))
        return secret.strip()

    @property
    def client_request_id(self) -> str:
        return self._loggable_header("x-request-id")

    @property
    def forwarded_for(self) -> str:
        return self._loggable_header("x-forwarded-for")

    def _loggable_header(self, name: str) -> str:
        return str(self.headers.get(name, ""))[:MAX_LOGGED_HEADER].encode(errors="replace").decode()
