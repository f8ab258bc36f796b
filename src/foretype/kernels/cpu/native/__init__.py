"""The kernels' source, in Numba and LLVM IR. Only the compiler's own process imports it."""
