"""Reads the TOML file of API keys. docs/security.md describes it."""

import hashlib
import math
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from foretype.keys.expiry import parse_expiry
from foretype.protocol.errors import Fault, RequestError, StartupError
from foretype.protocol.request import MAX_ANSWER_WITHIN_MS, Priority
from foretype.text.blocked import MAX_FILE_BYTES as MAX_BLOCKED_BYTES
from foretype.text.blocked import MAX_WORD_CHARACTERS, MAX_WORDS, BlockedWords
from foretype.text.unicode import read_text_file

MAX_FILE_BYTES = 16 << 20
MAX_NAME_CHARACTERS = 128
EVERY_NAME = frozenset("*")  # of a model, or of a list of phrases

_Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARACTERS)]
_Word = Annotated[str, Meta(min_length=1, max_length=MAX_WORD_CHARACTERS)]


class KeysFileError(StartupError):
    """The message never quotes a secret."""


class Quota(NamedTuple):
    """The limits of a key, or of all of a tenant's keys together. 0 means no limit."""

    requests_per_second: float = 0
    burst: int = 0
    max_concurrent: int = 0


_UNLIMITED = Quota()


@dataclass(frozen=True)
class ApiKey:
    tenant: str
    name: str
    digest: bytes = b""
    quota: Quota = _UNLIMITED
    tenant_quota: Quota = _UNLIMITED
    shares_cache: bool = False  # with its tenant's other keys
    max_priority: Priority = Priority.INTERACTIVE
    min_confidence: float | None = None  # for its requests that give none
    expires: datetime | None = None
    revoked: bool = False
    answer_within_ms: int | None = None  # these two as `min_confidence`
    workspace: bool | None = None
    models: frozenset[str] = EVERY_NAME  # served names, in lower case
    phrases: frozenset[str] = frozenset()  # the names of lists, likewise
    blocked: tuple[BlockedWords, ...] = ()  # its tenant's and its own

    def may_use_model(self, name: str) -> bool:
        return self.models is EVERY_NAME or name.lower() in self.models

    def may_use_phrases(self, name: str) -> bool:
        return self.phrases is EVERY_NAME or name.lower() in self.phrases

    @property
    def state(self) -> Literal["active", "expired", "revoked"]:
        if self.revoked:
            return "revoked"
        return "expired" if self.expires and self.expires <= datetime.now(UTC) else "active"

    def allowed_priority(self, asked: Priority | None) -> Priority:
        if asked is not None and asked < self.max_priority:
            raise RequestError(Fault.FORBIDDEN, f"priority {asked.label} is above this key's {self.max_priority.label}")
        return self.max_priority if asked is None else asked


@dataclass(frozen=True)
class KeysFile:
    keys: dict[bytes, ApiKey]  # by the digest of their secrets, in the file's order
    tenant_quotas: dict[str, Quota]
    sharing_tenants: set[str] = field(default_factory=set)  # those with `share_cache`

    def warnings(self) -> list[str]:
        """These are not errors, because a refused file would keep a tenant's last key in force after its removal."""
        unused = self.tenant_quotas.keys() - {key.tenant for key in self.keys.values()}
        return [f"the limits of tenant {name!r} apply to nothing, as no key has that tenant" for name in sorted(unused)]


