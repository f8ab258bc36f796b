"""Reads the TOML file of --config. docs/configuration.md describes it."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError

from foretype.keys.file import fold_name
from foretype.model.spec import is_path
from foretype.protocol.errors import StartupError
from foretype.startup.catalog import SERVICES, nearest_name, services_taking
from foretype.startup.settings import StackSettings
from foretype.text.unicode import read_text_file

MAX_FILE_BYTES = 1 << 20
LISTS = ("model", "adapter", "alias", "allow_origins", "phrases", "transport")  # strings with commas

_FIELDS = StackSettings.model_fields  # `up` has every service's settings
_WITH_SOURCES = ("model", "adapter", "draft_model", "phrases")  # their entries are [NAME=]SOURCE
_WORKERS = ("prefill-worker", "decode-worker")
# Table headers are only headings. Each may stand above the settings that no other service than these takes.
_HEADINGS: dict[str, tuple[str, ...]] = {
    **{fold_name(service): (service,) for service in SERVICES},
    **dict.fromkeys(("worker", "workers"), _WORKERS),
    **dict.fromkeys(("foretype", "up"), tuple(SERVICES)),
}


def read_config(path: Path) -> dict[str, Any]:
    """Checks the settings of all services, so that any of them finds a mistake. No error repeats a value."""
    try:
        document = tomllib.loads(read_text_file(path, MAX_FILE_BYTES))
    except IsADirectoryError:
        raise StartupError(f"{path} is a folder; give --config, or FORETYPE_CONFIG, a TOML file") from None
    except OSError as error:
        raise StartupError(f"cannot read the config file {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StartupError(
            f'the config file {path} is not valid TOML: {error}; write each setting once, as name = 1 or name = "text"'
        ) from None
    except ValueError as error:
        raise StartupError(f"cannot read the config file {path}: {error}") from None
    values: dict[str, Any] = {}
    try:
        for name, value in _entries(document):
            if name in values:
                raise ValueError(f"{name} is set twice")
            values[name] = _checked(name, value, path.absolute().parent)
    except ValueError as error:
        raise StartupError(f"in the config file {path}, {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def _entries(document: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if not isinstance(value, dict):
            yield _setting_named(key), value
            continue
        if (meant := _HEADINGS.get(fold_name(key))) is None:
            raise ValueError(
                f"{key[:80]!r} is a table, and no setting takes one; "
                'write the settings without a header, such as redis_url = "..." or phrases = ["NAME=FILE"]'
            )
        for inner_key, inner_value in value.items():
            name = _setting_named(inner_key)
            if others := [service for service in services_taking(name) if service not in meant]:
                raise ValueError(
                    f"{name} is under [{key}], but would apply to {' and '.join(others)} too; "
                    "move it above the first header, or give it to one service as a flag"
                )
            yield name, inner_value


def _setting_named(key: str) -> str:
    name = fold_name(key)
    if name not in _FIELDS:
        raise ValueError(f"{key[:80]!r} is not a setting; the nearest name is {nearest_name(name, _FIELDS)}")
    return name


def _checked(name: str, value: Any, folder: Path) -> Any:
    """None if it is empty, which leaves the setting unset, as an empty variable does."""
    if name in LISTS and isinstance(value, list):
        if not all(isinstance(entry, str) for entry in value):
            raise ValueError(f"{name} must be a string or an array of strings")
        value = ",".join(value)
    if value == "":
        return None
    field = _FIELDS[name]
    if isinstance(value, str) and "\0" in value:  # neither a path nor a variable can hold one
        raise ValueError(f"{name} has a NUL character")
    kind: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    try:
        checked = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        needs_text = problem["type"] in ("string_type", "path_type", "is_instance_of")
        raise ValueError(f"{name}: {'give one string, in quotes' if needs_text else problem['msg']}") from None
    if isinstance(value, bool) and bool not in (field.annotation, *get_args(field.annotation)):
        raise ValueError(f"{name}: give a number, not true or false")
    if isinstance(checked, Path):
        return folder / os.path.expanduser(checked)
    if name in _WITH_SOURCES:
        entries = filter(None, map(str.strip, checked.split(",")))
        return ",".join(_with_full_path(entry, folder, is_file=name == "phrases") for entry in entries)
    return checked


def _with_full_path(entry: str, folder: Path, is_file: bool) -> str:
    """A source such as `models/coder` could be a hub name too. It is a path if it exists, as it is for --model."""
    name, equals, source = entry.partition("=") if "=" in entry and not is_path(entry) else ("", "", entry)
    path = folder / os.path.expanduser(source := source.strip())
    if source and (is_file or is_path(source) or os.path.exists(path)):
        source = str(path)
    return f"{name.strip()}{equals}{source}"
