"""Packs a model's weights into strips, once, in a file that every worker on the host maps."""

import fcntl
import logging
import mmap
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from foretype.kernels.cpu.records import address
from foretype.kernels.cpu.screen import screen_tensors
from foretype.kernels.cpu.tile import BFLOAT16, FLOAT16, FLOAT32, INT8, STRIP
from foretype.kernels.cpu.vectors import LANES
from foretype.kv.memory import prefer_huge_pages
from foretype.model.cache_folder import UNUSED_COPIES, locked, remove_oldest, written_whole
from foretype.model.checkpoint import Checkpoint
from foretype.model.quantize import to_int8
from foretype.model.weights import Tensor, read_weights

log = logging.getLogger(__name__)

_FORMAT = 3


class Packed(NamedTuple):
    start: int  # an offset in the file, or once that is mapped, an address
    storage: int
    outputs: int  # padded to whole strips
    inputs: int


class _Index(msgspec.Struct):
    tensors: dict[str, Packed]
    checksum: int  # CRC-32 of the weights, and then of `tensors`


class PackedWeights:
    def __init__(self, checkpoint: Checkpoint, cache_dir: Path, int8: bool) -> None:
        path = cache_dir / "weights" / f"{checkpoint.fingerprint(cache_dir)}-{int8}-v{_FORMAT}.strips"
        with locked(path.parent) as is_writable:
            try:
                self._map(path)
            except (FileNotFoundError, ValueError, msgspec.MsgspecError):
                if path.exists():
                    log.warning("the packed weights in %s are damaged; packing them again", path)
                _write(checkpoint, int8, path)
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


def _write(checkpoint: Checkpoint, int8: bool, path: Path) -> None:
    for abandoned in path.parent.glob("*.partial"):  # left by a worker that was killed while packing
        abandoned.unlink()
    weights = read_weights(checkpoint)
    tensors = to_int8(weights) if int8 else _with_screen(weights, checkpoint.config.tied_head)
    entries = {}
    weights_crc = 0
    with written_whole(path) as file:
        for name, tensor in tensors:
            if checkpoint.config.gated and "up" in name.split("."):
                tensor = _pair_gates(tensor)
            tensor = _pad(tensor, STRIP)
            storage, packed = _strips(tensor) if tensor.ndim == 2 else (FLOAT32, tensor.astype(np.float32))
            entries[name] = Packed(file.tell(), storage, len(tensor), tensor.shape[-1])
            data = packed.tobytes()
            file.write(data)
            weights_crc = zlib.crc32(data, weights_crc)
    with written_whole(path.with_suffix(".json")) as file:
        file.write(msgspec.json.encode(_Index(entries, _checksum(weights_crc, entries))))


def _with_screen(weights: Iterator[tuple[str, Tensor]], tied_head: bool) -> Iterator[tuple[str, Tensor]]:
    """Adds the int8 copy of the output head, which screen.py describes."""
    head_name = "embed" if tied_head else "head"
    for name, tensor in weights:
        yield name, tensor
        if name == head_name:
            yield from screen_tensors(tensor)


def _pad(tensor: Tensor, multiple: int) -> Tensor:
    missing = -len(tensor) % multiple
    return np.concatenate([tensor, np.zeros((missing, *tensor.shape[1:]), tensor.dtype)]) if missing else tensor


def _pair_gates(tensor: Tensor) -> Tensor:
    """Interleaves the two halves, so that each strip holds 16 gates and the 16 values that they gate."""
    halves = [_pad(half, LANES).reshape(-1, LANES, *tensor.shape[1:]) for half in np.split(tensor, 2)]
    return np.stack(halves, axis=1).reshape(-1, *tensor.shape[1:])


def _strips(matrix: Tensor) -> tuple[int, Tensor]:
    """The storage type, and the matrix in the layout that tile.py describes."""
    inputs = matrix.shape[1]
    if matrix.dtype.name == "bfloat16":
        return BFLOAT16, matrix.view(np.uint16).reshape(-1, 2, LANES, inputs).transpose(0, 3, 2, 1)
    if matrix.dtype == np.int8:
        padded = np.pad(matrix, ((0, 0), (0, inputs % 2)))  # to whole pairs of inputs
        return INT8, padded.reshape(-1, STRIP, (inputs + 1) // 2, 2).swapaxes(1, 2)
    strips = matrix.reshape(-1, STRIP, inputs).transpose(0, 2, 1)
    return (FLOAT16, strips) if matrix.dtype == np.float16 else (FLOAT32, strips.astype(np.float32))
