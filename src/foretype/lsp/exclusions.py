"""Which files must not leave the machine: by their name, or by a project's list."""

import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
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
    """By any .gitignore above it, its repository's info/exclude, or the user's own list. Raises UnusableList."""
    return _folder_that_lists(path, _gits_lists, is_folder) is not None


def _gits_lists(folder: Path) -> list[str]:
    """A later one overrules an earlier one."""
    is_repository = os.path.lexists(os.path.join(folder, ".git"))
    return [*(_private_lists(folder) if is_repository else ()), os.path.join(folder, ".gitignore")]


@lru_cache(64)
def _private_lists(repository: Path) -> tuple[str, str]:
    """Git is asked, since a configuration can include others, and a worktree has its folder elsewhere."""
    usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", "ignore")
    users = _ask_git(repository, "config", "--path", "core.excludesFile") or usual
    own = _ask_git(repository, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
    return os.path.join(repository, users), os.path.join(repository, own)


def _ask_git(repository: Path, *arguments: str) -> str:
    """Empty if git is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(repository), *arguments]
        output = subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=5)
        return os.fsdecode(output).rstrip("\r\n")
    return ""


def _why_name_is_excluded(path: Path) -> str:
    # No project's list can take these back: its `!config/**` is not meant to send config/.env.
    if pattern := secret_name_of(path.as_posix()):
        return f"it matches {pattern}, which usually holds secrets"
    if not path.root:  # it has never been saved, so it is in no project
        return ""
    found = _folder_that_lists(path, lambda folder: [os.path.join(folder, LIST_NAME)])
    return f"{found / LIST_NAME} lists it" if found else ""


def _folder_that_lists(path: Path, lists_of: Callable[[Path], list[str]], is_folder: bool = False) -> Path | None:
    # As in git, the nearest list that has a rule decides, and nothing in an excluded folder can be included again.
    lists: list[tuple[Path, GitIgnoreSpec]] = []
    for folder, entry in pairwise([*reversed(path.parents), path]):
        for name in lists_of(folder):
            if spec := _list_at(name):
                lists.insert(0, (folder, spec))
        for base, spec in lists:
            is_excluded = _last_rule(spec, _relative(entry, base, is_folder or entry != path))
            if is_excluded:
                return base
            if is_excluded is not None:
                break
    return None


def _last_rule(spec: GitIgnoreSpec, name: str) -> bool | None:
    """For this very name. pathspec would also apply the rules for its folders, so `!src` would undo a `*.sql` above."""
    return next((rule.include for rule in reversed(spec.patterns) if rule.regex and rule.regex.fullmatch(name)), None)


def _relative(entry: PurePath, base: PurePath, is_folder: bool) -> str:
    return folded("/".join(entry.parts[len(base.parts) :]) + "/" * is_folder)


def _list_at(path: str) -> GitIgnoreSpec | None:
    if not os.path.lexists(path) or path == os.devnull:  # the usual way to turn git's global list off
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
