"""Limits as the two versions of cgroups show them, and the pools that follow from them."""

from types import SimpleNamespace

import pytest

from foretype.kv import BLOCK_TOKENS
from foretype.protocol.names import Role
from foretype.runner import sizing
from foretype.startup import resources
from foretype.startup.settings import WorkerSettings

GIB = 1 << 30
SMOL = SimpleNamespace(context=8192, kv_layers=30, kv_heads=3, head_dim=64, delta_net=None)
V1 = "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n0::/"


@pytest.fixture(autouse=True)
def a_large_host(monkeypatch):
    monkeypatch.setattr(resources, "allowed_cores", lambda: list(range(64)))
    monkeypatch.setattr(resources.os, "sysconf", {"SC_PHYS_PAGES": 64 * GIB // 4096, "SC_PAGE_SIZE": 4096}.get)


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": GIB}, 1.5, GIB),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, None, 64 * GIB),
        ("0::/", {"cpu.max": "6400000 100000", "memory.max": 99 * GIB}, None, 64 * GIB),
        (
            "0::/pod/box",
            {"pod/cpu.max": "2 1", "pod/box/cpu.max": "4 1", "pod/memory.max": GIB, "pod/box/memory.max": "max"},
            2,
            GIB,
        ),
        (
            V1,
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 3,
                "cpu,cpuacct/cpu.cfs_period_us": 1,
                "memory/memory.limit_in_bytes": GIB,
            },
            3,
            GIB,
        ),
        (
            V1,
            {
                "cpu,cpuacct/docker/abc/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/docker/abc/cpu.cfs_period_us": 1,
                "memory/docker/abc/memory.limit_in_bytes": 2**63 - 4096,
            },
            None,
            64 * GIB,
        ),
        (None, {}, None, 64 * GIB),
    ],
    ids=["v2", "v2 unlimited", "above the host", "a parent's limit", "v1 in Docker", "v1 unlimited", "not Linux"],
)
def test_limits(tmp_path, membership, files, cores, memory):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    quota = resources.cpu_quota(tmp_path)
    assert (quota and quota.cores, resources.usable_memory(tmp_path)) == (cores, memory)


def plan(monkeypatch, mib, role, backend="cpu", on_gpu=False, **settings):
    monkeypatch.setattr(sizing, "usable_memory", lambda: mib << 20)
    return sizing.plan_capacity(WorkerSettings(**settings), role, SMOL, backend, on_gpu)


@pytest.mark.parametrize("role", [Role.PREFILL, Role.DECODE])
@pytest.mark.parametrize("mib", [256, 530, 550, 560, 700, 1024, 1100, 2048, 8192, 65536])
@pytest.mark.parametrize(
    ("settings", "token_bytes", "least_mib"),
    [
        ({}, 23_760, 560),
        ({"precision": "exact", "dtype": "float16"}, 46_080, 1100),
        ({"backend": "reference"}, 46_080, 1100),
        ({"backend": "reference", "dtype": "bfloat16"}, 23_040, 550),
    ],
    ids=["fast", "exact", "reference", "reference in 16 bits"],
)
def test_a_default_pool_fits_the_memory_and_holds_the_context_that_is_offered(
    monkeypatch, caplog, role, mib, settings, token_bytes, least_mib
):
    capacity = plan(monkeypatch, mib, role, **settings)
    assert (capacity.blocks - 1) * BLOCK_TOKENS * token_bytes <= (mib << 20) / 3
    assert capacity.context <= capacity.blocks * BLOCK_TOKENS
    assert (capacity.context == 8192) == (mib >= least_mib) == ("give it more memory" not in caplog.text)
    assert plan(monkeypatch, mib, role, "cuda", on_gpu=True).context == 8192


@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize(
    ("role", "mib", "blocks"),
    [(Role.PREFILL, 8192, 257), (Role.DECODE, 1100, 257), (Role.DECODE, 8192, 1166), (Role.DECODE, 65536, 2913)],
)
def test_a_default_pool_holds_as_many_tokens_in_either_precision(monkeypatch, precision, role, mib, blocks):
    assert plan(monkeypatch, mib, role, precision=precision).blocks == blocks
