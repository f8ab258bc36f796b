"""Packs a model's weights into strips, once, in a file that every worker on the host maps."""

import fcntl
import logging
import mmap
import zlib
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from foretype.kernels.cpu.records import address
from foretype.kernels.cpu.strips import to_strips
from foretype.kv.memory import prefer_huge_pages
from foretype.model.arithmetic import Arithmetic
from foretype.model.cache_folder import UNUSED_COPIES, locked, remove_oldest, written_whole
from foretype.model.checkpoint import Checkpoint
from foretype.model.config import ModelConfig
from foretype.model.weights import read_weights
from foretype.protocol.errors import StartupError

log = logging.getLogger(__name__)

_FORMAT = 7


class Packed(NamedTuple):
    start: int  # an offset in the file, or once that is mapped, an address
    format: str
    outputs: int  # padded to whole strips
    inputs: int


class _Index(msgspec.Struct):
    tensors: dict[str, Packed]
    checksum: int  # CRC-32 of the weights, and then of `tensors`


class PackedWeights:
    def __init__(
        self, checkpoint: Checkpoint, cache_dir: Path, arithmetic: Arithmetic, stage: ModelConfig | None = None
    ) -> None:
        config = stage or checkpoint.config
        layers = f"layers-{config.first_layer}-{config.first_layer + config.layers}"
        name = f"{checkpoint.fingerprint(cache_dir)}-{layers}-{arithmetic.name}-v{_FORMAT}.strips"
        path = cache_dir / "weights" / name
        with locked(path.parent) as is_writable:
            try:
                self._map(path)
            except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError, msgspec.MsgspecError):
                if not is_writable:
                    raise StartupError(
                        f"the cache folder {cache_dir} cannot be written, and the model's packed weights must go "
                        "there; give --cache-dir a folder that can be"
                    ) from None
                if path.exists():
                    log.warning("the packed weights in %s are damaged; packing them again", path)
                _write(checkpoint, config, arithmetic, path)
                self._map(path)
                remove_oldest(path.parent, UNUSED_COPIES, _is_mapped)
            if is_writable:
                path.with_suffix(".json").touch()  # marks it as recently used, for `remove_oldest`

    def _map(self, path: Path) -> None:
        index = msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=_Index)
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # the mapping shares this descriptor, and so holds the lock
            self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        prefer_huge_pages(self._buffer)
        if _checksum(zlib.crc32(self._buffer), index.tensors) != index.checksum:
            raise ValueError(f"{path} does not match its checksum")
        base = address(np.frombuffer(self._buffer, np.uint8))
        self.tensors = {name: packed._replace(start=base + packed.start) for name, packed in index.tensors.items()}

    def address_of(self, name: str) -> int:
        """0 for a tensor that this model does not have."""
        return self.tensors[name].start if name in self.tensors else 0


def _checksum(weights_crc: int, tensors: dict[str, Packed]) -> int:
    return zlib.crc32(msgspec.json.encode(tensors), weights_crc)


def _is_mapped(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def _write(checkpoint: Checkpoint, config: ModelConfig, arithmetic: Arithmetic, path: Path) -> None:
    for abandoned in path.parent.glob("*.partial"):  # left by a worker that was killed while packing
        abandoned.unlink()
    entries = {}
    weights_crc = 0
    with written_whole(path) as file:
        for name, kind, shape, pieces in to_strips(read_weights(checkpoint, config), config, arithmetic):
            entries[name] = Packed(file.tell(), kind.name, shape[0], shape[-1])
            for piece in pieces:
                data = piece.tobytes()
                file.write(data)
                weights_crc = zlib.crc32(data, weights_crc)
    with written_whole(path.with_suffix(".json")) as file:
        file.write(msgspec.json.encode(_Index(entries, _checksum(weights_crc, entries))))
