"""Packs a model's weights into strips, once, in a file that every worker on the host maps."""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from foretype.engine.quantize import to_int8
from foretype.engine.weights import Tensor, read_weights
from foretype.kernels.cpu.records import address
from foretype.kernels.cpu.screen import screen_tensors
from foretype.kernels.cpu.tile import BFLOAT16, FLOAT16, FLOAT32, INT8, STRIP
from foretype.kernels.cpu.vectors import LANES
from foretype.kv.memory import prefer_huge_pages
from foretype.model.checkpoint import Checkpoint

_FORMAT = 2


class Packed(NamedTuple):
    start: int  # an offset in the file, or once that is mapped, an address
    storage: int
    outputs: int  # padded to whole strips
    inputs: int


class PackedWeights:
    def __init__(self, checkpoint: Checkpoint, cache_dir: Path, int8: bool) -> None:
        path = cache_dir / "weights" / f"{checkpoint.fingerprint(cache_dir, int8)}-v{_FORMAT}.strips"
        index = path.with_suffix(".json")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not (index.exists() and path.exists()):
                _write(checkpoint, int8, path, index)
        with path.open("rb") as file:
            self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        prefer_huge_pages(self._buffer)
        base = address(np.frombuffer(self._buffer, np.uint8))
        entries = json.loads(index.read_text())
        self.tensors = {name: Packed(base + start, *rest) for name, (start, *rest) in entries.items()}

    def address_of(self, name: str) -> int:
        """0 for a tensor that this model does not have."""
        return self.tensors[name].start if name in self.tensors else 0


def _write(checkpoint: Checkpoint, int8: bool, path: Path, index: Path) -> None:
    entries, weights = {}, read_weights(checkpoint)
    draft = path.with_suffix(".partial")
    with draft.open("wb", buffering=1 << 24) as file:
        for name, tensor in to_int8(weights) if int8 else _with_screen(weights, checkpoint.config.tied_head):
            if checkpoint.config.gated and "up" in name.split("."):
                tensor = _pair_gates(tensor)
            tensor = _pad(tensor, STRIP)
            storage, packed = _strips(tensor) if tensor.ndim == 2 else (FLOAT32, tensor.astype(np.float32))
            entries[name] = Packed(file.tell(), storage, len(tensor), tensor.shape[-1])
            file.write(packed.tobytes())
    index.write_text(json.dumps(entries))
    draft.replace(path)


def _with_screen(weights: Iterator[tuple[str, Tensor]], tied_head: bool) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        yield name, tensor
        if name == ("embed" if tied_head else "head"):
            yield from screen_tensors(tensor)


def _pad(tensor: Tensor, multiple: int) -> Tensor:
    missing = -len(tensor) % multiple
    return np.concatenate([tensor, np.zeros((missing, *tensor.shape[1:]), tensor.dtype)]) if missing else tensor


def _pair_gates(tensor: Tensor) -> Tensor:
    halves = [_pad(half, LANES).reshape(-1, LANES, *tensor.shape[1:]) for half in np.split(tensor, 2)]
    return np.stack(halves, axis=1).reshape(-1, *tensor.shape[1:])


def _strips(matrix: Tensor) -> tuple[int, Tensor]:
    inputs = matrix.shape[1]
    if matrix.dtype.name == "bfloat16":
        return BFLOAT16, matrix.view(np.uint16).reshape(-1, 2, LANES, inputs).transpose(0, 3, 2, 1)
    if matrix.dtype == np.int8:
        return INT8, np.pad(matrix, ((0, 0), (0, inputs % 2))).reshape(-1, STRIP, (inputs + 1) // 2, 2).swapaxes(1, 2)
    strips = matrix.reshape(-1, STRIP, inputs).transpose(0, 2, 1)
    return (FLOAT16, strips) if matrix.dtype == np.float16 else (FLOAT32, strips.astype(np.float32))
