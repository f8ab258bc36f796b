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
from support import checkpoints, gguf_files, quantized_checkpoints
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


def name_after_fingerprint(revision, model, **given):
    return revision(model=str(model), **given).partition("-")[2]


def test_quantized_weights_on_cpus_do_not_have_the_revision_of_0_2(revision, tiny, tmp_path, byte_tokenizer):
    model = checkpoints.build_model("llama", byte_tokenizer, **gguf_files.BLOCK_SIZES)
    file = gguf_files.save(tmp_path / "m.gguf", model, byte_tokenizer, "Q4_0")
    assert name_after_fingerprint(revision, file) == "v2-fast-strips-int16"
    assert name_after_fingerprint(revision, file, backend="reference") == "rows-float32"
    assert name_after_fingerprint(revision, tiny) == "fast-strips-int16"


def test_a_gguf_file_with_a_window_does_not_have_the_revision_of_0_2(revision, tmp_path, byte_tokenizer):
    model = checkpoints.build_model("qwen2", byte_tokenizer)
    file = gguf_files.save(tmp_path / "m.gguf", model, byte_tokenizer, metadata={"qwen2.attention.sliding_window": 8})
    assert name_after_fingerprint(revision, file, backend="reference") == "v2-rows-float32"


YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 10_000.0}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("family", "config", "has_changed"),
    [
        ("mistral", WINDOWS, True),
        ("qwen2", WINDOWS | {"use_sliding_window": True}, False),
        ("llama", {"rope_parameters": YARN | {"attn_factor": 0.9}}, True),
        ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 64}, True),
        ("llama", {"rope_parameters": YARN}, False),
    ],
)
def test_only_a_config_that_0_2_read_otherwise_has_a_new_revision(
    revision, tmp_path, byte_tokenizer, family, config, has_changed
):
    model = checkpoints.build_model(family, byte_tokenizer, num_hidden_layers=2)
    folder = checkpoints.save(tmp_path / "model", model, byte_tokenizer)
    checkpoints.edit(folder, **config)
    assert name_after_fingerprint(revision, folder, backend="reference") == "v2-" * has_changed + "rows-float32"


@pytest.mark.parametrize(("family", "name"), [("starcoder2", "v2-rows-float32"), ("qwen2", "rows-float32")])
def test_awq_has_a_new_revision_where_it_scales_activations(revision, tmp_path, byte_tokenizer, family, name):
    floats = quantized_checkpoints.save_floats(tmp_path / "floats", byte_tokenizer, family)
    folder, _ = quantized_checkpoints.save_quantized(floats, tmp_path, quantized_checkpoints.awq())
    assert name_after_fingerprint(revision, folder, backend="reference") == name


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=TRITON)])
def test_a_cuda_worker_keeps_its_revision_when_it_falls_back(settings_with, tiny, monkeypatch, dtype):
    sizes = {"backend": "cuda", "dtype": dtype, "cuda_graphs": False, "step_tokens": 8, "max_running": 2}
    settings, checkpoint = settings_with(**sizes), Checkpoint(str(tiny))
    with monkeypatch.context() as patch:
        patch.setattr("foretype.kernels.cuda.fused.norm", None)
        degraded = load_model(settings, Role.DECODE)
    healthy = load_rank(settings, checkpoint, degraded.runner.capacity).runner
    assert (degraded.runner.name, healthy.name) == ("reference", "cuda-without-graphs")
    assert degraded.revision == revision_of(checkpoint, settings, healthy)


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
