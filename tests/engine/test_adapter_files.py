"""How an adapter and its base are found, named and fingerprinted, and which adapters are refused."""

import dataclasses
import json
import shutil
import subprocess
import sys

import peft
import pytest
import tokenizers
import torch

from foretype.cli.inspection import show_inspection
from foretype.model.checkpoint import Checkpoint, CheckpointChanged
from foretype.model.spec import parse_model
from foretype.model.weights import read_weights
from foretype.protocol.errors import StartupError
from foretype.runner.draft_settings import draft_settings
from foretype.startup.settings import StackSettings, WorkerSettings
from foretype_gateway.models.served_model import ServedModel
from support import adapters, checkpoints, quantized_checkpoints
from support.gguf_hub import REPOSITORY, running_hub

QUERIES = "model.layers.0.self_attn.q_proj"
# The hub's library reads its variables when it is imported, so each start is a process.
START = """
import sys
from pathlib import Path
from foretype.model.checkpoint import Checkpoint
checkpoint = Checkpoint(sys.argv[1], adapter=sys.argv[2])
print(checkpoint.fingerprint(Path(sys.argv[3])) if sys.argv[3:] else len(checkpoint.changes))
"""


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return adapters.train(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs" / "adapter")


@pytest.fixture
def fingerprint(tmp_path):
    return lambda model, adapter="": Checkpoint(str(model), adapter=str(adapter)).fingerprint(tmp_path / "cache")


def test_every_way_to_name_it_gives_one_revision(tiny, adapter, tmp_path, fingerprint):
    both = shutil.copytree(adapter, shutil.copytree(tiny, tmp_path / "both"), dirs_exist_ok=True)
    assert fingerprint(adapter) == fingerprint(tiny, adapter) == fingerprint(both) != fingerprint(tiny)
    assert Checkpoint(str(both)).folder == both


def test_its_weights_and_its_config_are_part_of_the_revision(adapter, fingerprint):
    first = fingerprint(adapters.edit(adapter))
    second = fingerprint(adapters.edit(adapter, lora_alpha=13))
    third = fingerprint(adapters.edit(adapter, {f"{QUERIES}.lora_B.weight": torch.ones(120, 4)}))
    assert len({first, second, third}) == 3


def test_an_awq_base_takes_only_an_adapter_that_was_trained_on_it(tmp_path, byte_tokenizer):
    floats = quantized_checkpoints.save_floats(tmp_path / "floats", byte_tokenizer)
    base, _ = quantized_checkpoints.save_quantized(floats, tmp_path, quantized_checkpoints.awq())
    adapter = adapters.train(floats, tmp_path / "adapter")
    for named in (str(floats), ""):
        adapters.edit(adapter, base_model_name_or_path=named)
        with pytest.raises(StartupError, match=f"quantized with AWQ.* names {named or 'no base'};"):
            Checkpoint(str(base), adapter=str(adapter))
    for named in (str(base), base.name, "owner/Coder-AWQ"):
        adapters.edit(adapter, base_model_name_or_path=named)
        assert Checkpoint(str(base), adapter=str(adapter)).changes


def test_a_change_while_it_loads_is_noticed(adapter):
    weights = read_weights(Checkpoint(str(adapter)))
    next(weights)
    adapters.edit(adapter, {f"{QUERIES}.lora_B.weight": torch.ones(120, 4)})
    with pytest.raises(CheckpointChanged, match=str(adapter)):
        list(weights)


@pytest.mark.parametrize(("path", "place"), [("./m", "elsewhere/m"), ("../../m", "m"), ("m", "runs/m")])
def test_a_relative_base_is_found(tiny, adapter, tmp_path, monkeypatch, path, place):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    base = shutil.copytree(tiny, tmp_path / place)
    adapters.edit(adapter, base_model_name_or_path=path)
    assert Checkpoint(str(adapter)).folder.resolve() == base


@pytest.mark.parametrize("base", ["/no/such/base", None, "ITSELF"])
def test_a_base_that_is_not_found_can_be_named_apart(tiny, adapter, base):
    adapters.edit(adapter, base_model_name_or_path=str(adapter) if base == "ITSELF" else base)
    with pytest.raises(StartupError, match=f"--model BASE --adapter {adapter}"):
        Checkpoint(str(adapter))
    assert Checkpoint(str(tiny), adapter=str(adapter)).changes


def test_what_is_no_adapter_for_this_base_is_refused(tiny, trained, adapter, tmp_path, byte_tokenizer):
    narrow = checkpoints.build_model("qwen2", byte_tokenizer, hidden_size=96)
    for model, given, words in [
        (tiny, tiny, "has no adapter_config.json"),
        (tiny, tmp_path / "none", "does not exist; give --adapter"),
        (tiny, adapter / "adapter_model.safetensors", "is a file; give --adapter"),
        (trained, adapter, "has an adapter already"),
        (checkpoints.save(tmp_path / "narrow", narrow, byte_tokenizer), adapter, "made for another base"),
    ]:
        with pytest.raises(StartupError, match=words):
            Checkpoint(str(model), adapter=str(given))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        *(("init_lora_weights", each) for each in ("pissa_niter_4", "olora", "loftq", "corda", "astra", "lora_ga")),
        ("alora_invocation_tokens", [1, 2]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("use_qalora", True),
        ("an_option_of_next_year", 2),
        ("r", 0),
        ("r", 8),
        ("lora_alpha", "8"),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"q_proj": 2}),
        ("alpha_pattern", {"q_proj(": 2}),
        ("use_dora", True),
        ("target_modules", ["q_proj"]),
        ("exclude_modules", ".*v_proj"),
    ],
)
def test_an_option_is_refused_by_name(adapter, option, value):
    with pytest.raises(StartupError, match=rf"\b{option}\b"):
        Checkpoint(str(adapters.edit(adapter, **{option: value})))


