"""Compiles the kernels once for each host, and keeps them in the cache folder."""

import hashlib
from pathlib import Path

import numba
from filelock import FileLock

from foretype.kernels.cpu import execute


def compile_kernels(cache_dir: Path, arguments: tuple[object, ...]) -> None:
    """Compiles the kernels, or loads them if any worker on this host has."""
    if execute.work.signatures:
        return
    # Numba only notices changes to the entry point's own file, so the folder is named after all of them.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    folder = cache_dir / "kernels" / hashlib.sha256(sources).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    numba.config.CACHE_DIR = str(folder)
    execute.work.enable_caching()
    with FileLock(folder / "lock"):
        execute.work.compile(tuple(numba.typeof(argument) for argument in arguments))
