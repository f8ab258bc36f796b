"""Who is asking: what a front end knows of a call before it reads the body."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foretype.keys.file import ApiKey

MAX_LOGGED_HEADER = 128  # characters


@dataclass
class Call:
    id: str
    protocol: str
    peer: str
    headers: Mapping[str, Any]  # HTTP's or gRPC's
    key: ApiKey | None = None  # once it has been identified
    expires_at: float = math.inf  # on the monotonic clock. A client that hangs up after this has met its own deadline.
    is_logged: bool = False

    @property
    def client_request_id(self) -> str:
        return self._header("x-request-id")

    def log_fields(self) -> dict[str, str | int | float]:
        """The two that come from headers are whatever the client says, and are left out if it says nothing."""
        claimed = {"client_request_id": self.client_request_id, "forwarded_for": self._header("x-forwarded-for")}
        return {
            "request_id": self.id,
            "protocol": self.protocol,
            "tenant": self.key.tenant if self.key else "",
            "key": self.key.name if self.key else "",
            "peer": self.peer,
            **{name: value for name, value in claimed.items() if value},
        }

    def _header(self, name: str) -> str:
        return str(self.headers.get(name, ""))[:MAX_LOGGED_HEADER].encode(errors="replace").decode()
