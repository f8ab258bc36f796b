"""What a worker's settings make of it at its start: its revision, the size of its KV, or a refusal."""

import pytest

from foretype.kv import BLOCK_TOKENS
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner.sizing import host_token_bytes
from foretype.runner.torch_loading import load_rank
from foretype.startup.settings import WorkerSettings
from foretype.worker.loading import load_model
from foretype.worker.revision import revision_of
from support.devices import TRITON


@pytest.fixture
def settings_with(tiny, tmp_path):
    common = {"model": str(tiny), "backend": "cpu", "run_dir": tmp_path, "threads": 1, "kv_cache_tokens": 256}
    return lambda **given: WorkerSettings(**common | given)


@pytest.fixture
def revision(settings_with):
    return lambda role=Role.DECODE, **given: load_model(settings_with(**given), role).revision


def test_each_arithmetic_is_a_revision_of_its_own(revision, tiny):
    on_cpus = [{}, {"precision": "exact"}, {"quantize": "int8"}, {"quantize": "int4"}]
    on_cpus.append({"precision": "exact", "quantize": "int8"})
    in_torch = [{"dtype": dtype} for dtype in ("float32", "float16", "bfloat16")]
    in_torch.append({"dtype": "float32", "quantize": "int8"})
    found = [revision(**each) for each in on_cpus] + [revision(backend="reference", **each) for each in in_torch]
    weights = Checkpoint(str(tiny)).fingerprint(WorkerSettings().cache_dir)
    assert len(set(found)) == len(found) and all(each.startswith(f"{weights}-") for each in found)


def test_settings_that_change_no_arithmetic_change_no_revision(revision):
    assert revision() == revision(Role.PREFILL, dtype="float16", transport="tcp", step_tokens=40)
    assert revision(backend="reference") == revision(backend="reference", precision="exact")


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=TRITON)])
def test_a_cuda_worker_keeps_its_revision_when_it_falls_back(settings_with, tiny, monkeypatch, dtype):
    sizes = {"backend": "cuda", "dtype": dtype, "cuda_graphs": False, "step_tokens": 8, "max_running": 2}
    settings, checkpoint = settings_with(**sizes), Checkpoint(str(tiny))
    with monkeypatch.context() as patch:
        patch.setattr("foretype.kernels.cuda.fused.norm", None)
        degraded = load_model(settings, Role.DECODE)
    healthy = load_rank(settings, checkpoint, degraded.runner.capacity).runner
    assert (degraded.runner.name, healthy.name) == ("reference", "cuda-without-graphs")
    assert degraded.revision == revision_of(checkpoint.fingerprint(settings.cache_dir), settings, healthy)


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_the_pool_is_planned_with_the_real_size_of_a_token(settings_with, precision):
    settings = settings_with(model="distilbert/distilgpt2", precision=precision)  # the tiny model's heads are padded
    planned = host_token_bytes(settings, Checkpoint(settings.model).config, "cpu")
    assert load_model(settings, Role.DECODE).runner.memory.block_bytes == BLOCK_TOKENS * planned


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"backend": "reference"}, "only for the cpu back end, and this is reference"),
        ({"backend": "cuda"}, "only for the cpu back end, and this is cuda"),
        ({"backend": "auto", "tensor_parallel": 2}, "only for the cpu back end"),
        ({"precision": "exact"}, "leave out --precision exact"),
    ],
)
def test_int4_is_refused_where_it_does_not_exist(settings_with, given, message):
    with pytest.raises(StartupError, match=message):
        load_model(settings_with(quantize="int4", **given), Role.DECODE)
