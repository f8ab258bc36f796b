"""A checkpoint loads as transformers loads it, or is refused by name. Damage to the cache folder is mended."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.cpu.packing import PackedWeights
from foretype.model.arithmetic import Arithmetic
from foretype.model.cache_folder import UNUSED_COPIES
from foretype.model.checkpoint import Checkpoint, CheckpointChanged
from foretype.protocol.errors import StartupError
from foretype.startup.settings import WorkerSettings
from support import checkpoints
from support.cache_folders import UNPRIVILEGED
from support.checkpoints import edit
from support.engines import make_backend
from support.programs import foretype

CAPACITY = Capacity(512, 64, 4, 4)
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def save(tmp_path, byte_tokenizer):
    def save(name="model", seed=0, **options):
        model = checkpoints.build_model("llama", byte_tokenizer, seed, **options)
        return checkpoints.save(tmp_path / name, model, byte_tokenizer)

    return save


def assert_same_as_transformers(folder):
    logits = make_backend("cpu", folder, CAPACITY, precision="exact").forward([Span(range(20), 0, [0], 20)])
    expected = checkpoints.oracle_logits(checkpoints.load_oracle(folder), list(range(20)))
    np.testing.assert_allclose(logits, expected, atol=2e-3)


@pytest.mark.parametrize(("kind", "quantize"), [("cpu", "none"), ("cpu", "int8"), ("reference", "none")])
@pytest.mark.parametrize(
    ("tensors", "config", "named"),
    [
        ({}, {"tie_word_embeddings": True}, "lm_head.weight"),
        ({}, {"attention_bias": True}, "q_proj.bias"),
        ({}, {"intermediate_size": 151}, "up has shape"),
        ({}, {"compression_config": {"format": "int-quantized"}}, "compression_config"),
        ({f"{QUERY}.weight": torch.ones(120, 120, dtype=torch.int8)}, {}, "q_proj.weight.*I8"),
        ({f"{QUERY}.weight": torch.ones(120, 120, dtype=torch.float8_e4m3fn)}, {}, "q_proj.weight.*F8"),
        ({"model.norm.weight": torch.ones(120, dtype=torch.int32)}, {}, "norm.weight.*I32"),
        ({"norm.weight": torch.ones(120)}, {}, "norm.weight twice"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_refused_by_name(save, tensors, config, named, kind, quantize):
    with pytest.raises(StartupError, match=named):
        make_backend(kind, edit(save(), tensors, **config), CAPACITY, quantize=quantize)


def test_a_tied_head_may_be_stored_too(save):
    folder = save(tie_word_embeddings=True)
    embeddings = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    assert_same_as_transformers(edit(folder, {"lm_head.weight": embeddings}))


def test_fused_tensors_may_differ_in_type(save):
    folder = save()
    weights, key = load_file(folder / "model.safetensors"), QUERY.replace("q_", "k_")
    halves = {
        f"{QUERY}.weight": weights[f"{QUERY}.weight"].bfloat16(),
        f"{key}.weight": weights[f"{key}.weight"].half(),
    }
    assert_same_as_transformers(edit(folder, halves))


def test_a_whole_file_goes_before_a_leftover_index(save):
    folder = save()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')
    assert_same_as_transformers(folder)


@pytest.mark.parametrize("name", ["modeling.py", "pytorch_model.bin", "../other/model.safetensors"])
def test_an_index_may_name_only_safetensors_in_its_folder(save, name):
    folder = save()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(StartupError, match=f"names {name}"):
        _ = Checkpoint(str(folder)).weight_files


def packed(folder, cache):
    weights = PackedWeights(Checkpoint(str(folder)), cache, Arithmetic())
    return bytes(weights._buffer), {name: each[1:] for name, each in weights.tensors.items()}


def test_weights_that_are_replaced_after_hashing_are_not_packed_under_the_old_name(save, tmp_path):
    folder, other, cache = save(), save("other", seed=1), tmp_path / "cache"
    expected, original = packed(folder, tmp_path / "clean"), (folder / "model.safetensors").read_bytes()
    checkpoint = Checkpoint(str(folder))
    checkpoint.fingerprint(cache)
    (other / "model.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(CheckpointChanged):
        PackedWeights(checkpoint, cache, Arithmetic())
    (folder / "model.safetensors").write_bytes(original)
    assert packed(folder, cache) == expected


def test_the_config_that_is_hashed_is_the_one_that_was_read(save, tmp_path):
    folder = save()
    expected, checkpoint = Checkpoint(str(folder)).fingerprint(tmp_path), Checkpoint(str(folder))
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("1e-06", "0.5"))
    assert checkpoint.fingerprint(tmp_path) == expected != Checkpoint(str(folder)).fingerprint(tmp_path)


DAMAGE = {
    "zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "cut": lambda data: data[: len(data) // 2],
    "emptied": lambda _: b"",
    "one digit": lambda data: data.replace(b"120", b"121", 1) if b"120" in data else b"?" + data[1:],
}


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("pattern", ["weights/*.strips", "weights/*.json", "digests/*"])
def test_a_damaged_file_in_the_cache_is_built_again(tiny, tmp_path, caplog, pattern, how):
    expected = packed(tiny, tmp_path)
    [path] = tmp_path.glob(pattern)
    path.write_bytes(DAMAGE[how](path.read_bytes()) if pattern != "digests/*" else DAMAGE["cut"](path.read_bytes()))
    assert packed(tiny, tmp_path) == packed(tiny, tmp_path) == expected
    assert len(caplog.records) == (pattern != "digests/*") and len(list(tmp_path.glob("weights/*.strips"))) == 1


def test_unused_copies_go_and_one_in_use_stays(save, tmp_path):
    cache = tmp_path / "cache"
    in_use = PackedWeights(Checkpoint(str(save())), cache, Arithmetic())
    [first] = cache.glob("weights/*.strips")
    for seed in range(1, 7):
        packed(save(str(seed), seed), cache)
    assert first.exists() and in_use.tensors
    assert len(list(cache.glob("weights/[!.]*"))) == 2 * (2 + UNUSED_COPIES)


# Reports whether the kernels came from the cache. Compiling them takes a minute, so it stops where that would begin.
LOAD = """
import sys
from foretype.kernels.backend import Capacity
from foretype.kernels.cpu import machine_code
from foretype.kernels.cpu.backend import CpuBackend
from foretype.kernels.cpu.cores import CoreBoard
from foretype.model.checkpoint import Checkpoint
from foretype.model.arithmetic import Arithmetic
from pathlib import Path
machine_code._compile = lambda names: sys.exit("compiling") if names else {}
CpuBackend(Checkpoint(sys.argv[1]), Capacity(512, 64, 4, 4), Path(sys.argv[2]), CoreBoard(), 1, Arithmetic())
assert "numba" not in sys.modules
"""


@pytest.fixture
def full_cache(tiny, tmp_path):
    make_backend("cpu", tiny, CAPACITY)
    shutil.copytree(WorkerSettings().cache_dir / "kernels", tmp_path / "kernels")
    packed(tiny, tmp_path)
    return tmp_path


@pytest.mark.parametrize("how", ["zeroed", "cut", "emptied"])
def test_damaged_kernels_are_compiled_again(tiny, full_cache, how):
    for path in full_cache.rglob("step.code"):
        path.write_bytes(DAMAGE[how](path.read_bytes()))
    result = subprocess.run([sys.executable, "-c", LOAD, tiny, full_cache], capture_output=True, text=True)
    warning, stopping = result.stderr.splitlines()
    assert "damaged" in warning and stopping == "compiling"


def test_a_read_only_cache_is_used(tiny, full_cache):
    shutil.rmtree(full_cache / "digests")
    subprocess.run(["chmod", "-R", "a-w", full_cache], check=True)
    try:
        assert subprocess.run([*UNPRIVILEGED, "touch", full_cache / "x"], capture_output=True).returncode
        subprocess.run([*UNPRIVILEGED, sys.executable, "-c", LOAD, tiny, full_cache], check=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", full_cache], check=True)


@pytest.mark.parametrize("is_a_folder", [True, False])
def test_a_home_that_cannot_be_written_is_named(tiny, tmp_path, is_a_folder):
    home = tmp_path / "home"
    home.mkdir(0o555) if is_a_folder else home.touch()
    command = [*UNPRIVILEGED, sys.executable, "-c", LOAD, tiny, home / ".cache"]
    last_line = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert f"StartupError: the cache folder {home}/.cache cannot be written" in last_line


@pytest.fixture
def hub(tmp_path):
    """A stand-in that gives each of its replies once, and then the last for good."""
    replies = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            is_about_the_model = "owner/name" in self.path
            status, code = replies.pop(0) if is_about_the_model and len(replies) > 1 else replies[0]
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        variables |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}

        def ask(*answers):
            replies[:] = answers
            redis = f"unix://{Path(tmp_path, 'absent')}"
            return foretype(
                "gateway", "--model", "owner/name@v2", "--redis-url", redis, env=os.environ | variables
            ).stderr

        yield ask
        server.shutdown()


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((403, "GatedRepo"), ["gated", "HF_TOKEN"]),
        ((401, "RepoNotFound"), ["spelling", "HF_TOKEN"]),
        ((404, "RevisionNotFound"), ["revision 'v2'"]),
    ],
)
def test_the_hubs_refusal_is_named(hub, reply, words):
    [line] = hub(reply).splitlines()
    assert all(word in line for word in words)


def test_a_passing_fault_of_the_hub_is_tried_again(hub):
    assert "gated" in hub((500, ""), (403, "GatedRepo")).splitlines()[-1]
