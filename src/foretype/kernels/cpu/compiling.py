"""Compiles the kernels once for each host, and keeps them in the cache folder."""

import hashlib
import logging
import shutil
import tempfile
from pathlib import Path

import numba

from foretype.kernels.cpu import execute
from foretype.model.cache_folder import UNUSED_COPIES, locked, remove_oldest, written_whole

log = logging.getLogger(__name__)


def compile_kernels(cache_dir: Path, arguments: tuple[object, ...]) -> None:
    """Compiles the kernels, or loads them if any worker on this host has."""
    if execute.work.signatures:
        return
    # Numba only notices changes to the entry point's own file, so the folder is named by a hash of all the files.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    folder = cache_dir / "kernels" / hashlib.sha256(sources).hexdigest()[:16]
    checksum_file = folder.with_suffix(".sha256")
    with locked(folder.parent) as is_writable, tempfile.TemporaryDirectory() as scratch:
        # Numba runs cached machine code unchecked, so verify it first. Numba also ignores a cache folder that it
        # cannot write to, so give it a private copy.
        if folder.exists():
            if checksum_file.exists() and checksum_file.read_bytes() == _checksum(folder):
                shutil.copytree(folder, scratch, dirs_exist_ok=True, copy_function=shutil.copyfile)
                for copied in (Path(scratch), *Path(scratch).iterdir()):
                    copied.chmod(0o700)
            else:
                log.warning("the compiled kernels in %s are damaged; compiling them again", folder)
        numba.config.CACHE_DIR = scratch
        execute.work.enable_caching()
        execute.work.compile(tuple(numba.typeof(argument) for argument in arguments))
        if is_writable:
            if execute.work.stats.cache_misses:
                _store(Path(scratch), folder, checksum_file)
            checksum_file.touch()
            remove_oldest(folder.parent, 1 + UNUSED_COPIES)


def _store(compiled: Path, folder: Path, checksum_file: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for path in _files(compiled):
        target = folder / path.relative_to(compiled)
        target.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(target) as file:
            file.write(path.read_bytes())
    with written_whole(checksum_file) as file:
        file.write(_checksum(folder))


def _checksum(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in _files(folder))).hexdigest().encode()


def _files(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))
