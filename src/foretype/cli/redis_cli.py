"""`foretype redis-cli`."""

import os
import re
from typing import NoReturn
from urllib.parse import unquote, urlsplit

from foretype.protocol.errors import StartupError
from foretype.stack.discovery import join_running_stack
from foretype.stack.redis_server import find_program
from foretype.startup.settings import ServiceSettings


def run_redis_cli(settings: ServiceSettings, arguments: list[str]) -> NoReturn:
    join_running_stack(settings, or_the_newest=True)
    url = urlsplit(re.sub(r",[^@/]*(?=/|$)", "", settings.redis_url))  # the first of several nodes
    if url.scheme != "redis":
        raise StartupError("`foretype redis-cli` is for redis:// addresses; run redis-cli itself for this one")
    if (program := find_program("cli")) is None:
        raise StartupError("redis-cli is not on PATH; install it, for example with apt install redis-tools")
    password = unquote(url.password or "") or (settings.redis_password and settings.redis_password.get_secret_value())
    flags = ["-c", "-h", url.hostname or "127.0.0.1", "-p", str(url.port or 6379), "-n", url.path.strip("/") or "0"]
    flags += ["--user", unquote(url.username)] if url.username else []
    # In a variable, as every user of the machine can read a command line.
    os.execve(program, [program, *flags, *arguments], os.environ | ({"REDISCLI_AUTH": password} if password else {}))
