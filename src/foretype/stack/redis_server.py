"""A private redis-server."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from foretype.errors import StartupError


def find_redis_server() -> str:
    search = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    program = shutil.which("redis-server", path=search) or shutil.which("valkey-server", path=search)
    if program is None:
        raise StartupError(
            "redis-server is not on PATH; install it (apt install redis-server, brew install redis, "
            "or conda install -c conda-forge redis-server), or give --redis-url"
        )
    version = re.search(r"v=(\d+)", subprocess.run([program, "--version"], capture_output=True, text=True).stdout)
    if version and int(version[1]) < 7:
        raise StartupError(f"{program} is Redis {version[1]}; install version 7 or later, or give --redis-url")
    return program


def redis_command(folder: Path, port: int, password: str | None = None, host: str = "127.0.0.1") -> list[str]:
    # Persistence is off: entries hold users' source code, and nothing in Redis has to survive.
    lines = [f"bind {host}", f"port {port}", 'save ""', "appendonly no", "maxmemory 1gb", "maxmemory-policy noeviction"]
    lines += ["loglevel warning", f"logfile {_quote(str(folder / 'redis.log'))}", f"dir {_quote(str(folder))}"]
    if password:
        lines.append(f"requirepass {_quote(password)}")  # in a file, as any user can read a command line
    configuration = folder / f"redis-{port}.conf"
    configuration.write_text("\n".join(lines) + "\n")
    return [find_redis_server(), str(configuration)]


def _quote(text: str) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in text.encode()) + '"'