def test_a_layer_that_the_config_leaves_out_is_refused(tiny, tmp_path):
    adapter = adapters.train(tiny, tmp_path, target_modules=["q_proj"])
    with pytest.raises(StartupError, match=r"layers\.1\..* layers_to_transform leaves out"):
        Checkpoint(str(adapters.edit(adapter, layers_to_transform=0)))


def test_every_variant_that_peft_has_a_config_for_is_refused(adapter):
    starts = {"eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "runtime_config"}
    variants = {each.name for each in dataclasses.fields(peft.LoraConfig) if "Config" in str(each.type)} - starts
    assert {"arrow_config", "kasa_config", "use_bdlora"} <= variants
    for option in variants:
        with pytest.raises(StartupError, match=f"has {option} "):
            Checkpoint(str(adapters.edit(adapter, **{option: {"size": 1}})))
        adapters.edit(adapter, **{option: None})


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("score.weight", torch.ones(2, 120), "score.weight of .* has no place"),
        ("model.layers.2.input_layernorm.weight", torch.ones(120), "layers.2.* has no place"),
        (f"{QUERIES}.lora_E", torch.ones(4, 1), "lora_E of .* has no place"),
        ("model.layers.0.mlp.up_proj.lora_B.bias", torch.ones(150), "lora_bias, and .* has no bias"),
        (f"{QUERIES}.lora_B.weight", None, "without its lora_B"),
        (f"{QUERIES}.lora_B.weight", torch.ones(119, 4), "lora_B.weight of .* does not fit"),
        (f"{QUERIES}.lora_B.weight", torch.ones(120, 4, dtype=torch.int8), "has the type I8"),
        (f"{QUERIES}.lora_B.weight", torch.ones(0), "is empty"),
        (f"{QUERIES}.lora_A.weight", torch.full((4, 120), torch.nan).bfloat16(), "lora_A.weight of .* not a finite"),
        (f"{QUERIES}.lora_magnitude_vector", torch.ones(120), "against use_dora"),
        ("model.norm.weight", torch.ones(121), "norm.weight of .* does not fit"),
        ("model.embed_tokens.weight", torch.ones(720, 120), "720 tokens, yet leaves lm_head.weight"),
        ("model.embed_tokens.token_adapter.trainable_tokens_delta", torch.ones(1, 120), "trainable_token_indices"),
    ],
)
def test_a_tensor_is_refused_by_name(adapter, name, tensor, words):
    with pytest.raises(StartupError, match=words):
        list(read_weights(Checkpoint(str(adapters.edit(adapter, {name: tensor})))))


