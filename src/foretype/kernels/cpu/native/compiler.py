"""Compiles routines to object files that need nothing but the C library. Arguments: FOLDER NAME...

A routine is a C function of 64-bit integers. `step` runs a plan, and calls the others through their addresses.
"""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path

from llvmlite import binding, ir
from numba import cfunc, types

from foretype.kernels.cpu.formats import CODES_BY_16, FORMATS, Format
from foretype.kernels.cpu.native import amx_tile, execute, float_tile, integer_tile, unpacking
from foretype.kernels.cpu.native.primitives import call_llvm
from foretype.kernels.cpu.processor import this_processor


def _multiplier(kind: Format) -> Callable[..., int]:
    return (integer_tile if kind.group_inputs else float_tile).multiplier(kind)


ROUTINES: dict[str, Callable[..., int]] = {
    "step": execute.work,
    "keys": integer_tile.multiply_keys,
    "values": integer_tile.multiply_values,
    **amx_tile.ROUTINES,
    **{name: _multiplier(kind) for name, kind in FORMATS.items()},
    **{f"{kind.name}_output": unpacking.output_reader(kind) for kind in CODES_BY_16},
}


def compile_routine(name: str) -> bytes:
    machine = this_processor().target_machine()
    routine = ROUTINES[name]
    signature = types.int64(*[types.int64] * len(inspect.signature(routine).parameters))
    compiled = cfunc(signature, error_model="numpy", _nrt=False)(routine)
    module = binding.parse_assembly(compiled.inspect_llvm())
    module.link_in(_traps_for(module))
    for each in (*module.functions, *module.global_variables):
        if each.name == compiled.native_name:
            each.name = f"foretype_{name}"
        elif not each.is_declaration:
            each.linkage = binding.Linkage.internal
    code: bytes = machine.emit_object(module)
    return code


def _traps_for(module: binding.ModuleRef) -> binding.ModuleRef:
    """Numba hands a kernel's exception to its runtime, which workers do not load. Only a bug could raise one."""
    traps = ir.Module()
    traps.triple, traps.data_layout = module.triple, module.data_layout
    for each in (*module.functions, *module.global_variables):
        if each.is_declaration and each.name.startswith(("numba_", "Py", "_Py")):
            builder = ir.IRBuilder(
                ir.Function(traps, ir.FunctionType(ir.VoidType(), []), each.name).append_basic_block()
            )
            call_llvm(builder, "llvm.trap", ir.VoidType())
            builder.unreachable()
    return binding.parse_assembly(str(traps))


if __name__ == "__main__":
    for routine_name in sys.argv[2:]:
        Path(sys.argv[1], routine_name).write_bytes(compile_routine(routine_name))
