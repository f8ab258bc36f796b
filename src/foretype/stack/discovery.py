"""How `foretype status` finds the private Redis of `foretype up`."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from foretype.settings import default_run_dir, private_folder


@contextmanager
def advertised(redis_url: str) -> Iterator[None]:
    note = private_folder(default_run_dir()) / f"stack-{os.getpid()}"
    with note.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # held for as long as this process lives
        file.write(redis_url)
        file.flush()
        try:
            yield
        finally:
            note.unlink(missing_ok=True)


def running_stack_url() -> str | None:
    """The newest stack's."""
    for note in sorted(private_folder(default_run_dir()).glob("stack-*"), key=os.path.getmtime, reverse=True):
        with note.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read()
            note.unlink(missing_ok=True)  # its stack was killed
    return None
