"""How a user's other commands find the private Redis of their `foretype up`, and its password."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote, urlsplit

from foretype.startup.network import is_this_host
from foretype.startup.settings import ServiceSettings, default_run_dir, private_folder


@contextmanager
def advertised(settings: ServiceSettings) -> Iterator[None]:
    url = settings.redis_url
    if settings.redis_password:
        url = url.replace("://", f"://:{quote(settings.redis_password.get_secret_value(), safe='')}@")
    note = private_folder(default_run_dir()) / f"stack-{os.getpid()}"
    note.touch(mode=0o600)
    with note.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # held for as long as this process lives
        file.write(url)
        file.flush()
        try:
            yield
        finally:
            note.unlink(missing_ok=True)


def join_running_stack(settings: ServiceSettings, or_the_newest: bool = False) -> None:
    """Adds the password to an address that leads to one of this user's stacks.

    With `or_the_newest`, settings that name no Redis get the newest stack's.
    """
    for url in _running_stack_urls():
        is_named = "@" not in settings.redis_url and _port_here(settings.redis_url) == _port_here(url)
        if is_named and settings.redis_password:
            return
        if is_named or (or_the_newest and "redis_url" not in settings.model_fields_set):
            settings.redis_url = url
            return


def _port_here(url: str) -> int | None:
    try:
        return (urlsplit(url).port or 6379) if url.startswith("redis://") and is_this_host(url) else None
    except ValueError:
        return None


def _running_stack_urls() -> Iterator[str]:
    """The newest first."""
    folder = default_run_dir()
    if not folder.is_dir() or folder.stat().st_uid != os.getuid():
        return
    with suppress(FileNotFoundError):  # a stack has just stopped
        for note in sorted(folder.glob("stack-*"), key=os.path.getmtime, reverse=True):
            with note.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    if url := file.read():
                        yield url
                else:
                    note.unlink(missing_ok=True)  # it is not locked, so its stack was killed
