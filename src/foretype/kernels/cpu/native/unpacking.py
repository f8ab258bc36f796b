"""Turns a strip's stored weights into the vectors that are multiplied. formats.py has the layouts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from foretype.kernels.cpu import formats
from foretype.kernels.cpu.formats import (
    FACTORS_BYTES,
    LINE_BYTES,
    SCALES_BYTES,
    STRIP,
    UNSIGNED_ZERO,
    VECTOR_BYTES,
    Format,
)
from foretype.kernels.cpu.native.dots import REGISTER, emit_high_product
from foretype.kernels.cpu.native.primitives import (
    emit_load,
    floats,
    pointer,
    primitive,
    rolled_loop,
    shorts,
    stack_memory,
)

_I64 = ir.IntType(64)
_INTS = ir.VectorType(ir.IntType(32), REGISTER)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * REGISTER)
_BYTES = ir.VectorType(ir.IntType(8), 4 * REGISTER)


def emit_turn(builder: Any, kind: Format, turn: Any, columns: Sequence[int]) -> Iterator[dict[int, Any]]:
    """For each lane of the turn's inputs, the weights that meet it, in the vectors that begin at `columns`."""
    if not kind.code_bits:
        for lane in range(kind.turn_lanes):
            yield {column: _plain_weights(builder, kind, turn, lane, column) for column in columns}
        return
    block_lanes = kind.block_inputs // 4  # of codes
    for block in range(kind.turn_blocks):
        factors = {column: _factors(builder, kind, turn, block, column) for column in columns}
        for lane in range(block * block_lanes, (block + 1) * block_lanes):
            decoded = [_decoded(builder, kind, _codes(builder, kind, turn, lane, at), *factors[at]) for at in columns]
            for vectors in zip(*decoded, strict=True):
                yield {column: builder.bitcast(each, _INTS) for column, each in zip(columns, vectors, strict=True)}


