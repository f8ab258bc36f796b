"""Which web pages may call the gateway. A browser names the page's origin, and other clients name none."""

import ipaddress
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from aiohttp import web

from foretype.protocol.errors import Fault, RequestError
from foretype.startup.settings import GatewaySettings

_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class Origins:
    def __init__(self, settings: GatewaySettings) -> None:
        given = filter(None, (each.strip().lower() for each in settings.allow_origins.split(",")))
        self._patterns = [pattern.replace("[", "[[]") for each in given for pattern in _origins_meant(each)]
        self._has_keys = settings.api_keys is not None

    def check(self, request: web.Request) -> None:
        origin = request.headers.get("Origin")
        if origin is not None and not (self._is_listed(origin) or self._is_own(origin, request)):
            message = f"pages from {origin[:200]!r} may not call this gateway; add that origin to --allow-origins"
            raise RequestError(Fault.FORBIDDEN, message)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        headers = response.headers
        origin = request.headers.get("Origin", "")
        if self._patterns:
            headers["Vary"] = "Origin"
        if self._is_listed(origin):
            headers["Access-Control-Allow-Origin"] = origin
            headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After, Retry-After-Ms"
            if request.method == "OPTIONS":
                asked = request.headers.get("Access-Control-Request-Headers", "")
                headers["Access-Control-Allow-Headers"] = ", ".join(re.findall(r"[A-Za-z0-9_-]+", asked))
                headers["Access-Control-Allow-Methods"] = "GET, POST"
                headers["Access-Control-Allow-Private-Network"] = "true"
                headers["Access-Control-Max-Age"] = "600"

    def _is_listed(self, origin: str) -> bool:
        is_sendable = bool(origin) and origin.isascii() and origin.isprintable()
        return is_sendable and any(fnmatchcase(origin.lower(), pattern) for pattern in self._patterns)

    def _is_own(self, origin: str, request: web.Request) -> bool:
        """Whether the page is this gateway's playground.

        Any site can point its own DNS name at this address, so a host name is trusted only if API keys are required.
        """
        with suppress(ValueError):
            page = urlsplit(origin)
            if page.netloc == request.headers.get("Host") or request.headers.get("Sec-Fetch-Site") == "same-origin":
                return self._has_keys or page.hostname == "localhost" or bool(ipaddress.ip_address(page.hostname or ""))
        return False


def _origins_meant(given: str) -> list[str]:
    """The origins as a browser names them, for an entry that may have a path, a default port or no scheme."""
    if given in ("*", "null"):
        return [given]
    scheme, _, rest = given.rpartition("://")
    host = rest.partition("/")[0]
    schemes = [scheme] if scheme else ["http", "https"]
    return [_DEFAULT_PORT.sub(r"\1\2", f"{each}://{host}") for each in schemes]
