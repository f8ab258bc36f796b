"""MIG slices and GPUs named by UUID. NVML and the driver are stand-ins, so none of this has met a real slice."""

import os

import pytest
import torch

from foretype.handoff.config import HandoffConfig, usable_transports
from foretype.handoff.receiver import Receiver
from foretype.handoff.sender import Sender
from foretype.kv.device_memory import DeviceMemory
from foretype.protocol.errors import StartupError
from foretype.runner.sizing import choose_backend
from foretype.runner.torch_loading import _gpu_uuids
from foretype.stack.stack import Stack
from foretype.startup import gpus
from foretype.startup.loading import load
from foretype.startup.settings import StackSettings, WorkerSettings
from foretype.startup.slices import visible_gpus
from foretype.worker.gpu_readings import GpuReadings
from support.programs import foretype
from support.stand_in_nvml import GIB, Nvml


@pytest.fixture
def nvml(monkeypatch):
    slices = {0: ("MIG-a0", 10), 2: ("MIG-a2", 20), 3: ("MIG-a3", 40)}
    return Nvml({"GPU-aa": slices, "GPU-bb": None, "GPU-cc": None}).install(monkeypatch)


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, "MIG-a0 MIG-a2 MIG-a3 GPU-bb GPU-cc"),
        ("2,0", "GPU-cc MIG-a0 MIG-a2 MIG-a3"),
        ("MIG-a3, MIG-a0", "MIG-a3 MIG-a0"),
        ("GPU-b,9,GPU-c", "GPU-bb"),
    ],
)
def test_slices_are_counted_in_their_cards_place(nvml, variable, expected):
    if variable:
        os.environ["CUDA_VISIBLE_DEVICES"] = variable
    assert [gpu.uuid for gpu in visible_gpus()] == expected.split()
    if "MIG" in expected:
        assert gpus.count_gpus() == len(expected.split())


@pytest.mark.parametrize(
    ("device", "offset", "number", "shown"),
    [
        ("MIG-a2", 0, 0, "MIG-a2"),
        (1, 1, 0, "MIG-a3"),
        ("GPU-c", 0, 1, "GPU-bb,GPU-cc"),
        (3, 0, 0, "GPU-bb,GPU-cc"),
    ],
)
def test_a_process_is_shown_its_own_slice_or_all_whole_cards(nvml, device, offset, number, shown):
    gpus.take_gpu(0, 0)  # as its parent has, whose environment it inherits
    assert (gpus.take_gpu(device, offset), os.environ["CUDA_VISIBLE_DEVICES"]) == (number, shown)


def test_a_number_is_cudas_own_on_a_host_without_slices(nvml):
    nvml.cards["GPU-aa"] = None
    assert gpus.take_gpu(1, 1) == 2 and "CUDA_VISIBLE_DEVICES" not in os.environ
    assert gpus.take_gpu("GPU-bb", 1) == 2


def test_a_container_with_one_slice_needs_no_setting_and_reports_that_slices_memory(nvml):
    nvml.cards = {"GPU-aa": {2: ("MIG-a2", 20)}}
    settings = WorkerSettings()
    assert choose_backend(settings) == ("cuda", True) and gpus.take_gpu(settings.device, 0) == 0
    assert GpuReadings(_gpu_uuids(settings)).latest == ({}, {"MIG-a2": GIB}, {"MIG-a2": 20 * GIB})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"device": "MIG-a0", "tensor_parallel": 2}, "--tensor-parallel does not work over MIG slices"),
        ({"device": "MIG-zz"}, r"MIG-zz does not name exactly one .*MIG-a0, MIG-a2"),
        ({"device": "MIG-a"}, "does not name exactly one"),
        ({"device": "GPU-aa"}, "does not name exactly one"),
        ({"device": "GPU-bb", "pipeline_parallel": 3}, "beyond the 5"),
        ({"device": "cuda:0"}, "--device .*nvidia-smi -L"),
        ({"device": "-1"}, "--device .*a number from 0"),
    ],
)
def test_a_wrong_device_is_named(nvml, given, message):
    with pytest.raises(StartupError, match=message):
        choose_backend(load(WorkerSettings, given).settings)


def test_the_flag_takes_a_slices_name_and_says_when_there_is_no_gpu(tiny):
    flags = ["--pipeline-parallel", 2, "--pipeline-leader", 1, "--node-rank", 1]  # such a stage needs no Redis
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = foretype("decode-worker", "--model", tiny, "--device", "MIG-a0", *flags, env=hidden, timeout=120)
    assert result.returncode == 1 and "--device MIG-a0 needs an NVIDIA GPU" in result.stderr


def test_each_slices_memory_is_known_before_cuda_starts(nvml):
    memories = gpus.gpu_memories("MIG-a2")
    assert [(each.total // GIB, each.is_slice) for each in memories] == [
        (20, True),
        (40, True),
        (80, False),
        (80, False),
    ]


@pytest.mark.parametrize(
    ("given", "places"),
    [
        ({"decode": 3}, [(0, 0.9, 7000), (1, 0.9, 7001), (2, 0.9, 7002), (3, 0.9, 7003)]),
        ({"device": "GPU-bb", "decode": 2}, [("GPU-bb", 0.45, 7000), ("GPU-cc", 0.9, 7001), ("GPU-bb", 0.45, 7002)]),
        ({"pipeline_parallel": 2}, [(0, 0.9, 7000), (2, 0.9, 7002)]),
    ],
)
def test_up_spreads_workers_and_their_stages_over_slices_and_cards(nvml, given, places):
    spawned = []
    with Stack(StackSettings(workers_only=True, handoff_port=7000, **given)) as stack:
        stack.spawn = lambda *_, **overrides: spawned.append(overrides)
        stack.start_services()
    assert [(each["device"], each["gpu_memory_fraction"], each["handoff_port"]) for each in spawned] == places


@pytest.mark.parametrize("sender_is_on_slice", [True, False])
def test_a_hand_off_with_a_slice_goes_through_host_memory_and_sets_up_nothing_else(
    tmp_path, monkeypatch, sender_is_on_slice
):
    def config(is_on_slice):
        memory = DeviceMemory(2, 64, torch.device("cpu"))
        memory.device, memory.is_on_slice = "cuda:0", is_on_slice
        return HandoffConfig(b"secret", "layout", memory, usable_transports("auto", memory))

    opened = []
    for transport in ("cuda_ipc.CudaIpc", "pair_group.PairGroup"):
        monkeypatch.setattr(f"foretype.handoff.{transport}.open", lambda *_, **__: opened.append(1))
    sending, receiving = config(sender_is_on_slice), config(not sender_is_on_slice)
    assert sorted([sending.transports, receiving.transports]) == [["cuda-ipc", "nccl", "tcp"], ["tcp"]]
    sending.memory.tensor[1] = 7
    sender = Sender(sending, "127.0.0.1", 0, tmp_path, lambda _: None)
    receiver = Receiver(receiving, sender.address)
    try:
        assert receiver.pull(sender.offer([1]), 0, [0]) == "tcp"
    finally:
        receiver.close()
        sender.close()
    assert receiving.memory.tensor[0].tolist() == [7] * 64 and not opened
    with pytest.raises(StartupError, match="nccl does not suit a MIG slice"):
        usable_transports("nccl", config(True).memory)
