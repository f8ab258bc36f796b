"""Decides whether AMX takes the products that have many rows."""

import ctypes
import logging
import sys
from collections.abc import Collection
from pathlib import Path

import numpy as np

from foretype.kernels.cpu import formats
from foretype.kernels.cpu.formats import HEADER_BYTES, STRIP, Format
from foretype.kernels.cpu.layout import AMX_ROWS
from foretype.kernels.cpu.machine_code import as_function, load_routines
from foretype.kernels.cpu.processor import this_processor
from foretype.kernels.cpu.records import address
from foretype.kernels.cpu.rounding import integer_strips, strips_of_codes
from foretype.model.tensors import Floats, Quantized, Tensor

log = logging.getLogger(__name__)

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64


def amx_routines(cache_dir: Path, names: Collection[str]) -> dict[str, int]:
    """By the name of a format, for those that AMX can take."""
    kinds = [kind for kind in (formats.INT11, formats.INT8, *formats.CODES) if kind.name in names]
    if not (kinds and this_processor().has("amx-int8") and _is_permitted()):
        return {}
    routines = load_routines(cache_dir, [name for kind in kinds for name in (kind.name, f"{kind.name}_amx")])
    for kind in kinds:
        # A stream can only move between hosts if all compute the same bits.
        expected = trial_product(routines[kind.name], kind)
        if not np.array_equal(trial_product(routines[f"{kind.name}_amx"], kind), expected):
            log.warning("AMX does not give the same results as the vector instructions, so it is not used")
            return {}
    return {kind.name: routines[f"{kind.name}_amx"] for kind in kinds}


def _is_permitted() -> bool:
    """Linux keeps AMX from a process until it asks."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0


def trial_product(routine: int, kind: Format, rows: int = 37, inputs: int = 500) -> Floats:
    """Of the same random numbers every time. By default the last tile of rows and the last group are both short."""
    random = np.random.default_rng(0)
    strip = _trial_strip(kind, inputs, random)
    x = np.zeros((kind.groups(inputs), rows + AMX_ROWS, kind.row_stride), np.uint8)
    x[..., :4].view(np.float32)[:] = random.uniform(0.5, 2, (*x.shape[:2], 1))
    x[..., 4:HEADER_BYTES].view(np.int32)[:] = random.integers(-9999, 9999, (*x.shape[:2], 1))
    values = x[..., HEADER_BYTES:].view(f"i{kind.row_bits // 8}")
    peak = 64 if kind.row_bits == 8 else 1400
    values[:] = random.integers(-peak, peak, values.shape)
    out = np.empty((rows, STRIP), np.float32)
    as_function(routine, 7)(rows, address(x), x.strides[0], address(strip), kind.padded(inputs), address(out), 0)
    return out


def _trial_strip(kind: Format, inputs: int, random: np.random.Generator) -> Tensor:
    if not kind.code_bits:
        return integer_strips(random.standard_normal((STRIP, inputs), np.float32), kind)
    codes = random.integers(0, 1 << kind.code_bits, (STRIP, inputs), np.uint8)
    scales, offsets = random.standard_normal((2, STRIP, -(-inputs // kind.block_inputs)), np.float32)
    return strips_of_codes(Quantized(codes, scales, offsets, kind.block_inputs, kind.code_bits), kind)
