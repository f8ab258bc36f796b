"""Integer dot products within 32-bit lanes, by the best instructions that the processor has. All give the same sums.

They are written as assembly. Given the choice, LLVM splits VNNI's instructions in two, and reorders a tile's additions
until its sums no longer fit the registers.
"""

from typing import Any

from llvmlite import ir

from foretype.kernels.cpu.formats import LANES
from foretype.kernels.cpu.processor import this_processor

WIDE = this_processor().has("avx512bw")
VNNI = WIDE and this_processor().has("avx512vnni")
_AVX2 = this_processor().has("avx2")
REGISTER = LANES if WIDE else LANES // 2  # lanes
# The tallest tile whose sums stay in registers. AVX-512 has 32 of 16 lanes, AVX2 16 of 8, and NEON 32 of 4.
TILE_ROWS = 12 if WIDE else 6


def emit_dot(builder: Any, bits: int, total: Any, weights: Any, inputs: Any) -> Any:
    """In each lane, `total` plus the products of two int16s, or of four unsigned weights and four signed inputs.

    vpmaddubsw saturates at 16 bits. Rows of 8 bits are rounded so that it never does.
    """
    kind = total.type
    if VNNI:
        code = "vpdpwssd $3, $2, $0" if bits == 16 else "vpdpbusd $3, $2, $0"
        return builder.asm(ir.FunctionType(kind, [kind] * 3), code, "=v,0,v,v", [total, weights, inputs], True)
    if not _AVX2:
        return _emit_portable_dot(builder, bits, total, weights, inputs)
    operands = [total, weights, inputs]
    if bits == 16:
        products = "vpmaddwd $4, $3, $1"
    else:
        products = "vpmaddubsw $4, $3, $1; vpmaddwd $5, $1, $1"
        operands.append(ir.Constant(kind, [0x0001_0001] * kind.count))
    signature = ir.FunctionType(ir.LiteralStructType([kind, kind]), [kind] * len(operands))
    constraints = "=v,=&v,0" + ",v" * (len(operands) - 1)
    return builder.extract_value(
        builder.asm(signature, f"{products}; vpaddd $1, $0, $0", constraints, operands, True), 0
    )


def emit_high_product(builder: Any, a: Any, b: Any) -> Any:
    """The upper halves of the products of unsigned int16s. LLVM would widen those whose low bits it knows."""
    if _AVX2:
        return builder.asm(ir.FunctionType(a.type, [a.type] * 2), "vpmulhuw $2, $1, $0", "=v,v,v", [a, b], False)
    wide = ir.VectorType(ir.IntType(32), a.type.count)
    products = builder.mul(builder.zext(a, wide), builder.zext(b, wide))
    return builder.trunc(builder.lshr(products, ir.Constant(wide, [16] * wide.count)), a.type)


def _emit_portable_dot(builder: Any, bits: int, total: Any, weights: Any, inputs: Any) -> Any:
    each_lane = 32 // bits
    count = each_lane * total.type.count
    narrow, wide = ir.VectorType(ir.IntType(bits), count), ir.VectorType(ir.IntType(32), count)
    widen_weights = builder.sext if bits == 16 else builder.zext
    products = builder.mul(
        widen_weights(builder.bitcast(weights, narrow), wide), builder.sext(builder.bitcast(inputs, narrow), wide)
    )
    for first in range(each_lane):
        one_of_each_lane = ir.Constant(total.type, list(range(first, count, each_lane)))
        total = builder.add(total, builder.shuffle_vector(products, products, one_of_each_lane))
    return total
