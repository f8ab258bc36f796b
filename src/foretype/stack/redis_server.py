"""A private redis-server."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from foretype.protocol.errors import StartupError

OWNER = "foretype"  # the Redis user of the services
# What anybody may do without a password. None of it shows an entry of a stream, which is where prompts are.
_PUBLIC_COMMANDS = "+ping +time +multi +exec +scan +type +xlen +xinfo|groups +hvals +hgetall +zrange +get"


def find_program(name: str) -> str | None:
    """Redis's or Valkey's `server` or `cli`."""
    search = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return shutil.which(f"redis-{name}", path=search) or shutil.which(f"valkey-{name}", path=search)


def find_redis_server() -> str:
    program = find_program("server")
    if program is None:
        raise StartupError(
            "redis-server is not on PATH; install it (apt install redis-server, brew install redis, "
            "or conda install -c conda-forge redis-server), or give --redis-url"
        )
    banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"v=(\d+)", banner)
    if version and int(version[1]) < 7:
        raise StartupError(f"{program} is Redis {version[1]}; install version 7 or later, or give --redis-url")
    return program


def redis_command(
    folder: Path,
    port: int,
    password: str | None = None,
    host: str = "127.0.0.1",
    owners_password: str | None = None,
    more_lines: Sequence[str] = (),
) -> list[str]:
    """`password` is asked of everybody. With `owners_password` instead, others may look at what holds no prompt."""
    # Persistence is off: entries hold users' source code, and nothing in Redis has to survive.
    lines = [f"bind {host}", f"port {port}", 'save ""', "appendonly no", "maxmemory 1gb", "maxmemory-policy noeviction"]
    lines += ["loglevel warning", f"logfile {_quote(str(folder / 'redis.log'))}", f"dir {_quote(str(folder))}"]
    if password:
        lines.append(f"requirepass {_quote(password)}")  # in a file, as any user can read a command line
    elif owners_password:
        lines.append(f"user {OWNER} on >{owners_password} ~* &* +@all")
        lines.append(f"user default on nopass %R~foretype:* {_PUBLIC_COMMANDS}")
    configuration = folder / f"redis-{port}.conf"
    configuration.write_text("\n".join([*lines, *more_lines]) + "\n")
    return [find_redis_server(), str(configuration)]


def _quote(text: str) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in text.encode()) + '"'
