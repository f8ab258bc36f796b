"""A vector of 16 floats for kernels. LLVM splits it to fit the host, so sums have the same order everywhere."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from foretype.kernels.cpu.formats import LANES
from foretype.kernels.cpu.native.primitives import call_llvm, pointer, primitive

_ROUNDER = 1.5 * 2**23  # adding this to a float32 leaves the nearest integer in the low bits of the sum
_EXP2_SERIES = (
    0.05517162,
    0.24261164,
    0.69326103,
    0.99992804,
)  # the cubic with the least relative error on -0.5 to 0.5
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


vector = _VectorType()


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(ir.IntType(32), lanes), None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_constant(value: float) -> Any:
    return ir.Constant(_FLOATS, [float(np.float32(value))] * LANES)


def _emit_partners(builder: Any, value: Any, distance: int) -> Any:
    return builder.shuffle_vector(value, value, ir.Constant(_INTS, [lane ^ distance for lane in range(LANES)]))


def _emit_fold(builder: Any, value: Any, combine: Any) -> Any:
    for distance in (8, 4, 2, 1):
        value = combine(value, _emit_partners(builder, value, distance))
    return builder.extract_element(value, ir.IntType(32)(0))


def _emit_times_power_of_two(builder: Any, value: Any, shifted: Any) -> Any:
    """`shifted` has the exponent in its low bits."""
    exponent = builder.shl(builder.bitcast(shifted, _INTS), ir.Constant(_INTS, [23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(value, _INTS), exponent), _FLOATS)


@primitive(vector, types.int64)
def load(builder: Any, address: Any) -> Any:
    return builder.load(pointer(builder, address, _FLOATS), align=4, typ=_FLOATS)


@primitive(types.void, types.int64, vector)
def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer(builder, address, _FLOATS), align=4)


def _integer_store(bits: int) -> Any:
    """It rounds to the nearest integer."""

    def store_integers(builder: Any, address: Any, value: Any) -> None:
        narrow = ir.VectorType(ir.IntType(bits), LANES)
        rounded = builder.bitcast(builder.fadd(value, _emit_constant(_ROUNDER)), _INTS)
        builder.store(builder.trunc(rounded, narrow), pointer(builder, address, narrow), align=1)

    return primitive(types.void, types.int64, vector)(store_integers)


store_int8, store_int16 = _integer_store(8), _integer_store(16)


@primitive(vector, vector)
def nearest(builder: Any, value: Any) -> Any:
    return builder.fsub(builder.fadd(value, _emit_constant(_ROUNDER)), _emit_constant(_ROUNDER))


@primitive(vector, vector)
def magnitude(builder: Any, value: Any) -> Any:
    return call_llvm(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, value)


@primitive(vector, vector)
def neighbours(builder: Any, value: Any) -> Any:
    """Swaps lanes 0 and 1, 2 and 3, and so on."""
    return _emit_partners(builder, value, 1)


@primitive(vector, vector)
def butterflies(builder: Any, value: Any) -> Any:
    """The Hadamard transform of the lanes."""
    for distance in (1, 2, 4, 8):
        signs = ir.Constant(_FLOATS, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        value = emit_fma(builder, value, signs, _emit_partners(builder, value, distance))
    return value


@primitive(vector, types.float32)
def splat(builder: Any, scalar: Any) -> Any:
    return emit_splat(builder, scalar, LANES)


@primitive(vector, vector, types.int32, types.int32, types.float32)
def keep_lanes(builder: Any, value: Any, first: Any, end: Any, fill: Any) -> Any:
    lane = ir.Constant(_INTS, list(range(LANES)))
    from_first = builder.icmp_signed(">=", lane, emit_splat(builder, first, LANES))
    before_end = builder.icmp_signed("<", lane, emit_splat(builder, end, LANES))
    return builder.select(builder.and_(from_first, before_end), value, emit_splat(builder, fill, LANES))


@primitive(types.float32, vector)
def lane_sum(builder: Any, value: Any) -> Any:
    return _emit_fold(builder, value, builder.fadd)


@primitive(types.float32, vector)
def lane_max(builder: Any, value: Any) -> Any:
    return _emit_fold(builder, value, lambda a, b: _emit_max(builder, a, b))


fma = primitive(vector, vector, vector, vector)(emit_fma)
maximum = primitive(vector, vector, vector)(_emit_max)


@primitive(vector, vector)
def exp(builder: Any, x: Any) -> Any:
    """Within 2 ulp; exactly 1 at 0, and exactly 0 below -60, which keeps slow denormals out of later products."""
    constant = _emit_constant
    negligible = builder.fcmp_ordered("<", x, constant(-60))
    x = builder.select(negligible, constant(0), x)
    x = builder.select(builder.fcmp_ordered(">", x, constant(60)), constant(60), x)
    # x = n ln 2 + r. `shifted` has n in its low bits; ln 2 comes in two parts to keep r exact.
    shifted = emit_fma(builder, x, constant(1 / np.log(2)), constant(_ROUNDER))
    n = builder.fsub(shifted, constant(_ROUNDER))
    r = emit_fma(builder, n, constant(-355 / 512), x)
    r = emit_fma(builder, n, constant(355 / 512 - np.log(2)), r)
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit_fma(builder, series, r, constant(1 / factorial))
    return builder.select(negligible, constant(0), _emit_times_power_of_two(builder, series, shifted))


@primitive(vector, vector)
def quick_exp2(builder: Any, x: Any) -> Any:
    """2 to the power of x, up to x = 127, within one part in 10,000. It is never below 2 ** -40."""
    x = _emit_max(builder, x, _emit_constant(-40))
    shifted = builder.fadd(x, _emit_constant(_ROUNDER))
    fraction = builder.fsub(x, builder.fsub(shifted, _emit_constant(_ROUNDER)))
    series = _emit_constant(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = emit_fma(builder, series, fraction, _emit_constant(coefficient))
    return _emit_times_power_of_two(builder, series, shifted)


def _define_operator(function: Any, instruction: str) -> None:
    apply = primitive(vector, vector, vector)(lambda builder, a, b: getattr(builder, instruction)(a, b))

    @overload(function, jit_options={"_nrt": False})
    def for_vectors(a, b):  # type: ignore[no-untyped-def]  # Numba wants the same signature as the lambda's
        if a == vector:
            return lambda a, b: apply(a, b)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
