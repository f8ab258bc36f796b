"""The folder in which the processes of one host meet."""

import os
import tempfile
from pathlib import Path

from foretype.protocol.errors import StartupError


def default_run_dir() -> Path:
    return Path(tempfile.gettempdir()) / f"foretype-{os.getuid()}"


def private_folder(path: Path) -> Path:
    """Creates the folder, and refuses one that another user could have planted in a shared place such as /tmp."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(
            f"cannot create {path} ({error.strerror}); give --run-dir a folder that you can write"
        ) from None
    if path.stat().st_uid not in (os.getuid(), 0):
        raise StartupError(f"{path} belongs to another user; give --run-dir a folder of your own")
    return path