class _CommonFields(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    requests_per_second: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    burst: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    max_concurrent: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    models: list[str] | None = None
    phrases: list[str] | None = None
    blocked: Annotated[list[_Word], Meta(max_length=MAX_WORDS)] = []

    def blocked_words(self) -> tuple[BlockedWords, ...]:
        if sum(len(word.encode()) + 1 for word in self.blocked) > MAX_BLOCKED_BYTES:
            raise ValueError(f"blocked has more than {MAX_BLOCKED_BYTES:,} bytes")
        return (words,) if self.blocked and (words := BlockedWords(self.blocked)) else ()

    def quota(self) -> Quota:
        if self.burst and not self.requests_per_second:
            raise ValueError("burst needs requests_per_second")
        rate = self.requests_per_second or 0
        return Quota(rate, self.burst or math.ceil(rate), self.max_concurrent or 0)


class _TenantTable(_CommonFields):
    name: _Name
    share_cache: bool = False


class _Inherited(NamedTuple):
    """What a tenant's keys get from it, beside its limits."""

    models: frozenset[str] | None = None
    phrases: frozenset[str] | None = None
    blocked: tuple[BlockedWords, ...] = ()


class _KeyTable(_CommonFields):
    tenant: _Name
    secret: str = ""
    sha256: str = ""
    name: str = ""
    max_priority: str = "interactive"
    min_confidence: Annotated[float, Meta(ge=0, le=1)] | None = None
    answer_within_ms: Annotated[int, Meta(ge=0, le=MAX_ANSWER_WITHIN_MS)] | None = None
    workspace: bool | None = None
    expires: Any = None  # one of TOML's dates, or a string
    revoked: bool = False


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def read_keys(path: Path) -> KeysFile:
    return parse_keys(read_text(path), path)


def read_text(path: Path) -> str:
    try:
        return read_text_file(path, MAX_FILE_BYTES)
    except OSError as error:
        raise KeysFileError(f"cannot read the keys file {path}: {error.strerror}") from None
    except ValueError as error:
        raise KeysFileError(f"cannot read the keys file {path}: {error}") from None


def parse_keys(text: str, path: Path) -> KeysFile:
    """`path` is for the error messages."""
    try:
        document = _fold_names(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise KeysFileError(f"the keys file {path} is not valid TOML: {error}") from None
    key_tables, tenant_tables = document.pop("key", None), document.pop("tenant", [])
    if document or not isinstance(key_tables, list) or not isinstance(tenant_tables, list):
        raise KeysFileError(
            f"the keys file {path} must hold [[key]] tables (or `key = []` for none), and may hold [[tenant]] tables"
        )
    file = KeysFile({}, {})
    inherited: dict[str, _Inherited] = {}
    for number, table in enumerate(tenant_tables, start=1):
        with _located(f"tenant {number} in {path}"):
            tenant = msgspec.convert(_fold_names(table), _TenantTable)
            if tenant.name.strip() in file.tenant_quotas:
                raise ValueError("its name is an earlier tenant's too")
            file.tenant_quotas[tenant.name.strip()] = tenant.quota()
            inherited[tenant.name.strip()] = _Inherited(
                _names(tenant.models), _names(tenant.phrases), tenant.blocked_words()
            )
            if tenant.share_cache:
                file.sharing_tenants.add(tenant.name.strip())
    for number, table in enumerate(key_tables, start=1):
        with _located(f"key {number} in {path}"):
            fields = msgspec.convert(_fold_names(table), _KeyTable)
            key = _parse_key(fields, number, file, inherited.get(fields.tenant.strip(), _Inherited()))
            if key.digest in file.keys:
                raise ValueError("its secret is an earlier key's too")
            file.keys[key.digest] = key
    return file


def fold_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


@contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise KeysFileError(f"{place}: {error}") from None


def _fold_names(table: object) -> dict[str, object]:
    if not isinstance(table, dict):
        raise ValueError("it is not a table")
    folded = {fold_name(name): value for name, value in table.items()}
    if len(folded) != len(table):
        raise ValueError("a name stands twice, in different spellings")
    return folded


def _names(written: list[str] | None) -> frozenset[str] | None:
    if written is None:
        return None
    names = frozenset(name.strip().lower() for name in written)
    return EVERY_NAME if names >= EVERY_NAME else names


def _allowed(*limits: frozenset[str] | None, default: frozenset[str]) -> frozenset[str]:
    """A key may narrow what its tenant allows, and never widen it."""
    if all(each is None for each in limits):
        return default
    named = [each for each in limits if each is not None and each is not EVERY_NAME]
    return frozenset.intersection(*named) if named else EVERY_NAME


def _parse_key(table: _KeyTable, number: int, file: KeysFile, inherited: _Inherited) -> ApiKey:
    tenant = table.tenant.strip()
    secret = table.secret.strip()
    sha256 = table.sha256.strip()
    priority = table.max_priority.strip().upper()
    if bool(secret) == bool(sha256):
        raise ValueError("it needs either secret or sha256")
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError("secret must be printable ASCII, as it travels in a header")
    if sha256 and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise ValueError("sha256 must be 64 hexadecimal digits")
    if priority not in Priority.__members__:
        raise ValueError("max_priority must be interactive, standard or batch")
    if not tenant:
        raise ValueError("tenant is blank")
    return ApiKey(
        tenant=tenant,
        # Names appear in metrics, so a default must not be derived from the secret.
        name=table.name.strip()[:MAX_NAME_CHARACTERS] or f"key-{number}",
        digest=digest_of(secret) if secret else bytes.fromhex(sha256),
        quota=table.quota(),
        tenant_quota=file.tenant_quotas.get(tenant, _UNLIMITED),
        shares_cache=tenant in file.sharing_tenants,
        max_priority=Priority[priority],
        min_confidence=table.min_confidence,
        answer_within_ms=table.answer_within_ms,
        workspace=table.workspace,
        expires=None if table.expires is None else parse_expiry(str(table.expires)),
        revoked=table.revoked,
        models=_allowed(_names(table.models), inherited.models, default=EVERY_NAME),
        phrases=_allowed(_names(table.phrases), inherited.phrases, default=frozenset()),
        blocked=inherited.blocked + table.blocked_words(),
    )
