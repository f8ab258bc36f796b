"""The list of tensors at the start of adapter_model.safetensors. It is read without the weights, and without numpy."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec

from foretype.protocol.errors import StartupError

FLOAT_TYPES = {"BF16": ("bfloat16", 2), "F16": ("float16", 2), "F32": ("float32", 4), "F64": ("float64", 8)}
_LARGEST_HEADER = 64 << 20
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Array(NamedTuple):
    key: str
    dtype: str  # numpy's name
    shape: tuple[int, ...]
    start: int
    size: int


class _Listed(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


def read_header(adapter: str, read: Callable[[int, int], bytes], file_size: int) -> list[Array]:
    """`read` takes a start and a size."""

    def damaged(how: str) -> StartupError:
        return StartupError(f"the weights of the adapter {adapter} are damaged ({how}); save or download them again")

    length = int.from_bytes(read(0, min(8, file_size)), "little")
    if not 0 < length <= min(_LARGEST_HEADER, file_size - 8):
        raise damaged("they do not start with a safetensors header")
    try:
        entries = msgspec.json.decode(read(8, length), type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        listed = {key: msgspec.json.decode(entry, type=_Listed) for key, entry in entries.items()}
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise damaged(str(error)) from None
    arrays, end = [], 0
    for key, each in sorted(listed.items(), key=lambda item: item[1].data_offsets):
        if each.dtype not in FLOAT_TYPES:
            raise StartupError(f"the tensor {key} of the adapter {adapter} has the type {each.dtype}, and not floats")
        dtype, number_bytes = FLOAT_TYPES[each.dtype]
        size = math.prod(each.shape) * number_bytes
        if not (size and each.shape):  # as when it was saved from one rank of a sharded training run
            raise damaged(f"{key} is empty")
        if each.data_offsets != (end, end + size):
            raise damaged(f"{key} is not where its shape puts it")
        arrays.append(Array(key, dtype, each.shape, 8 + length + end, size))
        end += size
    if 8 + length + end != file_size:
        raise damaged(f"they have {file_size} of {8 + length + end} bytes")
    if not arrays:
        raise damaged("they hold no tensor")
    return arrays
