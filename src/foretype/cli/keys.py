"""`foretype keys`."""

import json
import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from foretype.cli.options import AsJson, PriorityName
from foretype.protocol.errors import StartupError

app = typer.Typer(help="Make, list, revoke and check the API keys in a keys file.", no_args_is_help=True)

File = Annotated[Path, typer.Option(envvar="FORETYPE_API_KEYS", help="The keys file, as gateways get it.")]


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="Shown in logs, metrics and `foretype requests`.")],
    tenant: Annotated[str, typer.Option(help="Keys of one tenant share its limits, and its turn in the queues.")],
    api_keys: File,
    expires: Annotated[
        str | None, typer.Option(help="A date such as 2030-01-31, or a time from now: 90d, 12h.")
    ] = None,
    requests_per_second: float | None = None,
    burst: int | None = None,
    max_concurrent: int | None = None,
    max_priority: PriorityName | None = None,
    min_confidence: float | None = None,
    answer_within_ms: int | None = None,
    workspace: bool | None = None,
    models: Annotated[str | None, typer.Option(help="The only models that it may use, with commas.")] = None,
    phrases: Annotated[str | None, typer.Option(help="The lists of phrases that it may use, with commas.")] = None,
    blocked: Annotated[str | None, typer.Option(help="Words that its answers never hold, with commas.")] = None,
) -> None:
    """Add a key, and print its secret. The file holds only the secret's digest."""
    from foretype.keys.editing import create_key

    options = {
        "expires": None if expires is None else _future_moment(expires),
        "requests_per_second": requests_per_second,
        "burst": burst,
        "max_concurrent": max_concurrent,
        "max_priority": max_priority and max_priority.value,
        "min_confidence": min_confidence,
        "answer_within_ms": answer_within_ms,
        "workspace": workspace,
        "models": _items(models),
        "phrases": _items(phrases),
        "blocked": _items(blocked),
    }
    print(create_key(api_keys, tenant, name, {field: value for field, value in options.items() if value is not None}))
    print(f"Added to {api_keys}. The secret cannot be shown again.", file=sys.stderr)


@app.command("list")
def list_keys(api_keys: File, as_json: AsJson = False) -> None:
    """List the keys, and the tenants' limits. No secret is shown."""
    from foretype.cli.key_list import describe, print_tables
    from foretype.keys.file import read_keys

    report = describe(read_keys(api_keys))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_tables(report)


@app.command()
def revoke(
    name: str,
    api_keys: File,
    tenant: Annotated[str | None, typer.Option(help="Needed if several tenants have a key of that name.")] = None,
    every_match: Annotated[bool, typer.Option("--all", help="Revoke all keys of that name.")] = False,
) -> None:
    """Revoke a key. Gateways refuse it, and end its open requests, within a second of seeing the file change."""
    from foretype.keys.editing import revoke_keys

    for key in revoke_keys(api_keys, name, tenant, every_match):
        print(f"The key {key.name!r} of tenant {key.tenant!r} is revoked.")


@app.command()
def check(
    api_keys: File,
    secret: Annotated[
        bool, typer.Option("--secret", help="Read a secret from standard input, and say whose it is.")
    ] = False,
) -> None:
    """Check a keys file as a gateway would, or a secret against it."""
    from foretype.keys.file import digest_of, read_keys

    file = read_keys(api_keys)
    if secret:
        given = typer.prompt("Secret", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline(4096)
        key = file.keys.get(digest_of(given.strip()))
        if key is None:
            raise StartupError(f"no key in {api_keys} has this secret")
        print(f"The key {key.name!r} of tenant {key.tenant!r} is {key.state}.")
        raise typer.Exit(0 if key.state == "active" else 1)
    active = [key for key in file.keys.values() if key.state == "active"]
    tenants = {key.tenant for key in active}
    print(f"{api_keys} is valid. Keys: {len(file.keys)}, of which {len(active)} active. Tenants: {len(tenants)}.")
    for warning in file.warnings():
        print(f"Warning: {warning}.")


def _items(text: str | None) -> list[str] | None:
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def _future_moment(text: str) -> datetime:
    from foretype.keys.expiry import parse_expiry

    now = datetime.now(UTC).replace(microsecond=0)
    if span := re.fullmatch(r"(\d{1,5}) ?([dhms])", text.strip().lower()):
        unit = {"d": "days", "h": "hours", "m": "minutes", "s": "seconds"}[span[2]]
        moment = now + timedelta(**{unit: int(span[1])})
    else:
        try:
            moment = parse_expiry(text)
        except ValueError as error:
            raise StartupError(f"--{error}") from None
    if moment <= now:
        raise StartupError(f"--expires {text} has already passed")
    return moment
