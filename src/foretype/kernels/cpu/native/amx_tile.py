"""Integer products on Intel's AMX, for 16 rows at a time. They give the same bits as integer_tile.py.

An AMX register holds 16 rows of 64 bytes, and one instruction multiplies two of them. It multiplies only bytes, so an
int16 is split into a signed high byte and an unsigned low one, and takes four products.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from foretype.kernels.cpu.formats import (
    CODES,
    HEADER_BYTES,
    INT8,
    INT11,
    LANES,
    LINE_BYTES,
    SCALES_BYTES,
    TURN_BYTES,
    VECTOR_BYTES,
    Format,
)
from foretype.kernels.cpu.layout import AMX_ROWS, SUMS_STRIDE
from foretype.kernels.cpu.native.primitives import (
    call_llvm,
    emit_prefetch,
    floats,
    inlined,
    ints,
    pointer,
    primitive,
    rolled_loop,
    stack_memory,
)
from foretype.kernels.cpu.native.unpacking import emit_third_weights, memory_for_unpacked, unpacker
from foretype.kernels.cpu.native.vectors import emit_splat, fma, load, splat, store, vector
from foretype.kernels.cpu.records import CACHE_LINE

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_SHORTS, _INTS = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(_I32, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)

_DEPTH = 64  # the inputs that one instruction covers
_REGISTER_BYTES = AMX_ROWS * VECTOR_BYTES
_GROUP_INPUTS = INT11.group_inputs
_SLICES = _GROUP_INPUTS // _DEPTH
_INT11_ROW_STRIDE, _INT11_TURN_INPUTS = INT11.row_stride, INT11.turn_inputs
_GROUP_TURNS = _GROUP_INPUTS // _INT11_TURN_INPUTS
# Palette 1, with all eight registers at their full size.
_CONFIGURATION = bytes([1, *[0] * 15, *[VECTOR_BYTES, 0] * 8, *[0] * 16, *[AMX_ROWS] * 8, *[0] * 8])


def emit_instruction(builder: Any, name: str, *operands: Any) -> None:
    call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


def _emit_load(builder: Any, register: int, address: Any, offset: int, stride: int) -> None:
    source = pointer(builder, builder.add(address, _I64(offset)), _I8)
    emit_instruction(builder, "tileloadd64", _I8(register), source, _I64(stride))


def _emit_clear(builder: Any, registers: int) -> None:
    for register in range(registers):
        emit_instruction(builder, "tilezero", _I8(register))


def _emit_store(builder: Any, registers: int, sums: Any) -> None:
    for register in range(registers):
        target = pointer(builder, builder.add(sums, _I64(register * _REGISTER_BYTES)), _I8)
        emit_instruction(builder, "tilestored64", _I8(register), target, _I64(VECTOR_BYTES))


def _vector_at(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.load(pointer(builder, builder.add(address, _I64(offset)), kind), align=4, typ=kind)


_memory_for_sums = stack_memory(3 * _REGISTER_BYTES)
_memory_for_rows = stack_memory(2 * _SLICES * _REGISTER_BYTES)
_memory_for_weights = stack_memory(4 * _SLICES * _REGISTER_BYTES)


@primitive(types.void)
def _configure(builder: Any) -> None:
    table = cgutils.global_constant(builder, "amx_configuration", cgutils.make_bytearray(_CONFIGURATION))
    emit_instruction(builder, "ldtilecfg", builder.bitcast(table, _I8.as_pointer()))


@primitive(types.void)
def _release(builder: Any) -> None:
    """The system then need not save the registers when it switches threads."""
    emit_instruction(builder, "tilerelease")


_prefetch = primitive(types.void, types.int64)(emit_prefetch)


@primitive(types.void, types.int64, types.int64)
def _unpack_turn(builder: Any, turn: Any, lines: Any) -> None:
    """Writes a turn of INT11 as three lines of int16s."""
    for half in (0, VECTOR_BYTES):
        first, second = (_vector_at(builder, turn, line + half, _SHORTS) for line in (0, LINE_BYTES))
        for line, weights in enumerate((first, second, emit_third_weights(builder, first, second))):
            builder.store(weights, pointer(builder, builder.add(lines, _I64(line * LINE_BYTES + half)), _SHORTS))


@primitive(types.void, *[types.int64] * 4)
def _split_bytes(builder: Any, first: Any, second: Any, low: Any, high: Any) -> None:
    """Interleaves the low bytes of two vectors of int16s, and their high bytes.

    That reorders 64 inputs, in the same way for rows and for weights.
    """
    a, b = _vector_at(builder, first, 0, _SHORTS), _vector_at(builder, second, 0, _SHORTS)
    eight, low_byte, high_byte = (ir.Constant(_SHORTS, [value] * _SHORTS.count) for value in (8, 0xFF, -0x100))
    builder.store(builder.or_(builder.and_(a, low_byte), builder.shl(b, eight)), pointer(builder, low, _SHORTS))
    builder.store(builder.or_(builder.lshr(a, eight), builder.and_(b, high_byte)), pointer(builder, high, _SHORTS))


@primitive(types.void, *[types.int64] * 3)
def _multiply_split(builder: Any, rows: Any, weights: Any, sums: Any) -> None:
    """For 16 outputs, leaves three registers' worth at `sums`: low by low, the two mixed products, and high by high."""
    row_low, row_high, weights_low, weights_high = range(3, 7)
    _emit_clear(builder, 3)
    for index in range(_SLICES):
        for is_high in (0, 1):
            _emit_load(builder, row_low + is_high, rows, (2 * index + is_high) * _REGISTER_BYTES, VECTOR_BYTES)
            _emit_load(builder, weights_low + is_high, weights, (2 * index + is_high) * 2 * _REGISTER_BYTES, LINE_BYTES)
        emit_instruction(builder, "tdpbuud", _I8(0), _I8(row_low), _I8(weights_low))
        emit_instruction(builder, "tdpbsud", _I8(1), _I8(row_high), _I8(weights_low))
        emit_instruction(builder, "tdpbssd", _I8(2), _I8(row_high), _I8(weights_high))
        emit_instruction(builder, "tdpbusd", _I8(1), _I8(row_low), _I8(weights_high))
    _emit_store(builder, 3, sums)


