"""Adds keys to a keys file, and revokes them. Comments and the order of keys are kept."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT

from foretype.keys.file import (
    MAX_FILE_BYTES,
    MAX_NAME_CHARACTERS,
    ApiKey,
    KeysFile,
    KeysFileError,
    digest_of,
    fold_name,
    parse_keys,
    read_text,
)


def create_key(path: Path, tenant: str, name: str, options: Mapping[str, object]) -> str:
    """Returns the secret, of which the file gets only the digest. Creates the file if there is none."""
    tenant, name = tenant.strip(), name.strip()
    if not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise KeysFileError(f"a key's name must have 1 to {MAX_NAME_CHARACTERS} characters")
    secret = f"ft-{secrets.token_urlsafe(24)}"
    table = {"name": name, "tenant": tenant, "sha256": digest_of(secret).hex(), **options}
    with _editing(path, may_be_new=True) as (document, file):
        if any((key.tenant, key.name, key.state) == (tenant, name, "active") for key in file.keys.values()):
            raise KeysFileError(f"tenant {tenant!r} already has a key named {name!r}; choose another name")
        spelling = _spelling_of("key", document)
        if not file.keys:
            del document[spelling]
            document[spelling] = [table]
        elif isinstance(document[spelling], AoT):
            document[spelling].append(table)
            document[spelling][-1].trivia.indent = "\n"  # a blank line above it
        else:
            document[spelling].append(tomlkit.inline_table().add("name", name))
            document[spelling][-1].update(table)
    return secret


def revoke_keys(path: Path, name: str, tenant: str | None, every_match: bool) -> list[ApiKey]:
    """A revoked key stays in the file, so that its requests are still logged under its name."""
    with _editing(path) as (document, file):
        named = {
            position: key
            for position, key in enumerate(file.keys.values())
            if key.name == name.strip() and tenant in (None, key.tenant)
        }
        if not named:
            raise KeysFileError(f"{path} has no such key; `foretype keys list` shows the names and tenants")
        matches = {position: key for position, key in named.items() if not key.revoked}
        if len(matches) > 1 and not every_match:
            tenants = ", ".join(sorted({key.tenant for key in matches.values()}))
            raise KeysFileError(f"{len(matches)} keys have that name, in {tenants}; give --tenant, or --all")
        for position in matches:
            table = document[_spelling_of("key", document)][position]
            table[_spelling_of("revoked", table)] = True
    return list((matches or named).values())


def _spelling_of(name: str, table: Mapping[str, Any]) -> str:
    return next((spelling for spelling in table if fold_name(spelling) == name), name)


@contextmanager
def _editing(path: Path, may_be_new: bool = False) -> Iterator[tuple[Any, KeysFile]]:
    """Gives the file as a document to change, and as its keys. Only a valid result is written."""
    target = path.resolve()  # so that a link stays a link
    try:
        with _locked(target.parent):
            is_new = may_be_new and not (target.exists() and target.stat().st_size)
            text = "key = []\n" if is_new else read_text(path).rstrip("\n") + "\n"
            file = parse_keys(text, path)
            document = tomlkit.parse(text)
            yield document, file
            changed = tomlkit.dumps(document).lstrip("\n")
            parse_keys(changed, path)
            _replace(target, changed.encode())
    except OSError as error:
        raise KeysFileError(f"cannot write the keys file {path}: {error.strerror}") from None
    except UnicodeEncodeError:
        raise KeysFileError("a name or a tenant is not valid UTF-8") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock is on the folder, as the file itself is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, data: bytes) -> None:
    """In one step, so that no gateway reads half a file. The owner and the mode stay, so gateways can still read it."""
    if len(data) > MAX_FILE_BYTES:
        raise KeysFileError(f"the keys file would be larger than {MAX_FILE_BYTES} bytes; delete its revoked keys")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".keys-") as folder:
        new = Path(folder) / path.name
        with new.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        new.chmod(0o600)
        if path.exists():
            old = path.stat()
            os.chown(new, old.st_uid, old.st_gid)
            new.chmod(old.st_mode)
        new.replace(path)
