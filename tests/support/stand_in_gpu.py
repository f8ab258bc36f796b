"""Has Triton compile each launch for a card that is not there, and reads the machine code.

Triton's own JIT does the compiling, so a kernel is specialized on its arguments exactly as on the card. This needs a
process without TRITON_INTERPRET, and changes Triton for the rest of it.
"""

import re
import subprocess
import tempfile
from functools import cache
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from foretype.kernels.card import Card

CARDS = {"A100": Card(80, 108), "A10G": Card(86, 80), "L4": Card(89, 58), "H100": Card(90, 132)}
# For one multiprocessor, from the table of compute capabilities in NVIDIA's programming guide.
_SHARED_BYTES = {80: 164 << 10, 86: 100 << 10, 89: 100 << 10, 90: 228 << 10}
_WARPS = {80: 64, 86: 48, 89: 48, 90: 64}
_REGISTERS = 64 << 10
_SHARED_RESERVE = 1 << 10  # that the driver takes from each block


class Launch(NamedTuple):
    name: str
    grid: tuple
    arguments: dict
    compiled: object


class MachineCode(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int  # likewise
    shared_bytes: int
    warps: int
    blocks_on_sm: int  # 0 if it cannot be launched


class _Driver:
    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)

    def get_current_device(self):
        return self._architecture  # Triton keeps its compiled kernels apart for each device

    def get_current_stream(self, device):
        return 0


_run = JITFunction.run


def compile_launches(card):
    """From now on, each launch is compiled and added to the list that this returns. None is run."""
    launches = []

    def compile_only(kernel, *arguments, grid, warmup, **named):
        compiled = _run(kernel, *arguments, grid=grid, warmup=True, **named)
        launches.append(
            Launch(kernel.__name__, grid, dict(zip(kernel.arg_names, arguments, strict=False)) | named, compiled)
        )

    driver.set_active(_Driver(card.architecture))
    JITFunction.run = compile_only
    return launches


@cache
def machine_code(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack, fixed_shared = (
        int(re.search(rf"\b{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "SHARED")
    )
    architecture, warps = compiled.metadata.target.arch, compiled.metadata.num_warps
    shared = compiled.metadata.shared
    blocks = min(
        _REGISTERS // (warps * 32 * -(-registers // 8) * 8),
        _SHARED_BYTES[architecture] // (shared + max(fixed_shared, _SHARED_RESERVE)),
        _WARPS[architecture] // warps,
    )
    return MachineCode(registers, stack, shared, warps, blocks)
