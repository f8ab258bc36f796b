"""The parts, the most valuable first."""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    function: str  # imported only in the part's own process
    limit_s: float
    summary: str


PARTS = [
    Part("pipeline", "gpu_check.pipeline:over_cuda_ipc", 240, "one request through every service, over CUDA IPC"),
    Part("nccl", "gpu_check.pipeline:over_nccl", 300, "the same over NCCL, and again after the peer is killed"),
    Part("steps", "gpu_check.steps:plain", 300, "the self-check at full size, and the speed of single steps"),
    Part("kernels", "gpu_check.suites:kernels", 500, "the tests of the kernels, the runner and the host tier"),
    Part("models", "gpu_check.suites:models", 500, "the tests of every family, of experts and of FP8 KV"),
    Part("packed", "gpu_check.suites:packed", 500, "the tests of quantized and grouped products"),
    Part("serving", "gpu_check.serving:against_transformers", 420, "the speed of the pipeline and of a hand-off"),
    Part("workers", "gpu_check.suites:workers", 480, "the tests of transports and workers"),
    Part("products", "gpu_check.products:at_real_sizes", 420, "products with experts and quantized weights"),
    Part("int8", "gpu_check.steps:int8", 300, "`steps` with 8-bit weights"),
    Part("mps", "gpu_check.mps:with_and_without", 420, "two workers on one card, with and without MPS"),
]
