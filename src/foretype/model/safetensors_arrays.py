"""The arrays in a checkpoint's safetensors files, as they are stored."""

import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from foretype.model.checkpoint import Checkpoint
from foretype.model.damage import find_damage
from foretype.model.tensor_names import without_prefix
from foretype.model.tensors import Tensor
from foretype.protocol.errors import StartupError

FLOATS = ("BF16", "F16", "F32", "F64")
_NUMPY_TYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "uint8",  # its bits
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale|_scale_inv)?")


class Entry(NamedTuple):
    key: str  # its name in the file
    dtype: str
    shape: tuple[int, ...]
    path: Path
    start: int
    end: int


class SafetensorsArrays:
    """Names are as `without_prefix` gives them. An array with all of a layer's experts is one for each."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Gives numpy bfloat16. Loading it takes a second or two, which a worker that finds its weights already packed
        # should not spend.
        import ml_dtypes  # noqa: F401

        self.model = checkpoint.model
        # Gemma adds 1 to its norms' weights, and so may any family that is not native.
        self._norms_may_be_zero = bool(checkpoint.config.norm_offset) or not checkpoint.config.is_native
        self._entries: dict[str, Entry] = {}
        stored = []
        for path in checkpoint.weight_files:
            try:
                stored += _read_header(path)
            except (SafetensorError, ValueError) as error:
                raise self._damaged(path, str(error)) from None
        for whole in stored:
            for key, entry in _by_expert(whole):
                if (name := without_prefix(key)) in self._entries:
                    raise StartupError(f"the weights of {self.model} hold {key} twice")
                self._entries[name] = entry

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise StartupError(f"the weights of {self.model} lack {name}, which config.json implies")
        return self._entries[name]

    def read(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
        """It must have one of `dtypes`, and one of `shapes` if any are given."""
        entry = self.entry(name)
        if entry.dtype not in dtypes:
            raise self.error(name, f"has the type {entry.dtype}, but config.json implies {' or '.join(dtypes)}")
        if shapes and entry.shape not in shapes:
            raise self.error(name, f"has shape {entry.shape}, but its matrix and config.json imply {shapes[0]}")
        return self.checked_bytes(name).view(_NUMPY_TYPES[entry.dtype]).reshape(entry.shape)

    def checked_bytes(self, name: str) -> Tensor:
        entry = self.entry(name)
        data = np.fromfile(entry.path, np.uint8, entry.end - entry.start, offset=entry.start)
        if len(data) < entry.end - entry.start:
            raise self._damaged(entry.path, f"{entry.key} is cut short")
        if fault := find_damage(name, data, entry.dtype, math.prod(entry.shape[:-1]), self._norms_may_be_zero):
            raise self._damaged(entry.path, f"the tensor {entry.key} {fault}")
        return data

    def is_zero(self, name: str) -> bool:
        return not self.checked_bytes(name).any()

    def error(self, name: str, fault: str) -> StartupError:
        return StartupError(f"the tensor {self.entry(name).key} of {self.model} {fault}")

    def _damaged(self, path: Path, how: str) -> StartupError:
        return StartupError(f"the weights of {self.model} are damaged ({how}); remove {path}, and download it again")


def _read_header(path: Path) -> list[Entry]:
    """The library checks the header and limits its size, but cannot give numpy an FP8 tensor, nor say where it is."""
    with safe_open(path, framework="numpy"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return [
        Entry(key, each["dtype"], tuple(each["shape"]), path, *(8 + length + at for at in each["data_offsets"]))
        for key, each in header.items()
    ]


def _by_expert(entry: Entry) -> Iterator[tuple[str, Entry]]:
    stacked = _STACKED_EXPERTS.fullmatch(entry.key)
    if not (stacked and entry.shape and entry.end > entry.start):
        yield entry.key, entry
        return
    experts, matrix, suffix = stacked.groups("")
    size = (entry.end - entry.start) // entry.shape[0]
    for expert in range(entry.shape[0]):
        start = entry.start + expert * size
        own = entry._replace(shape=entry.shape[1:], start=start, end=start + size)
        yield f"{experts}.{expert}.{matrix}.weight{suffix}", own
