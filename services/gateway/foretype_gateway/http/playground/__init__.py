"""Joins the playground's files into one page, so that a proxy has no further paths to let through."""

import re
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from aiohttp import web

_LINKS = {"style": r'<link rel="stylesheet" href="([\w.]+)">', "script": r'<script src="([\w.]+)"></script>'}
_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)


class Playground:
    def __init__(self) -> None:
        """It reads files, so it belongs on a thread."""
        page, policy = _read("index.html"), _POLICY
        for tag, pattern in _LINKS.items():
            digests = []
            for link in re.finditer(pattern, page):
                source = _read(link[1])
                page = page.replace(link[0], f"<{tag}>{source}</{tag}>")
                digests.append(f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'")
            policy += f"; {tag}-src {' '.join(digests)}"
        self._body = page.encode()
        self._headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}

    def reply(self) -> web.Response:
        return web.Response(body=self._body, content_type="text/html", charset="utf-8", headers=self._headers)


def _read(name: str) -> str:
    """As text, which turns CRLF into LF, as a browser does before it checks a digest."""
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
