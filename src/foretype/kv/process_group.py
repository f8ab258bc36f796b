"""torch.distributed groups made straight from a store, with no global group: NCCL on GPUs, gloo on CPUs."""

import os
from datetime import timedelta
from typing import Any

import torch


def open_group(store: Any, rank: int, size: int, device: torch.device, host: str, timeout_s: float) -> Any:
    """`host` is the address on which gloo listens."""
    distributed = torch.distributed
    if device.type != "cuda":
        options = distributed.ProcessGroupGloo._Options()
        options._devices, options._threads = [distributed.ProcessGroupGloo.create_device(hostname=host)], 1
        options._timeout = timedelta(seconds=timeout_s)
        return distributed.ProcessGroupGloo(store, rank, size, options)
    # Or torch would end the whole process over one dead peer. Callers keep the time, and abort.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    options = distributed.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    options._timeout = timedelta(seconds=timeout_s)
    return distributed.ProcessGroupNCCL(store, rank, size, options)
