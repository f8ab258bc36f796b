"""What Numba lacks for systems code: raw pointers, calls by address, atomics and giving up the processor.

Kernels take addresses rather than arrays, so that a whole step can be described by one table of integers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from foretype.kernels.cpu.records import CACHE_LINE

kernel = njit(nogil=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""For functions that only other kernels call. No fastmath: the order of every sum is part of the result."""

inlined = njit(inline="always")
"""For thin callers of large kernels. Without it, LLVM optimizes the large kernels again for each caller."""

sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns `emit(builder, *llvm_values)` into a function that kernels can call with the given Numba types."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = [builder.extract_value(arguments[0], i) for i in range(len(parameters))]
            cast = (context.cast(builder, *each) for each in zip(values, signature.args[0], parameters, strict=True))
            value = emit(builder, *cast)
            return context.get_dummy_value() if result == types.void else value

        def resolve(_: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        resolve.__name__ = emit.__name__
        return intrinsic(resolve)

    return define


def pointer(builder: Any, address: Any, to: Any) -> Any:
    return builder.inttoptr(address, to.as_pointer())


def emit_load(builder: Any, base: Any, offset: int, kind: Any) -> Any:
    # As an offset from a pointer, so that it becomes part of the instruction and takes no register.
    address = builder.gep(pointer(builder, base, ir.IntType(8)), [ir.IntType(64)(offset)])
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=4, typ=kind)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [each.type for each in arguments]), name)
    return builder.call(function, arguments)


def emit_prefetch(builder: Any, address: Any) -> None:
    read, into_l2, data = (ir.IntType(32)(value) for value in (0, 2, 1))
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, ir.IntType(8)), read, into_l2, data)


@contextmanager
def rolled_loop(builder: Any, start: Any, stop: Any) -> Iterator[Any]:
    """Gives the index of a loop that LLVM will not unroll."""
    with cgutils.for_range(builder, stop, start) as loop:
        yield loop.index
        body = builder.block
    module = builder.module
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))  # a loop's node must name itself first
    body.terminator.set_metadata("llvm.loop", hints)


def stack_memory(size: int) -> Any:
    """Gives a function that returns the address of this many bytes on its caller's stack."""

    def allocate(builder: Any) -> Any:
        with builder.goto_entry_block():  # Numba's helper would clear the memory, which takes minutes to compile
            memory = builder.alloca(ir.ArrayType(ir.IntType(8), size))
        memory.align = CACHE_LINE
        return builder.ptrtoint(memory, ir.IntType(64))

    return primitive(types.int64)(allocate)


@primitive(types.CPointer(types.float32), types.int64)
def floats(builder: Any, address: Any) -> Any:
    return pointer(builder, address, ir.FloatType())


@intrinsic
def call(_: Any, *given: Any) -> Any:
    """call(address, *integers) runs one of the routines that compiler.py lists."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
        address, *integers = (context.cast(builder, value, kind, types.int64) for value, kind in values)
        routine = ir.FunctionType(ir.IntType(64), [each.type for each in integers])
        return builder.call(pointer(builder, address, routine), integers)

    return types.int64(types.StarArgTuple.from_types(given)), generate


def record_reader(dtype: Any) -> Any:
    """Gives a function from an address to the record of this type that lies there."""

    def record_at(builder: Any, address: Any) -> Any:
        return pointer(builder, address, ir.ArrayType(ir.IntType(8), dtype.itemsize))

    return primitive(from_dtype(dtype), types.int64)(record_at)


@primitive(types.CPointer(types.int16), types.int64)
def shorts(builder: Any, address: Any) -> Any:
    return pointer(builder, address, ir.IntType(16))


@primitive(types.CPointer(types.int32), types.int64)
def ints(builder: Any, address: Any) -> Any:
    return pointer(builder, address, ir.IntType(32))


@primitive(types.CPointer(types.int64), types.int64)
def longs(builder: Any, address: Any) -> Any:
    return pointer(builder, address, ir.IntType(64))


@primitive(types.int64, types.int64)
def atomic_read(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer(builder, address, ir.IntType(64)), "seq_cst", 8, typ=ir.IntType(64))


@primitive(types.void, types.int64, types.int64)
def atomic_write(builder: Any, address: Any, value: Any) -> None:
    builder.atomic_rmw("xchg", pointer(builder, address, ir.IntType(64)), value, "seq_cst")


@primitive(types.int64, types.int64, types.int64)
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Returns the value before the addition."""
    return builder.atomic_rmw("add", pointer(builder, address, ir.IntType(64)), amount, "seq_cst")


@primitive(types.boolean, types.int64, types.int64)
def atomic_take(builder: Any, address: Any, expected: Any) -> Any:
    """Clears the word if it holds what is expected, and returns whether it did."""
    word = pointer(builder, address, ir.IntType(64))
    return builder.extract_value(builder.cmpxchg(word, expected, ir.IntType(64)(0), "seq_cst"), 1)
