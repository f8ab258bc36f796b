"""torch.distributed groups made straight from a store, with no global group: NCCL on GPUs, gloo on CPUs."""

import os
from datetime import timedelta
from typing import Any

import torch

SET_UP_S = 30  # the longest that a non-blocking communicator takes to form, or to abort

# These hold for the whole process, which can have both kinds of group, and torch reads some of them only once.
# So they are the same for every group, and what differs goes in a group's options.
_NCCL_VARIABLES = {
    # torch would end the process over a lost peer: its watchdog at once, or its monitor 480 s later.
    # Callers keep the time themselves, and abort the one group.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # After a failure the watchdog sleeps for four times this, 60 s by default, and closing the group waits for it.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",
    # The default is 1,800 s. Blocking communicators are not subject to it.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(SET_UP_S),
}


def open_group(
    store: Any, rank: int, size: int, device: torch.device, host: str, timeout_s: float, *, blocking: bool = False
) -> Any:
    """`host` is the address on which gloo listens.

    `blocking` is for the ranks of one worker, which live and die together, and wait for each other without limit.
    A hand-off's group must be able to give up on its peer, which only a non-blocking NCCL communicator can.
    """
    timeout = timedelta(seconds=timeout_s)
    if device.type != "cuda":
        options = torch.distributed.ProcessGroupGloo._Options()
        options._devices = [torch.distributed.ProcessGroupGloo.create_device(hostname=host)]
        options._threads = 1
        options._timeout = timeout
        return torch.distributed.ProcessGroupGloo(store, rank, size, options)
    for name, value in _NCCL_VARIABLES.items():
        os.environ.setdefault(name, value)
    options = torch.distributed.ProcessGroupNCCL.Options()
    options.config.blocking = int(blocking)
    # Each communicator takes a stream from torch's round-robin pools, and hand-offs make any number of them.
    # The pool of the highest priority serves nothing else, so a kernel that waits for a dead peer holds up no step.
    options.is_high_priority_stream = not blocking
    options._timeout = timeout
    return torch.distributed.ProcessGroupNCCL(store, rank, size, options)
