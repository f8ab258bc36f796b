"""The group of a worker's ranks, and the streams that transfers run on."""

import os
import subprocess
import sys

import pytest
import torch

from foretype.kv.device_memory import DeviceMemory
from support.devices import needs_gpus

RANK = """
import sys, torch
from foretype.kv.process_group import open_group

meeting, rank, device = sys.argv[1], int(sys.argv[2]), torch.device(sys.argv[3])
group = open_group(torch.distributed.FileStore(meeting, 2), rank, 2, device, "127.0.0.1", 60, blocking=True)
tensor = torch.full([1000], rank + 1.0, device=device)
group.allreduce([tensor]).wait()
print("sum", tensor.sum().item(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpus())])
def test_two_ranks_sum_over_a_blocking_group(tmp_path, device):
    def start(rank):
        command = [sys.executable, "-c", RANK, tmp_path / "meeting", str(rank), device]
        variables = os.environ | {"NCCL_HOSTID": f"rank-{rank}"}  # NCCL refuses two ranks on one card of one host
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables, text=True)

    with start(0) as first, start(1) as second:
        try:
            assert "sum 3000.0\n" in first.stdout and "sum 3000.0\n" in second.stdout
        finally:
            first.kill()
            second.kill()


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=needs_gpus())])
def test_transfers_keep_one_stream_which_no_other_use_is_dealt(device):
    memory, used = DeviceMemory(1, 64, torch.device(device)), set()
    for _ in range(3):
        with memory.transferring():
            used.add(torch.cuda.current_stream().cuda_stream)
    lowest, highest = torch.cuda.Stream.priority_range()
    others = {torch.cuda.Stream(device, priority).cuda_stream for priority in (lowest, highest) for _ in range(100)}
    assert len(used) == 1 and not used & (others | {torch.cuda.default_stream(device).cuda_stream})
