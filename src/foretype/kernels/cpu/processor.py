"""The processor that kernels are compiled for."""

import os
from functools import cache
from typing import NamedTuple

from llvmlite import binding


class Processor(NamedTuple):
    name: str
    features: str  # as LLVM spells them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def vector_instructions(self) -> str:
        """Those that the kernels use."""
        if self.has("avx512bw"):
            return "AVX-512 VNNI" if self.has("avx512vnni") else "AVX-512"
        return "AVX2" if self.has("avx2") else "portable code"

    def target_machine(self) -> binding.TargetMachine:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.initialize_native_asmparser()  # for inline assembly
        target = binding.Target.from_triple(binding.get_process_triple())
        return target.create_target_machine(self.name, self.features, opt=3, jit=True)


@cache
def this_processor() -> Processor:
    """Numba's two variables can name a lesser one."""
    return Processor(
        os.environ.get("NUMBA_CPU_NAME", binding.get_host_cpu_name()),
        os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten()),
    )
