"""AMX's instructions in NumPy, after Intel's manual, so that the kernels' use of them is tested on any processor."""

import ctypes

import numpy as np
from llvmlite import ir

_I64 = ir.IntType(64)
_NAMES = (
    "ldtilecfg",
    "tilerelease",
    "tilezero",
    "tileloadd64",
    "tilestored64",
    "tdpbuud",
    "tdpbsud",
    "tdpbusd",
    "tdpbssd",
)
_BYTES = {"s": np.int8, "u": np.uint8}


def _memory(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class AmxModel:
    def __init__(self):
        self.registers = np.zeros((8, 16, 64), np.uint8)
        self.is_configured = False
        self.faults = []
        self._callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._run)

    def emit_instruction(self, builder, name, *operands):
        """In place of the instruction, a call to this model."""
        values = [(builder.ptrtoint if each.type.is_pointer else builder.zext)(each, _I64) for each in operands]
        kind = ir.FunctionType(ir.VoidType(), [_I64] * 4).as_pointer()
        callback = builder.inttoptr(_I64(ctypes.cast(self._callback, ctypes.c_void_p).value), kind)
        builder.call(callback, [_I64(_NAMES.index(name)), *values, *[_I64(0)] * (3 - len(values))])

    def _run(self, code, first, second, third):
        name = _NAMES[code]
        if name == "ldtilecfg":
            table = _memory(first, 64)
            widths, heights = table[16:48].view(np.uint16).tolist(), table[48:].tolist()
            has_palette_one = table[0] == 1 and not table[1:16].any()
            self.is_configured = has_palette_one and (widths, heights) == ([64] * 8 + [0] * 8, [16] * 8 + [0] * 8)
        elif not self.is_configured or (name.startswith("tdpb") and len({first, second, third}) < 3):
            self.faults.append(name)
        elif name == "tilerelease":
            self.is_configured = False
        elif name == "tilezero":
            self.registers[first] = 0
        elif name == "tileloadd64":
            self.registers[first] = [_memory(second + row * third, 64) for row in range(16)]
        elif name == "tilestored64":
            for row in range(16):
                _memory(second + row * third, 64)[:] = self.registers[first, row]
        else:
            rows = self.registers[second].view(_BYTES[name[4]]).reshape(16, 16, 4).astype(np.int32)
            columns = self.registers[third].view(_BYTES[name[5]]).reshape(16, 16, 4).astype(np.int32)
            self.registers[first].view(np.int32)[:] += np.einsum("mkb,knb->mn", rows, columns)
