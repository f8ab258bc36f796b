"""A GGUF model on the hub: how it is named and chosen, and that only a worker downloads its weights."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from foretype.model.checkpoint import Checkpoint
from foretype.model.gguf_file.names import choose_model
from foretype.model.spec import parse_model, split_hub_name
from foretype.protocol.errors import StartupError
from support import checkpoints, gguf_files
from support.cache_folders import UNPRIVILEGED
from support.families import CASES
from support.gguf_hub import REPOSITORY, running_hub

FILES = [
    "README.md",
    "m-BF16.gguf",
    "m.f16.gguf",
    "mmproj-m-f16.gguf",
    "m-Q6_K.gguf",
    "m-Q6_K_L.gguf",
    "m-q4_k_m.gguf",
    "m-q4_k_m-00001-of-00002.gguf",
    "m-q4_k_m-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "m-IQ4_NL.gguf",
]
# The hub's library reads its variables when it is imported, so each start is a process.
START = """
import json, sys
from pathlib import Path
from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
try:
    checkpoint = Checkpoint(*parse_model(sys.argv[1])[1:])
    weights = sys.argv[2:] and checkpoint.fingerprint(Path(sys.argv[2]))
except StartupError as error:
    sys.exit(str(error))
print(json.dumps([checkpoint.read_json("config.json"), checkpoint.tokenizer_fingerprint, weights]))
"""


@pytest.mark.parametrize(
    ("text", "name", "wanted", "revision"),
    [
        ("o/n:Q4_K_M", "o/n:Q4_K_M", "Q4_K_M", None),
        ("hf.co/o/n:q4_k_m@v2", "o/n:Q4_K_M", "q4_k_m", "v2"),
        ("coder=https://huggingface.co/o/n:Q8_0", "coder", "Q8_0", None),
        ("hf.co/o/n:latest", "o/n", "", None),
        ("o/n:m.gguf", "o/n:m.gguf", "m.gguf", None),
        ("o/n/Q8_0/m.gguf@v2", "o/n/Q8_0/m.gguf", "Q8_0/m.gguf", "v2"),
    ],
)
def test_the_ways_to_name_one(text, name, wanted, revision):
    spec = parse_model(text)
    assert (spec.name, split_hub_name(spec.source), spec.revision) == (name, ("o/n", wanted), revision)


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        (FILES, "", "m-q4_k_m.gguf"),
        (FILES, "F16", "m.f16.gguf"),
        (FILES, "q6_k", "m-Q6_K.gguf"),
        (FILES, "Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        (FILES, "M-bf16.gguf", "m-BF16.gguf"),
        (["only.gguf", "mmproj-f16.gguf", "._only.gguf", "__MACOSX/._only.gguf"], "", "only.gguf"),
        (["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.i1-Q4_K_M.gguf", "m-Q4_K_M-imat.gguf"], "Q4_K_M", "m-Q4_K_M.gguf"),
        (["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"], "ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        (["Q4_K_M/m.gguf", "UD-Q4_K_M/m.gguf"], "", "Q4_K_M/m.gguf"),
        (["m-Q8_0.gguf", "m-UD-Q4_K_M.gguf"], "Q4_K_M", "m-UD-Q4_K_M.gguf"),
    ],
)
def test_the_file_is_chosen_by_its_quantization(files, wanted, chosen):
    assert choose_model("o/n", files, wanted) == chosen


@pytest.mark.parametrize(
    ("files", "wanted", "words"),
    [
        (FILES, "Q4_NL", "no Q4_NL.*m-IQ4_NL.gguf"),
        (FILES[:4], "", "no Q4_K_M.*one of m-BF16.gguf, m.f16.gguf$"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], "Q8_0", "several Q8_0"),
        (["model.safetensors"], "Q8_0", "no GGUF model"),
    ],
)
def test_no_choice_lists_what_there_is(files, wanted, words):
    with pytest.raises(StartupError, match=words):
        choose_model("o/n", files, wanted)


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "repository").mkdir()
    with running_hub(tmp_path / "repository", tmp_path / "home") as hub:

        def start(model, is_worker=False, **variables):
            command = [*UNPRIVILEGED, sys.executable, "-c", START, model, *[tmp_path / "cache"] * is_worker]
            result = subprocess.run(command, env=hub.variables | variables, capture_output=True, text=True)
            hub.log = result.stderr
            return result.stderr if result.returncode else json.loads(result.stdout)

        hub.start = start
        yield hub


def test_a_gateway_fetches_the_header_once_and_agrees_with_a_worker(hub, tmp_path, byte_tokenizer):
    # A header that takes two requests, and Llama 3's divisors, which lie after the weights.
    model = checkpoints.build_model("llama", byte_tokenizer, intermediate_size=3000, **CASES["llama3-rope"][2])
    path = gguf_files.save(hub.folder / "m-Q4_K_M.gguf", model, byte_tokenizer, metadata={"long": "x" * 1_500_000})
    (hub.folder / "m-Q8_0.gguf").write_text("another")
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    local = Checkpoint(str(path))
    described = [local.read_json("config.json"), local.tokenizer_fingerprint]
    divisors = np.array(described[0]["rope_parameters"]["divisors"], np.float32)

    assert hub.start(REPOSITORY) == [*described, []]
    assert hub.sent == {path.name: (2 << 20) + divisors.nbytes} and path.stat().st_size > 9 << 20
    hub.sent.clear()
    assert hub.start(f"hf.co/{REPOSITORY}:q4_k_m", HF_HUB_OFFLINE="1") == [*described, []] and not hub.log
    for hub.failure in (503, 401):
        assert hub.start(REPOSITORY) == [*described, []]
        assert f"the hub answers {hub.failure} for {REPOSITORY}" in hub.log

    hub.failure = None
    served = [*described, local.fingerprint(tmp_path)]
    assert hub.start(f"{REPOSITORY}:Q4_K_M@v2", is_worker=True) == served
    assert hub.sent == {path.name: path.stat().st_size}
    assert hub.start(f"{REPOSITORY}/{path.name}", is_worker=True, HF_HUB_OFFLINE="1") == served


def test_parts_a_token_and_a_damaged_cache(hub, tmp_path, byte_tokenizer):
    (hub.folder / "F32").mkdir()
    model = checkpoints.build_model("qwen2", byte_tokenizer)
    gguf_files.save(hub.folder / "F32" / "m-F32.gguf", model, byte_tokenizer, split_max_tensors=20)
    local, name = Checkpoint(str(hub.folder / "F32")), f"{REPOSITORY}:f32"
    hub.token = "for-this-test"
    assert "HF_TOKEN" in hub.start(name)
    described = hub.start(name, HF_TOKEN=hub.token)
    assert described[1] == local.tokenizer_fingerprint

    for note in (tmp_path / "home" / "assets").glob("foretype/*"):
        note.write_bytes(note.read_bytes().replace(b"alpha", b"aleph"))
    served = [*described[:2], local.fingerprint(tmp_path)]
    assert hub.start(name, is_worker=True, HF_TOKEN=hub.token) == served


def test_a_file_that_another_program_downloaded_is_served_offline(hub, tmp_path, byte_tokenizer):
    path = gguf_files.save(hub.folder / "m.gguf", checkpoints.build_model("qwen2", byte_tokenizer), byte_tokenizer)
    assert "HF_HUB_OFFLINE" in hub.start(REPOSITORY, HF_HUB_OFFLINE="1")
    download = f"import huggingface_hub; huggingface_hub.snapshot_download({REPOSITORY!r})"
    subprocess.run([sys.executable, "-c", download], env=hub.variables, check=True)
    served = hub.start(REPOSITORY, is_worker=True, HF_HUB_OFFLINE="1")
    assert served[2] == Checkpoint(str(path)).fingerprint(tmp_path)


def test_a_truncated_file_is_refused_before_it_downloads(hub, byte_tokenizer):
    path = gguf_files.save(hub.folder / "m.gguf", checkpoints.build_model("qwen2", byte_tokenizer), byte_tokenizer)
    path.write_bytes(path.read_bytes()[:-64])
    assert "cut short" in hub.start(REPOSITORY)
    assert "no revision 'v3'" in hub.start(f"{REPOSITORY}@v3")


def test_safetensors_go_first_and_come_without_code_or_pickles(hub, tiny, tmp_path):
    shutil.copytree(tiny, hub.folder, dirs_exist_ok=True)
    unwanted = {"m-Q4_K_M.gguf", "modeling.py", "pytorch_model.bin"}
    for name in unwanted:
        (hub.folder / name).write_text("{}")
    served = hub.start(REPOSITORY, is_worker=True)
    assert served[2] == Checkpoint(str(tiny)).fingerprint(tmp_path)
    assert set(hub.sent) == {path.name for path in hub.folder.iterdir()} - unwanted
    assert hub.start(REPOSITORY, is_worker=True, HF_HUB_OFFLINE="1") == served
    assert not hub.log

    hub.failure = 401
    assert hub.start(REPOSITORY, is_worker=True) == served
    assert f"the hub answers 401 for {REPOSITORY}" in hub.log and "HF_TOKEN" in hub.log


def test_a_cache_that_cannot_be_written_is_named_and_is_used_once_it_is_full(hub, tiny, tmp_path):
    shutil.copytree(tiny, hub.folder, dirs_exist_ok=True)
    (home := tmp_path / "home").mkdir(0o555)
    refusal = hub.start(REPOSITORY)
    assert f"cache folder {home}/hub cannot be written" in refusal and "trying again" not in refusal
    home.chmod(0o755)
    described = hub.start(REPOSITORY)
    subprocess.run(["chmod", "-R", "a-w", home], check=True)
    try:
        assert hub.start(REPOSITORY) == described
    finally:
        subprocess.run(["chmod", "-R", "u+w", home], check=True)
