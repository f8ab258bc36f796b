"""Which files must not leave the machine: by their name, or by a project's list."""

import os
import re
from functools import lru_cache
from itertools import pairwise
from pathlib import Path, PurePath

from pathspec import GitIgnoreSpec

from foretype.text.secret_files import folded, secret_name_of
from foretype.text.unicode import read_text_file

LIST_NAME = ".foretypeignore"
MAX_LIST_BYTES = 256 << 10
KEY_REACH = 512  # positions around an edit, within which it can complete the start of a private key

_SECRET_LANGUAGES = ("dotenv", "env")


class Excluded(Exception):
    """A file is not to be sent. The message says why."""


class UnusableList(Excluded):
    """The files below such a list are all excluded, since it may name any of them."""


def why_excluded(path: Path, language: str = "") -> str:
    """Empty if it may be sent. It reads the lists as they are now, and judges a link's target too."""
    if language.lower() in _SECRET_LANGUAGES:
        return f"its language is {language}"
    names = dict.fromkeys([Path(os.path.normpath(path)), Path(os.path.realpath(path))]) if path.root else [path]
    return next(filter(None, map(_why_name_is_excluded, names)), "")


def is_ignored_by_git(path: Path, is_folder: bool) -> bool:
    """By any .gitignore above it. Raises UnusableList."""
    return _list_that_has(path, ".gitignore", is_folder) is not None


def _why_name_is_excluded(path: Path) -> str:
    # No project's list can take these back: its `!config/**` is not meant to send config/.env.
    if pattern := secret_name_of(path.as_posix()):
        return f"it matches {pattern}, which usually holds secrets"
    if not path.root:  # it has never been saved, so it is in no project
        return ""
    found = _list_that_has(path, LIST_NAME)
    return f"{found} lists it" if found else ""


def _list_that_has(path: Path, list_name: str, is_folder: bool = False) -> Path | None:
    # As in git, the nearest list that has a rule decides, and nothing in an excluded folder can be included again.
    lists: list[tuple[Path, GitIgnoreSpec]] = []
    for folder, entry in pairwise([*reversed(path.parents), path]):
        if spec := _list_in(folder, list_name):
            lists.insert(0, (folder, spec))
        for base, spec in lists:
            is_excluded = _last_rule(spec, _relative(entry, base, is_folder or entry != path))
            if is_excluded:
                return base / list_name
            if is_excluded is not None:
                break
    return None


def _last_rule(spec: GitIgnoreSpec, name: str) -> bool | None:
    """For this very name. pathspec would also apply the rules for its folders, so `!src` would undo a `*.sql` above."""
    return next((rule.include for rule in reversed(spec.patterns) if rule.regex and rule.regex.fullmatch(name)), None)


def _relative(entry: PurePath, base: PurePath, is_folder: bool) -> str:
    return folded("/".join(entry.parts[len(base.parts) :]) + "/" * is_folder)


def _list_in(folder: Path, name: str) -> GitIgnoreSpec | None:
    path = os.path.join(folder, name)
    if not os.path.lexists(path):
        return None
    try:
        status = os.stat(path)
        return _read_list(path, status.st_ctime_ns, status.st_mtime_ns, status.st_size)
    except (OSError, ValueError) as error:
        raise UnusableList(f"{path} cannot be used: {getattr(error, 'strerror', error)}") from None


@lru_cache(64)
def _read_list(path: str, *_version: int) -> GitIgnoreSpec:
    if not os.path.isfile(path):  # reading a pipe would never end
        raise ValueError("it is not a file")
    return GitIgnoreSpec.from_lines(map(_as_meant, read_text_file(Path(path), MAX_LIST_BYTES).split("\n")))


def _as_meant(line: str) -> str:
    """In git, an indented line, `./name` and `folder\\name` match nothing. Here that would be a leak."""
    line = re.sub(r"\\(?=[\w.]|$)", "/", line.lstrip())
    line = re.sub(r"^(!?)\./", r"\1/", line)
    # A last part of stars alone is spelled out, as pathspec has shortcuts for those that match only a part of a name.
    line = re.sub(r"(?<![^/!])\*\*(?=/?\s*$)", "**/*", line)
    return folded(re.sub(r"(?<![^/!])\*(?=/?\s*$)", "?*", line))
