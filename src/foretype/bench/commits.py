"""Makes up a session from a repository's latest commits: each file is opened as it was, and its changes are typed."""

import difflib
import os
import random
import re
import subprocess
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import accumulate, islice
from pathlib import Path, PurePosixPath

from foretype.bench.corpus import checked_source
from foretype.bench.invented_edits import type_piece
from foretype.bench.recordings import Event, Patch, Session
from foretype.kv import common_length
from foretype.protocol.errors import StartupError
from foretype.text.line_endings import normalize_newlines
from foretype.text.secret_files import holds_private_key, secret_name_of
from foretype.text.workspace_limits import MAX_FILE_CHARACTERS

_EDITED_FILES = 4  # of a commit
_OPEN_BESIDE = 8  # unchanged files from their folders
_EDITS_A_FILE = 150
_EDIT_MS = 200
_LINE = re.compile(r"\n?[^\n]*")


def session_from_commits(repository: Path, commits: int, pattern: str, chance: random.Random) -> Session:
    """The oldest commit first. Merges are left out, and so is one that has no parent."""
    events: list[Event] = []
    latest = _git(repository, "log", f"-{commits}", "--min-parents=1", "--max-parents=1", "--format=%H")
    for commit in reversed(latest.split()):
        events += _events_of(repository, commit, pattern.lower(), chance)
    if not any(event.patches for event in events):
        raise StartupError(f"the last {commits} commits of {repository} change no source file that matches {pattern!r}")
    for number, event in enumerate(events):
        event.ms = number * _EDIT_MS
    return Session(events)


def _events_of(repository: Path, commit: str, pattern: str, chance: random.Random) -> Iterator[Event]:
    def sources(listing: str) -> list[str]:
        return [path for path in listing.split("\0") if path and _is_wanted(PurePosixPath(path), pattern)]

    parent = f"{commit}^"
    changed = sources(_git(repository, "diff", "-z", "--name-only", "--relative", "--diff-filter=AM", parent, commit))
    earlier = sources(_git(repository, "ls-tree", "-z", "-r", "--name-only", parent))
    versions = {}
    for path in chance.sample(changed, min(len(changed), _EDITED_FILES)):
        old, new = _read(repository, parent, path) if path in earlier else "", _read(repository, commit, path)
        if old is not None and new is not None:
            versions[path] = old, new
    folders = set(map(os.path.dirname, versions))
    beside = [path for path in earlier if os.path.dirname(path) in folders and path not in versions]
    for path in chance.sample(beside, min(len(beside), _OPEN_BESIDE)):
        if text := _read(repository, parent, path):
            yield Event(path, open=text)
    yield from (Event(path, open=old) for path, (old, _) in versions.items())
    for path, (old, new) in versions.items():
        yield from (Event(path, patches=[patch]) for patch in islice(_patches(old, new, chance), _EDITS_A_FILE))


def _patches(old: str, new: str, chance: random.Random) -> Iterator[Patch]:
    """From the top down, so that the text above each change is already the new one."""
    old_lines, new_lines = old.splitlines(True), new.splitlines(True)
    starts = [0, *accumulate(map(len, new_lines))]
    for kind, old_start, old_end, start, end in difflib.SequenceMatcher(None, old_lines, new_lines).get_opcodes():
        if kind == "equal":
            continue
        removed, added, position = "".join(old_lines[old_start:old_end]), "".join(new_lines[start:end]), starts[start]
        if not removed and position and added.endswith("\n"):  # Enter, at the end of the line above
            added, position = "\n" + added[:-1], position - 1
        same_start = common_length(removed, added)
        removed, added, position = removed[same_start:], added[same_start:], position + same_start
        same_end = common_length(removed[::-1], added[::-1])
        if len(removed) > same_end:
            yield position, len(removed) - same_end, ""
        for line in _LINE.findall(added[: len(added) - same_end]):
            yield from type_piece(line, position, chance)
            position += len(line)


def _is_wanted(path: PurePosixPath, pattern: str) -> bool:
    """The text goes to whichever server is being measured."""
    is_hidden = any(part.startswith(".") for part in path.parts)
    return fnmatch(path.name.lower(), pattern) and not is_hidden and not secret_name_of(str(path))


def _read(repository: Path, commit: str, path: str) -> str | None:
    """None unless it is source code."""
    name = f"{commit}:./{path}"
    try:
        if int(_git(repository, "cat-file", "-s", name)) > MAX_FILE_CHARACTERS:
            return None
        text = checked_source(normalize_newlines(_git(repository, "cat-file", "blob", name)))
    except (ValueError, StartupError):  # the second for a submodule
        return None
    return None if holds_private_key(text) else text


def _git(repository: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", "-C", repository, *arguments], capture_output=True)
    except OSError as error:
        raise StartupError(f"--commits needs git: {error.strerror}") from None
    if done.returncode:
        raise StartupError(f"git cannot read {repository}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")
