"""Reads the files of a project that are nearest to the edited one, and of its kind."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from foretype.lsp.exclusions import Excluded, is_ignored_by_git, why_excluded
from foretype.text.secret_files import holds_private_key
from foretype.text.unicode import read_text_file

MOST_FILES = 64
MOST_CHARACTERS = 256 << 10  # of all. A gateway holds this much for each of its editors.
_LARGEST_FILE = 64 << 10  # bytes. A larger one is probably generated.
_MOST_ENTRIES = 5000  # that are looked at


def read_nearby_files(edited: Path, roots: Sequence[Path]) -> dict[Path, str]:
    """The nearest first. There are none for a file that is in no project."""
    root = max(filter(edited.is_relative_to, roots), key=lambda each: len(each.parts), default=None)
    texts: dict[Path, str] = {}
    if root is None or not edited.suffix or ".." in edited.parts:
        return texts
    room = MOST_CHARACTERS
    for path in islice(_nearest_first(edited.parent, root), _MOST_ENTRIES):
        if path.suffix == edited.suffix and path != edited and path.is_file() and may_be_sent_unopened(path):
            with suppress(OSError, ValueError):
                text = read_text_file(path, min(_LARGEST_FILE, room))
                if "\0" not in text and not holds_private_key(text):
                    texts[path] = _without_secrets(path.name, text)
                    room -= len(text)
            if len(texts) == MOST_FILES:
                break
    return texts


def may_be_sent_unopened(path: Path, is_folder: bool = False) -> bool:
    """A link may lead out of the project."""
    try:
        is_excluded = not is_folder and why_excluded(path)
        return not (path.name.startswith(".") or path.is_symlink() or is_excluded or is_ignored_by_git(path, is_folder))
    except (Excluded, OSError):
        return False


@lru_cache(MOST_FILES)
def _without_secrets(name: str, text: str) -> str:
    """The gateway would drop these lines too, but the user has not opened this file, so they stay on the machine."""
    from foretype.text.redaction import without_secrets  # here, on a thread, as it would slow the server's start

    return without_secrets(name, text)


def _nearest_first(start: Path, root: Path) -> Iterator[Path]:
    """Every entry of the folders in the project, by how many steps up or down those are from `start`."""
    folders, seen = deque([start]), {start}
    while folders:
        folder = folders.popleft()
        neighbours = [] if folder == root else [folder.parent]
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in sorted(islice(listing, _MOST_ENTRIES), key=lambda entry: entry.name):
                yield (path := Path(entry.path))
                if entry.is_dir(follow_symlinks=False) and may_be_sent_unopened(path, is_folder=True):
                    neighbours.append(path)
        folders += [each for each in neighbours if each not in seen]
        seen.update(neighbours)
