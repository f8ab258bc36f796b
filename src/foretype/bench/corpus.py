"""The source files that prompts are cut from."""

import os
import random
import sysconfig
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from foretype.protocol.errors import StartupError
from foretype.text.unicode import read_text_file

MOST_FILES = 512
MOST_BYTES = 1 << 20
_LONGEST_LINE = 1000  # beyond which a file is minified or generated
_SKIPPED_FOLDERS = ("node_modules", "site-packages", "__pycache__")


def read_corpus(folder: Path | None, pattern: str) -> list[str]:
    """With LF line endings and no BOM, however they were saved. Without a folder, Python's own library."""
    if folder is None:
        folder = Path(sysconfig.get_path("stdlib"))
        paths = sorted(folder.glob("*.py"))
    elif not folder.exists():
        raise StartupError(f"--corpus {folder} does not exist")
    else:
        paths = [folder] if folder.is_file() else sorted(_walk(folder, pattern.lower()))
    random.Random(0).shuffle(paths)
    texts: list[str] = []
    skipped: Counter[str] = Counter()
    for path in paths:
        try:
            texts.append(_read(path))
        except (OSError, ValueError) as error:
            skipped[error.strerror or "unreadable" if isinstance(error, OSError) else str(error)] += 1
        if len(texts) == MOST_FILES:
            break
    if not texts:
        reasons = "; ".join(f"{count} skipped as {reason}" for reason, count in skipped.items())
        raise StartupError(f"no source file in {folder} matches --glob {pattern!r}" + f" ({reasons})" * bool(reasons))
    return texts


def _walk(folder: Path, pattern: str) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _SKIPPED_FOLDERS]
        # Hidden files such as .env hold secrets, and prompts go to whichever server is being measured.
        paths = (Path(parent, name) for name in names if not name.startswith(".") and fnmatch(name.lower(), pattern))
        yield from filter(Path.is_file, paths)


def _read(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"larger than {MOST_BYTES} bytes")
    return checked_source(read_text_file(path, MOST_BYTES))


def checked_source(text: str) -> str:
    """Raises ValueError, with what it is if not source code."""
    if "\0" in text:
        raise ValueError("binary")
    if not text.strip():
        raise ValueError("empty")
    if max(map(len, text.split("\n"))) > _LONGEST_LINE:
        raise ValueError("minified")
    return text.rstrip("\n") + "\n"
