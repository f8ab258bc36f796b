"""What lists of models say about a checkpoint."""

import gguf
import pytest
import torch

from foretype.model.checkpoint import Checkpoint
from foretype.model.details import model_details
from support import checkpoints, gguf_files, tokenizing
from support.families import EXPERTS


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizing.byte_level_tokenizer()


@pytest.mark.parametrize(("family", "options"), [("qwen2", {}), ("gpt2", {}), ("qwen3_moe", EXPERTS)])
def test_safetensors_are_described_from_their_config_alone(tmp_path, tokenizer, family, options):
    model = checkpoints.build_model(family, tokenizer, **options)
    (checkpoints.save(tmp_path, model, tokenizer, torch.bfloat16) / "model.safetensors").unlink()
    size = f"{model.num_parameters() / 1000:.0f}K"
    assert model_details(Checkpoint(str(tmp_path))) == ("safetensors", family, size, "BF16")


@pytest.mark.parametrize(("file_type", "level"), [(int(gguf.LlamaFileType.MOSTLY_Q4_K_M), "Q4_K_M"), (None, "Q8_0")])
def test_a_gguf_file_is_described_by_its_header(tmp_path, tokenizer, file_type, level):
    model = checkpoints.build_model("llama", tokenizer, **gguf_files.BLOCK_SIZES)
    metadata = {"general.file_type": file_type, "general.name": "Small Coder"}
    checkpoint = Checkpoint(str(gguf_files.save(tmp_path / "m.gguf", model, tokenizer, "Q8_0", metadata)))
    assert model_details(checkpoint) == ("gguf", "llama", f"{model.num_parameters() / 1000:.0f}K", level)
    assert checkpoint.gguf_metadata["general.name"] == "Small Coder"