@primitive(vector, types.int64)
def _joined_sums(builder: Any, sums: Any) -> Any:
    total = _vector_at(builder, sums, 2 * _REGISTER_BYTES, _INTS)
    for register in (1, 0):
        shifted = builder.shl(total, ir.Constant(_INTS, [8] * LANES))
        total = builder.add(shifted, _vector_at(builder, sums, register * _REGISTER_BYTES, _INTS))
    return builder.sitofp(total, _FLOATS)


@primitive(types.void, *[types.int64] * 5)
def _multiply_bytes(builder: Any, rows: Any, row_stride: Any, weights: Any, slices: Any, sums: Any) -> None:
    """Leaves a register's worth at `sums` for each half of the strip."""
    _emit_clear(builder, 2)
    with rolled_loop(builder, _I64(0), slices) as index:
        inputs = pointer(builder, builder.add(rows, builder.mul(index, _I64(_DEPTH))), _I8)
        emit_instruction(builder, "tileloadd64", _I8(2), inputs, row_stride)
        lines = builder.add(weights, builder.mul(index, _I64(2 * _REGISTER_BYTES)))
        for half in (0, 1):
            _emit_load(builder, 3 + half, lines, half * VECTOR_BYTES, LINE_BYTES)
            emit_instruction(builder, "tdpbsud", _I8(half), _I8(2), _I8(3 + half))
    _emit_store(builder, 2, sums)


@primitive(vector, types.int64, types.int32)
def _sums_plus(builder: Any, sums: Any, start: Any) -> Any:
    return builder.sitofp(builder.add(_vector_at(builder, sums, 0, _INTS), emit_splat(builder, start, LANES)), _FLOATS)


@inlined
def _split_weights(turns: int, turn_count: int, target: int) -> None:
    """For each 64 inputs, writes 16 lines of low bytes and 16 of high bytes. A short group is filled with zeros."""
    for turn in range(turn_count):
        _unpack_turn(turns + turn * TURN_BYTES, target + turn * 3 * LINE_BYTES)
    for offset in range(turn_count * 3 * LINE_BYTES, _GROUP_TURNS * 3 * LINE_BYTES, VECTOR_BYTES):
        store(target + offset, splat(0))
    for index in range(_SLICES):
        for offset in range(0, 2 * _REGISTER_BYTES, VECTOR_BYTES):
            low = target + 4 * index * _REGISTER_BYTES + offset
            _split_bytes(low, low + 2 * _REGISTER_BYTES, low, low + 2 * _REGISTER_BYTES)


