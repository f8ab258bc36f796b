"""`foretype inspect`, against the memory that the back ends really take."""

import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

from foretype.cli.main import app
from foretype.kernels.backend import Capacity
from foretype.kernels.cpu.packing import PackedWeights
from foretype.model.arithmetic import Arithmetic
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from support import checkpoints, gguf_files, quantized_checkpoints
from support.engines import make_backend

SIZES = {"hidden_size": 384, "intermediate_size": 768, "head_dim": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 384}


def run(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def models(tmp_path_factory, byte_tokenizer):
    folder = tmp_path_factory.mktemp("models")
    model = checkpoints.build_model("qwen3_moe", byte_tokenizer, **SIZES | EXPERTS)
    for kind in ("Q4_0", "Q5_1", "Q8_0"):
        gguf_files.save(folder / kind, model, byte_tokenizer, kind)
    checkpoints.save(folder / "floats", model, byte_tokenizer, torch.bfloat16)
    quantized, _ = quantized_checkpoints.save_quantized(folder / "floats", folder / "made", quantized_checkpoints.awq())
    quantized.rename(folder / "awq")
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory, byte_tokenizer):
    """Qwen3-Coder-30B-A3B's shape, with no weights at all."""
    folder = tmp_path_factory.mktemp("large")
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, max_position_embeddings=262_144)
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    byte_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    ("name", "precision", "quantize"),
    [
        *((name, "fast", "none") for name in ("floats", "awq", "Q4_0", "Q5_1", "Q8_0")),
        ("floats", "exact", "none"),
        ("floats", "fast", "int4"),
        ("Q4_0", "exact", "none"),
    ],
)
def test_the_memory_on_cpus_is_that_of_the_packed_weights(models, tmp_path, name, precision, quantize):
    PackedWeights(Checkpoint(str(models / name)), tmp_path, Arithmetic(precision, quantize))
    [packed] = tmp_path.glob("weights/*.strips")
    fit = report(models / name, "--host", "8GiB", "--precision", precision, "--quantize", quantize)["fit"]
    assert fit["weight_bytes"] == pytest.approx(packed.stat().st_size, rel=0.05)  # strips pad so small a model


@pytest.mark.parametrize("name", ["floats", "awq", "Q4_0", "Q5_1", "Q8_0"])
def test_the_memory_on_a_gpu_is_that_of_the_loaded_tensors(models, name):
    model = make_backend("reference", models / name, Capacity(64, 8, 2, 2), dtype=torch.bfloat16).model
    held = sum(each.nbytes for each in (*model.weights.values(), *model.packed.values()))
    fit = report(models / name, "--gpu", "L4")["fit"]
    assert fit["weight_bytes"] == pytest.approx(held, rel=0.03) and 32 * fit["token_bytes"] == model.block_bytes


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q8_0"])
@pytest.mark.parametrize("device", [("--host", "8GiB"), ("--gpu", "L4")])
def test_a_quantized_file_does_not_swell(models, name, device):
    assert report(models / name, *device)["fit"]["weight_bytes"] < 1.5 * (models / name).stat().st_size


def test_a_large_model_is_sized_without_its_weights(large):
    on_h100 = report(large, "--gpu", "h100")
    assert (on_h100["supported"], on_h100["fim"], on_h100["fit"]["backend"]) == (True, "qwen", "cuda")
    assert on_h100["fit"]["weight_bytes"] == pytest.approx(2 * 30.5e9, rel=0.01)
    assert on_h100["fit"]["token_bytes"] == 48 * 2 * 4 * 128 * 2
    assert on_h100["editors"] == on_h100["fit"]["kv_tokens"] // 3520 > 0
    assert report(large, "--gpu", "H100", "--kv-dtype", "fp8")["editors"] > 1.8 * on_h100["editors"]

    too_small = run(large, "--gpu", "L40S")
    assert too_small.exit_code == 1 and "None; try --quantize int8" in too_small.stdout
    for split in ("--tensor-parallel", "--pipeline-parallel"):
        assert run(large, "--gpu", "L40S", split, 2).exit_code == 0


def test_on_a_host_it_says_which_pool_holds_the_most_editors(tiny):
    shown, figures = run(tiny, "--host", "64 GiB").stdout, report(tiny, "--host", "64 GiB")
    assert figures["editors"] > figures["editors_by_default"] > 0
    assert f"--kv-cache-tokens {figures['fit']['kv_tokens']}" in shown and "qwen2 in safetensors" in shown


@pytest.mark.parametrize(
    ("card", "size"),
    [("rtx 4090", 24_564 << 20), ("a100_80gb", 80 << 30), ("mig-1g.10gb", 10**10), ("24GiB", 24 << 30)],
)
def test_cards_are_named_as_people_write_them(tiny, card, size):
    assert report(tiny, "--gpu", card)["memory_bytes"] == size


def test_an_unknown_card_is_refused_with_the_choices(tiny):
    with pytest.raises(StartupError, match=r"a size such as 24GiB.*H100.*'4080'"):
        run(tiny, "--gpu", "4080")


def test_another_family_is_sized_by_transformers_and_a_refusal_has_its_reason(tmp_path, byte_tokenizer):
    model = checkpoints.build_model("olmo2", byte_tokenizer)
    checkpoints.save(tmp_path, model, byte_tokenizer)
    fit = report(tmp_path, "--gpu", "L4")["fit"]
    assert (fit["backend"], fit["weight_bytes"]) == ("transformers", 2 * model.num_parameters())
    for flags, reason in [(("--quantize", "int8"), "has no --quantize"), (("--backend", "cpu"), "has no olmo2 family")]:
        refused = report(tmp_path, *flags)
        assert not refused["supported"] and reason in refused["reason"]


@pytest.mark.parametrize("device", [("--host", "8GiB"), ("--gpu", "L4")])
def test_a_draft_model_takes_memory_from_the_pool(models, device):
    alone = report(models / "floats", *device)["fit"]
    drafted = report(models / "floats", *device, "--draft-model", models / "Q8_0")["fit"]
    assert drafted["weight_bytes"] - alone["weight_bytes"] > report(models / "Q8_0", *device)["fit"]["weight_bytes"]
    assert drafted["kv_tokens"] < alone["kv_tokens"]
