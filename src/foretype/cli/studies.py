"""Finds the package `foretype_studies`, which is in the checkout and not in the wheel."""

import json
import os
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

from foretype.protocol.errors import StartupError


def require_studies() -> None:
    """Makes it importable from the checkout that Foretype was installed from, which installers record (PEP 610)."""
    origin = json.loads(distribution("foretype").read_text("direct_url.json") or "{}")
    if "dir_info" in origin:
        sys.path.append(os.path.join(unquote(urlsplit(origin["url"]).path), "studies"))
    if find_spec("foretype_studies") is None:
        raise StartupError(
            "this command needs the checkout's studies/ folder, which is not in the wheel; "
            "in a checkout that you keep, run: pip install '.[cpu,bench]'"
        )