def test_damaged_or_pickled_weights_are_refused(adapter):
    file = adapter / "adapter_model.safetensors"
    whole = file.read_bytes()
    for content in (whole[:-4], whole[:20], b"", whole[:8] + b"[" + whole[9:]):
        file.write_bytes(content)
        with pytest.raises(StartupError, match="are damaged"):
            Checkpoint(str(adapter))
    file.rename(adapter / "adapter_model.bin")
    with pytest.raises(StartupError, match=r"adapter_model\.bin is a pickle.*save_pretrained"):
        Checkpoint(str(adapter))


def test_it_may_bring_tokens_and_a_chat_template(tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    (base / "chat_template.jinja").write_text("the base's")
    adapter = adapters.train(base, tmp_path / "adapter", vocab_size=720)

    def served():
        return ServedModel(parse_model(str(base), str(adapter)), "auto")

    assert served().chat.source == "the base's" and served().has_fim
    tokenizer = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|new{number}|>" for number in range(720 - tokenizer.get_vocab_size())])
    tokenizer.save(str(adapter / "tokenizer.json"))
    settings = {"chat_template": "in its settings", "eos_token": tokenizer.id_to_token(719)}
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    assert served().chat.source == "in its settings" and 719 in served().end_tokens
    (adapter / "chat_template.jinja").write_text("in its file")
    assert served().chat.source == "in its file"


def test_inspect_names_the_adapter_and_its_base(tiny, adapter, capsys):
    assert show_inspection(StackSettings(model=str(tiny), adapter=str(adapter)), None, "8GiB", 100, as_json=True)
    assert json.loads(capsys.readouterr().out)["adapter"] == {"source": str(adapter), "base": str(tiny), "tensors": 14}


def test_a_draft_model_does_not_get_the_adapter(tiny, adapter):
    settings = WorkerSettings(model=str(tiny), adapter=str(adapter), draft_model=str(tiny))
    assert not draft_settings(settings, Checkpoint(str(tiny)), on_gpu=False).adapter


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "repository").mkdir()
    with running_hub(tmp_path / "repository", tmp_path / "home") as hub:

        def start(model, adapter="", is_worker=False, **variables):
            command = [sys.executable, "-c", START, model, adapter, *[tmp_path / "cache"] * is_worker]
            result = subprocess.run(command, env=hub.variables | variables, capture_output=True, text=True)
            return result.stderr if result.returncode else result.stdout.strip()

        hub.start = start
        yield hub


def test_only_a_worker_downloads_an_adapters_weights(hub, tiny, adapter, fingerprint):
    shutil.copytree(adapter, hub.folder, dirs_exist_ok=True)
    shutil.copy(tiny / "tokenizer.json", hub.folder)
    (hub.folder / "merged-Q4_K_M.gguf").write_bytes(b"an export")
    file = adapter / "adapter_model.safetensors"
    assert hub.start(REPOSITORY) == hub.start(REPOSITORY, HF_HUB_OFFLINE="1") == "14"
    assert hub.sent[file.name] == 8 + int.from_bytes(file.read_bytes()[:8], "little")
    assert hub.start(tiny, f"{REPOSITORY}@v2", is_worker=True) == fingerprint(adapter)
    assert hub.start(REPOSITORY, is_worker=True, HF_HUB_OFFLINE="1") == fingerprint(adapter)
    assert "check the spelling in --adapter" in hub.start(tiny, "owner/other")


def test_a_base_on_the_hub_is_taken_at_the_adapters_revision(hub, tiny, adapter, fingerprint):
    shutil.copytree(tiny, hub.folder, dirs_exist_ok=True)
    adapters.edit(adapter, base_model_name_or_path=REPOSITORY, revision="v3")
    refusal = hub.start(adapter)
    assert "no revision 'v3'" in refusal and "--model BASE --adapter" in refusal
    adapters.edit(adapter, revision="v2")
    assert hub.start(adapter, is_worker=True) == fingerprint(tiny, adapter)


def test_an_option_is_refused_before_any_weights_download(hub, tiny, adapter):
    for source in (tiny, adapters.edit(adapter, base_model_name_or_path="/no/such/base", use_qalora=True)):
        shutil.copytree(source, hub.folder, dirs_exist_ok=True)
    assert "use_qalora" in hub.start(REPOSITORY, is_worker=True)
    assert not any(name.endswith(".safetensors") for name in hub.sent)