def _plain_weights(builder: Any, kind: Format, turn: Any, lane: int, column: int) -> Any:
    def stored(line: int, vector: Any = _INTS) -> Any:
        return emit_load(builder, turn, LINE_BYTES * line + 4 * column, vector)

    if kind == formats.INT11 and lane == 2:
        return builder.bitcast(emit_third_weights(builder, stored(0, _SHORTS), stored(1, _SHORTS)), _INTS)
    if kind == formats.INT8_BY_16:
        narrow = emit_load(builder, turn, VECTOR_BYTES * lane + 2 * column, ir.VectorType(ir.IntType(8), 2 * REGISTER))
        return builder.bitcast(builder.sext(narrow, _SHORTS), _INTS)
    if kind == formats.INT4:
        nibbles = _bits(builder, stored(lane // 2), 0 if lane % 2 else 4, ~0x0F0F0F0F)
        return builder.or_(nibbles, _constant(_INTS, 0x08080808))
    return stored(lane)


def emit_third_weights(builder: Any, first: Any, second: Any) -> Any:
    """Those that INT11 keeps in the low bits of the other two."""
    return _shifted(builder, builder.add(_shifted(builder, first, 5), second), 6)


def _codes(builder: Any, kind: Format, turn: Any, lane: int, column: int) -> Any:
    """One in each byte."""

    def line(number: int) -> Any:
        offset = kind.turn_blocks * FACTORS_BYTES + LINE_BYTES * number + 4 * column
        return emit_load(builder, turn, offset, _SHORTS)

    if kind.code_bits == 6:
        first_line, place = lane // 4 * 3, lane % 4
        if place < 3:
            return _bits(builder, line(first_line + place), 0, 0x3F3F)
        low, middle, high = (_bits(builder, line(first_line + i), 2 * i - 6, 0x0303 << 2 * i) for i in range(3))
        return builder.or_(builder.or_(low, middle), high)
    nibbles = _bits(builder, line(lane // 2), -4 * (lane % 2), 0x0F0F)
    if kind.code_bits == 4:
        return nibbles
    return builder.or_(nibbles, _bits(builder, line(4), 4 - lane, 0x1010))


def _factors(builder: Any, kind: Format, turn: Any, block: int, column: int) -> tuple[Any, Any]:
    """Each output's slope, in 256ths, in both int16s of its lane; and its intercept for each weight there."""
    pairs = emit_load(builder, turn, block * FACTORS_BYTES + 2 * column, ir.VectorType(ir.IntType(16), REGISTER))
    lanes = builder.bitcast(builder.zext(pairs, _INTS), _BYTES)

    def spread(*places: int) -> Any:
        order = [first + place for first in range(0, _BYTES.count, 4) for place in places]
        return builder.shuffle_vector(lanes, lanes, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order))

    slopes = builder.mul(builder.bitcast(spread(0, 2, 0, 2), _SHORTS), _constant(_SHORTS, kind.slope_unit))
    if kind.row_bits == 8:
        return slopes, spread(1, 1, 1, 1)
    return slopes, builder.sub(builder.bitcast(spread(1, 2, 1, 2), _SHORTS), _constant(_SHORTS, UNSIGNED_ZERO))


def _decoded(builder: Any, kind: Format, codes: Any, slopes: Any, intercepts: Any) -> list[Any]:
    """One vector of unsigned bytes, or two of int16s. Bytes cannot be multiplied, so the odd ones go first."""
    odd = emit_high_product(builder, _bits(builder, codes, 0, ~0xFF), slopes)
    if kind.row_bits == 16:
        even = emit_high_product(builder, _shifted(builder, codes, 8), slopes)
        return [builder.add(odd, intercepts), builder.add(even, intercepts)]
    even = _bits(builder, builder.mul(_bits(builder, codes, 0, 0xFF), slopes), 0, ~0xFF)
    return [builder.add(builder.bitcast(builder.or_(odd, even), _BYTES), intercepts)]


def _constant(vector: Any, value: int) -> Any:
    return ir.Constant(vector, [value] * vector.count)


def _shifted(builder: Any, value: Any, left: int) -> Any:
    return (builder.shl if left > 0 else builder.lshr)(value, _constant(value.type, abs(left)))


def _bits(builder: Any, value: Any, left: int, mask: int) -> Any:
    return builder.and_(_shifted(builder, value, left), _constant(value.type, mask))


def unpacked_format(kind: Format) -> Format:
    return Format("unpacked", 64 // kind.row_bits, kind.group_inputs, kind.row_bits)


def memory_for_unpacked(kind: Format) -> Any:
    return stack_memory(unpacked_format(kind).strip_bytes(kind.group_inputs) + LINE_BYTES)


def unpacker(kind: Format) -> Any:
    @primitive(types.void, *[types.int64] * 3)
    def unpack(builder: Any, group: Any, turns: Any, target: Any) -> None:
        """Copies a group, with a line of weights for each lane. A line of zeros follows, to fill an odd last turn."""

        def write(line: Any, offset: int, value: Any) -> None:
            builder.store(value, pointer(builder, builder.add(line, _I64(offset)), _INTS))

        def after_turns(start: Any, count: Any, turn_bytes: int) -> Any:
            return builder.add(builder.add(start, _I64(SCALES_BYTES)), builder.mul(count, _I64(turn_bytes)))

        for offset in range(0, SCALES_BYTES, 4 * REGISTER):
            write(target, offset, emit_load(builder, group, offset, _INTS))
        with rolled_loop(builder, _I64(0), turns) as turn:
            source = after_turns(group, turn, kind.turn_bytes)
            first_line = after_turns(target, turn, kind.turn_lanes * LINE_BYTES)
            for column in range(0, STRIP, REGISTER):
                for lane, vectors in enumerate(list(emit_turn(builder, kind, source, [column]))):
                    write(first_line, lane * LINE_BYTES + 4 * column, vectors[column])
        for offset in range(0, LINE_BYTES, 4 * REGISTER):
            write(after_turns(target, turns, kind.turn_lanes * LINE_BYTES), offset, ir.Constant(_INTS, None))

    return unpack


def output_reader(kind: Format) -> Callable[..., int]:
    """For one of CODES_BY_16."""
    unpack, memory_for_group = unpacker(kind), memory_for_unpacked(kind)
    group_inputs, group_bytes, turn_inputs = kind.group_inputs, kind.strip_bytes(kind.group_inputs), kind.turn_inputs

    def read_output(strip: int, column: int, inputs: int, target: int) -> int:
        """Writes one output's weights as floats: a token's embedding."""
        group = memory_for_group()
        for first in range(0, inputs, group_inputs):
            count = min(group_inputs, inputs - first)
            unpack(strip + first // group_inputs * group_bytes, (count + turn_inputs - 1) // turn_inputs, group)
            weights = shorts(group + SCALES_BYTES + 4 * column)
            for i in range(count):
                floats(target)[first + i] = weights[i // 2 * 2 * STRIP + i % 2] * floats(group)[column]
        return 0

    return read_output
