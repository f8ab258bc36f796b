"""Chooses a format for each of a model's tensors, and makes its bytes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from foretype.kernels.cpu import formats, screening
from foretype.kernels.cpu.formats import LANES, STRIP, Format
from foretype.kernels.cpu.rounding import float_strips, integer_strips, nearest_int8, strips_of_codes, strips_of_int8
from foretype.model.arithmetic import Arithmetic
from foretype.model.config import ModelConfig
from foretype.model.quantize import to_int8
from foretype.model.tensor_names import stays_in_floats
from foretype.model.tensors import Floats, Quantized, Tensor, Weight, as_float32, concatenate

REST = ".rest"  # ends the name of a matrix's last outputs, where those have a format of their own
_OUTPUTS_AT_ONCE = 512  # keeps the float32 copies in the processor's cache


class Strips(NamedTuple):
    name: str
    kind: Format
    shape: tuple[int, ...]  # with outputs padded to whole strips
    pieces: Iterable[Tensor]


def to_strips(weights: Iterable[tuple[str, Weight]], config: ModelConfig, arithmetic: Arithmetic) -> Iterator[Strips]:
    for name, tensor in weights:
        if config.gated and "up" in name.split("."):
            tensor = _pair_gates(tensor)
        tensor = _pad(tensor, STRIP)
        if isinstance(tensor, Quantized):
            yield from (_from_quantized(*part, arithmetic) for part in _by_width(name, tensor, config).items())
        elif tensor.ndim == 1:
            yield Strips(name, formats.FLOAT32, tensor.shape, [tensor.astype(np.float32)])
        elif stays_in_floats(name):
            yield _as_floats(name, tensor)
        elif arithmetic.precision == "exact" and arithmetic.quantize == "int8":
            yield Strips(name, formats.INT8_BY_16, tensor.shape, [strips_of_int8(*to_int8(tensor))])
        elif name == config.head_name and arithmetic.quantize == "none":
            yield from _screened_head(name, tensor, config.vocab_size, arithmetic)
        elif arithmetic.precision == "exact" or (name == "embed" and arithmetic.quantize == "none"):
            yield _as_floats(name, tensor)
        else:
            yield _as_integers(name, tensor, _integer_format(name, arithmetic))


def _from_quantized(name: str, matrix: Quantized, arithmetic: Arithmetic) -> Strips:
    if arithmetic.precision == "exact":
        return Strips(name, formats.FLOAT32, matrix.shape, (float_strips(rows)[1] for rows in _in_float32(matrix)))
    is_table = name in ("embed", "head")  # rows of 8 bits would do more harm in the head than in all layers together
    if not (kind := formats.format_for_codes(matrix.bits, matrix.group, 16 if is_table else 8)):
        # Rounding these again costs little beside what they have lost, and lets them be rotated.
        return _as_integers(name, matrix, formats.INT8_BY_16 if is_table else formats.INT8)
    pieces = (matrix[first : first + _OUTPUTS_AT_ONCE] for first in range(0, len(matrix), _OUTPUTS_AT_ONCE))
    return Strips(name, kind, matrix.shape, (strips_of_codes(piece, kind) for piece in pieces))


def _by_width(name: str, matrix: Quantized, config: ModelConfig) -> dict[str, Quantized]:
    """Files often have more bits for values than for queries and keys, which then stay narrower."""
    values_start = (config.heads + config.kv_heads) * config.head_dim
    if not name.endswith("qkv") or values_start % STRIP:
        return {name: matrix}
    narrow = matrix[:values_start].narrowed()
    return {name: narrow, name + REST: matrix[values_start:]} if narrow.bits < matrix.bits else {name: matrix}


def _integer_format(name: str, arithmetic: Arithmetic) -> Format:
    if arithmetic.quantize == "none":
        return formats.INT11
    if name in ("embed", "head"):  # errors here go straight into the logits, and embedding needs them unrotated
        return formats.INT8_BY_16
    # The MLP has three quarters of the weights, and suffers less than attention does.
    return formats.INT4 if arithmetic.quantize == "int4" and name.endswith((".up", ".down")) else formats.INT8


def _screened_head(name: str, head: Tensor, tokens: int, arithmetic: Arithmetic) -> Iterator[Strips]:
    yield _as_integers("screen", head, formats.INT8_BY_16)
    margins = np.concatenate([screening.margins(rows, nearest_int8(rows)) for rows in _in_float32(head)])
    margins[tokens:] = screening.PADDING_MARGIN
    yield Strips("screen.margin", formats.FLOAT32, margins.shape, [margins.astype(np.float32)])
    if arithmetic.precision == "exact":
        yield _as_floats(name, head)
    else:
        yield _as_integers("screen.remainder", head, formats.INT8_BY_16, lambda rows: rows - nearest_int8(rows))


def _as_floats(name: str, matrix: Tensor) -> Strips:
    kind, strips = float_strips(matrix)
    return Strips(name, kind, matrix.shape, [strips])


def _as_integers(name: str, matrix: Weight, kind: Format, part: Callable[[Floats], Floats] = np.asarray) -> Strips:
    return Strips(name, kind, matrix.shape, (integer_strips(part(rows), kind) for rows in _in_float32(matrix)))


def _in_float32(matrix: Weight) -> Iterator[Floats]:
    for first in range(0, len(matrix), _OUTPUTS_AT_ONCE):
        yield as_float32(matrix[first : first + _OUTPUTS_AT_ONCE])


def _pad(weight: Weight, multiple: int) -> Weight:
    """Adds outputs that are zero."""
    if not (missing := -len(weight) % multiple):
        return weight
    filler = weight[np.zeros(missing, int)]
    if isinstance(filler, Quantized):
        zeros = np.zeros_like(filler.scales)
        return concatenate([weight, replace(filler, scales=zeros, offsets=zeros)])
    return concatenate([weight, np.zeros_like(filler)])


def _pair_gates(weight: Weight) -> Weight:
    """Interleaves the two halves, so that each strip holds 16 gates and the 16 values that they gate."""
    width = len(weight) // 2
    if width % LANES:
        weight = concatenate([_pad(weight[:width], LANES), _pad(weight[width:], LANES)])
    return weight[np.arange(len(weight)).reshape(2, -1, LANES).swapaxes(0, 1).ravel()]
