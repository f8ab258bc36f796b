"""Loads the kernels' machine code from the cache folder, and has what is missing compiled.

The compiler runs in a process of its own, so that a worker spends neither Numba's memory nor its import time.
"""

import ctypes
import hashlib
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from functools import cache
from importlib.metadata import version
from pathlib import Path

from llvmlite import binding

from foretype.kernels.cpu.processor import this_processor
from foretype.kv import state_layout
from foretype.model.cache_folder import UNUSED_COPIES, locked, remove_oldest, written_whole
from foretype.protocol.errors import StartupError

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32  # a file is its code's SHA-256, and then the code
_addresses: dict[str, int] = {}  # of the routines that this process has loaded


def load_routines(cache_dir: Path, names: Collection[str]) -> dict[str, int]:
    """Their addresses. native/compiler.py lists the names."""
    if wanted := sorted(set(names) - set(_addresses)):
        for name, code in _cached_code(cache_dir / "kernels" / _build_name(), wanted).items():
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(f"foretype_{name}")
    return _addresses


def as_function(address: int, arguments: int) -> Callable[..., int]:
    """A call drops the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(address)


@cache
def _engine() -> binding.ExecutionEngine:
    """Only its linker is used. It owns the loaded code, and so lives as long as the process."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), this_processor().target_machine())


def _build_name() -> str:
    paths = [*sorted(Path(__file__).parent.rglob("*.py")), Path(state_layout.__file__)]
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(sources + repr((this_processor(), version("numba"))).encode()).hexdigest()[:16]


def _cached_code(folder: Path, names: list[str]) -> dict[str, bytes]:
    with locked(folder.parent) as is_writable:
        routines = {name: code for name in names if (code := _read(folder / f"{name}.code"))}
        compiled = _compile([name for name in names if name not in routines])
        if is_writable:
            folder.mkdir(exist_ok=True)
            for name, code in compiled.items():
                with written_whole(folder / f"{name}.code") as file:
                    file.write(hashlib.sha256(code).digest() + code)
            folder.touch()  # marks it as recently used
            remove_oldest(folder.parent, 1 + UNUSED_COPIES)
    return routines | compiled


def _read(path: Path) -> bytes | None:
    if not path.exists():
        return None
    data = path.read_bytes()
    if hashlib.sha256(code := data[_DIGEST_BYTES:]).digest() == data[:_DIGEST_BYTES]:
        return code
    log.warning("the compiled kernel %s is damaged; compiling it again", path)
    return None


def _compile(names: list[str]) -> dict[str, bytes]:
    if not names:
        return {}
    log.info("compiling kernels for this processor, which is done once")
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-P", "-m", "foretype.kernels.cpu.native.compiler", output, *names]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.strip()[-2000:] or "it was killed, perhaps for lack of memory"
            raise StartupError(f"the kernels' compiler failed with status {result.returncode}: {cause}")
        return {name: Path(output, name).read_bytes() for name in names}
