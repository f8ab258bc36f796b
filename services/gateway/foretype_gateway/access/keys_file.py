"""Reads the TOML file of API keys. docs/security.md describes it."""

import hashlib
import math
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from foretype.protocol.errors import Fault, RequestError, StartupError
from foretype.protocol.messages import Priority
from foretype.text.unicode import read_text_file

MAX_FILE_BYTES = 16 << 20


class KeysFileError(Exception):
    """The message never quotes a secret."""


@dataclass(frozen=True)
class ApiKey:
    tenant: str
    digest: bytes = b""
    requests_per_second: float = 0  # 0 for no limit, here and in max_concurrent
    burst: int = 0
    max_concurrent: int = 0
    max_priority: Priority = Priority.INTERACTIVE
    min_confidence: float | None = None  # for its requests that give none

    def allowed_priority(self, asked: Priority | None) -> Priority:
        if asked is not None and asked < self.max_priority:
            raise RequestError(Fault.FORBIDDEN, f"priority {asked.label} is above this key's {self.max_priority.label}")
        return self.max_priority if asked is None else asked


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    tenant: Annotated[str, Meta(min_length=1, max_length=128)]
    secret: str = ""
    sha256: str = ""
    name: str = ""  # a label for people; the gateway ignores it
    requests_per_second: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    burst: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    max_concurrent: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    max_priority: str = "interactive"
    min_confidence: Annotated[float, Meta(ge=0, le=1)] | None = None


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def read_keys(path: Path) -> dict[bytes, ApiKey]:
    """The keys, by the digest of their secrets."""
    try:
        document = _fold_names(tomllib.loads(read_text_file(path, MAX_FILE_BYTES)))
    except OSError as error:
        raise KeysFileError(f"cannot read the keys file {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise KeysFileError(f"the keys file {path} is not valid TOML: {error}") from None
    tables = document.get("key")
    if set(document) != {"key"} or not isinstance(tables, list):
        raise KeysFileError(f"the keys file {path} must hold [[key]] tables and nothing else (or `key = []` for none)")
    keys: dict[bytes, ApiKey] = {}
    for number, table in enumerate(tables, start=1):
        try:
            fields = _fold_names(table) if isinstance(table, dict) else table
            key = _parse(msgspec.convert(fields, _Entry))
            if key.digest in keys:
                raise ValueError("its secret is an earlier key's too")
        except ValueError as error:
            raise KeysFileError(f"key {number} in {path}: {error}") from None
        keys[key.digest] = key
    return keys


def check(path: Path) -> None:
    """`foretype check-keys`."""
    try:
        keys = read_keys(path)
    except KeysFileError as error:
        raise StartupError(str(error)) from None
    print(f"{path} is valid. Keys: {len(keys)}. Tenants: {len({key.tenant for key in keys.values()})}.")


def _fold_names(table: dict[str, object]) -> dict[str, object]:
    folded = {name.strip().lower().replace("-", "_"): value for name, value in table.items()}
    if len(folded) != len(table):
        raise ValueError("a name stands twice, in different spellings")
    return folded


def _parse(entry: _Entry) -> ApiKey:
    secret = entry.secret.strip()
    sha256 = entry.sha256.strip()
    priority = entry.max_priority.strip().upper()
    if bool(secret) == bool(sha256):
        raise ValueError("it needs either secret or sha256")
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError("secret must be printable ASCII, as it travels in a header")
    if sha256 and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise ValueError("sha256 must be 64 hexadecimal digits")
    if priority not in Priority.__members__:
        raise ValueError("max_priority must be interactive, standard or batch")
    if not entry.tenant.strip():
        raise ValueError("tenant is blank")
    if entry.burst and not entry.requests_per_second:
        raise ValueError("burst needs requests_per_second")
    rate = entry.requests_per_second or 0
    digest = digest_of(secret) if secret else bytes.fromhex(sha256)
    return ApiKey(
        tenant=entry.tenant.strip(),
        digest=digest,
        requests_per_second=rate,
        burst=entry.burst or math.ceil(rate),
        max_concurrent=entry.max_concurrent or 0,
        max_priority=Priority[priority],
        min_confidence=entry.min_confidence,
    )
