"""The card, or the CPU that stands in for it in a rehearsal, and the plain speeds that targets are set against."""

import os
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from statistics import median

import torch

from foretype.protocol.errors import StartupError
from foretype.startup.gpus import count_gpus, require_usable_gpu
from gpu_check.report import Report

GPUS = count_gpus()
DEVICE = torch.device("cuda:0" if GPUS else "cpu")
DTYPE = torch.bfloat16 if GPUS else torch.float32  # the interpreter's bfloat16 products are wrong
if not GPUS:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, so import this module before any kernel


def check_machine(report: Report) -> None:
    if GPUS:
        require_usable_gpu(0)
        card = torch.cuda.get_device_properties(0)
        hardware = f"{GPUS} x {card.name}, {card.total_memory >> 20} MiB"
    elif report.small:
        hardware = "NO GPU, so the figures say nothing about speed"
    else:
        raise StartupError("torch finds no GPU; to rehearse without one, give --small")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "numpy", "transformers"))
    report.note("machine", f"{hardware}; Python {platform.python_version()}, {packages}")


def median_seconds(action: Callable[[], object], runs: int) -> float:
    """After one run to warm up."""
    times = []
    for _ in range(runs + 1):
        began = time.perf_counter()
        action()
        if GPUS:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return median(times[1:])


def copy_seconds(size: int, runs: int) -> float:
    source = torch.zeros(size, dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    return median_seconds(lambda: target.copy_(source), runs)


def peak_flops(side: int, runs: int) -> float:
    square = torch.randn(side, side, dtype=DTYPE, device=DEVICE)
    return 2 * side**3 / median_seconds(lambda: square @ square, runs)
