"""`foretype config`."""

import json
import re
from typing import Any

from foretype.cli.options import Given
from foretype.cli.tables import add_row, console, new_table, plain
from foretype.protocol.errors import StartupError
from foretype.startup.catalog import SERVING_COMMANDS, as_text, flag_of, nearest_name
from foretype.startup.loading import load

_HIDDEN = "**********"  # as pydantic shows a secret
_URLS = ("redis_url", "otlp_endpoint")


def show_config(service: str, given: Given, as_json: bool) -> None:
    if (kind := SERVING_COMMANDS.get(service)) is None:
        nearest = nearest_name(service, SERVING_COMMANDS)
        raise StartupError(f"{service!r} is not `up` or a service; the nearest name is {nearest}")
    if foreign := given.flags.keys() - kind.model_fields.keys():
        raise StartupError(f"`foretype {service}` does not take {flag_of(min(foreign))}")
    settings, sources = load(kind, given.flags, given.config)
    if "redis_password_file" in sources:
        sources.setdefault("redis_password", sources["redis_password_file"])
    values = settings.model_dump(mode="json")
    values |= {name: _without_credentials(values[name]) for name in _URLS}
    rows: dict[str, dict[str, Any]] = {
        name: {"value": values[name], "source": sources.get(name, "default")}
        for name in sorted(values, key=lambda name: (name not in sources, name))
    }
    file = given.config and str(given.config.absolute())
    if as_json:
        print(json.dumps({"service": service, "config_file": file, "settings": rows}, indent=2))
        return
    table = new_table("Setting", "From", "Value")
    for name, row in rows.items():
        add_row(table, name, row["source"], as_text(row["value"]) or "-")
    heading = f"Settings of `foretype {service}`, with {f'the config file {file}' if file else 'no config file'}"
    console().print(plain(heading, "bold"), table, sep="\n")


def _without_credentials(url: str) -> str:
    """Hides all up to the last @, and the query's values. It does not parse, as passwords are often left unescaped."""
    scheme, separator, rest = url.partition("://") if "://" in url else ("", "", url)
    start = rest.rfind("@")
    query = re.search(r"\?[^=]*=", rest)
    end = query.end() if query else len(rest)
    shown = rest[max(start, 0) : end] if start < end else ""
    return scheme + separator + _HIDDEN * (start >= 0) + shown + _HIDDEN * bool(query and shown)
