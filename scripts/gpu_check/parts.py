"""The parts, the most valuable first, in three calls that each fit into ten minutes."""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    function: str  # imported only in the part's own process
    limit_s: float
    summary: str


# Parts that need the same kernels or the same generated model share a call, as a call starts with empty caches.
CALLS = [
    [
        Part("steps", "gpu_check.steps:plain", 170, "the self-check at full size, and the steps that users cause"),
        Part("pipeline", "gpu_check.pipeline:over_cuda_ipc", 100, "one request through every service, over CUDA IPC"),
        Part("kernels", "gpu_check.suites:kernels", 150, "the tests of the kernels, the sampler and the runner"),
        Part("int8", "gpu_check.steps:int8", 100, "`steps` with 8-bit weights"),
    ],
    [
        Part("models", "gpu_check.suites:models", 150, "the tests of every family, of quantized products and of FP8"),
        Part("ranks", "gpu_check.ranks:in_graphs", 70, "two tensor-parallel ranks, with NCCL inside their graphs"),
        Part("nccl", "gpu_check.pipeline:over_nccl", 130, "a hand-off over NCCL, and again after the peer is killed"),
        Part("products", "gpu_check.products:at_real_sizes", 90, "products with experts and quantized weights"),
        Part("workers", "gpu_check.suites:workers", 80, "the tests of transports and workers"),
    ],
    [
        Part("serving", "gpu_check.serving:against_transformers", 150, "the speed of the pipeline and of a hand-off"),
        Part("mps", "gpu_check.mps:with_and_without", 100, "two workers on one card, with and without MPS"),
        Part("edits", "gpu_check.edits:through_the_pipeline", 210, "a programmer's edits through every service"),
    ],
]
PARTS = [part for call in CALLS for part in call]