@inlined
def _fetch_share(upcoming: int, size: int, index: int, shares: int) -> None:
    for offset in range(index * size // shares, (index + 1) * size // shares, CACHE_LINE):
        _prefetch(upcoming + offset)


def multiply_int11(rows: int, x: int, group_stride: int, strip: int, depth: int, out: int, upcoming: int) -> int:
    sums, split_rows, weights = _memory_for_sums(), _memory_for_rows(), _memory_for_weights()
    for offset in range(0, rows * SUMS_STRIDE, VECTOR_BYTES):
        store(out + offset, splat(0))
    tiles = (rows + AMX_ROWS - 1) // AMX_ROWS
    _configure()
    for first_input in range(0, depth, _GROUP_INPUTS):
        turns = min(_GROUP_INPUTS, depth - first_input) // _INT11_TURN_INPUTS
        group_bytes = SCALES_BYTES + turns * TURN_BYTES
        _split_weights(strip + SCALES_BYTES, turns, weights)
        for tile in range(tiles):
            _fetch_share(upcoming, group_bytes, tile, tiles)
            first, count = tile * AMX_ROWS, min(AMX_ROWS, rows - tile * AMX_ROWS)
            for row in range(count):
                for index in range(_SLICES):
                    source = x + (first + row) * _INT11_ROW_STRIDE + HEADER_BYTES + 2 * _DEPTH * index
                    low = split_rows + 2 * index * _REGISTER_BYTES + row * VECTOR_BYTES
                    _split_bytes(source, source + VECTOR_BYTES, low, low + _REGISTER_BYTES)
            for half in range(0, LINE_BYTES, VECTOR_BYTES):
                _multiply_split(split_rows, weights + half, sums)
                for row in range(count):
                    step = splat(floats(x + (first + row) * _INT11_ROW_STRIDE)[0])
                    target = out + (first + row) * SUMS_STRIDE + half
                    store(target, fma(_joined_sums(sums + row * VECTOR_BYTES) * load(strip + half), step, load(target)))
        x, strip, upcoming = x + group_stride, strip + group_bytes, upcoming + group_bytes
    _release()
    return 0


def _multiplier_of_bytes(kind: Format) -> Callable[..., int]:
    row_stride, group_inputs, turn_inputs = kind.row_stride, kind.group_inputs, kind.turn_inputs
    has_codes, turn_bytes = bool(kind.code_bits), kind.turn_bytes
    unpack, memory_for_group = unpacker(kind), memory_for_unpacked(kind)

    def multiply(rows: int, x: int, group_stride: int, strip: int, depth: int, out: int, upcoming: int) -> int:
        """Rows and bytes are already laid out as AMX wants them. It reads whole tiles, and so rows beyond the last."""
        sums, unpacked = _memory_for_sums(), memory_for_group()
        for offset in range(0, rows * SUMS_STRIDE, VECTOR_BYTES):
            store(out + offset, splat(0))
        tiles = (rows + AMX_ROWS - 1) // AMX_ROWS
        _configure()
        for first_input in range(0, depth, group_inputs):
            inputs = min(group_inputs, depth - first_input)
            group, group_bytes = strip, SCALES_BYTES + inputs // turn_inputs * turn_bytes
            if has_codes:
                unpack(strip, inputs // turn_inputs, unpacked)
                group = unpacked
            for tile in range(tiles):
                _fetch_share(upcoming, group_bytes, tile, tiles)
                first = tile * AMX_ROWS
                first_row = x + first * row_stride + HEADER_BYTES
                _multiply_bytes(first_row, row_stride, group + SCALES_BYTES, inputs // _DEPTH, sums)
                for row in range(min(AMX_ROWS, rows - first)):
                    header = x + (first + row) * row_stride
                    for half in range(2):
                        total = _sums_plus(sums + half * _REGISTER_BYTES + row * VECTOR_BYTES, ints(header)[1])
                        target = out + (first + row) * SUMS_STRIDE + half * VECTOR_BYTES
                        scaled = total * load(group + half * VECTOR_BYTES)
                        store(target, fma(scaled, splat(floats(header)[0]), load(target)))
            x, strip, upcoming = x + group_stride, strip + group_bytes, upcoming + group_bytes
        _release()
        return 0

    return multiply


ROUTINES: dict[str, Callable[..., int]] = {
    "int11_amx": multiply_int11,
    **{f"{kind.name}_amx": _multiplier_of_bytes(kind) for kind in (INT8, *CODES)},
}
