"""Where the CUDA back end's tests run: on a GPU, or else in Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

GPUS = torch.cuda.device_count()
DEVICE = "cuda:0" if GPUS else "cpu"
TRITON = [pytest.mark.triton, pytest.mark.skipif(find_spec("triton") is None, reason="Triton is for Linux only")]


def needs_gpus(count=1):
    return [pytest.mark.gpu, pytest.mark.skipif(count > GPUS, reason=f"needs {count} NVIDIA GPU(s)")]


# The interpreter's bfloat16 products are wrong, so only a GPU can try that type.
DTYPES = [
    torch.float32,
    pytest.param(torch.bfloat16, marks=needs_gpus()),
    pytest.param(torch.float16, marks=[pytest.mark.gpu] * bool(GPUS)),
]
