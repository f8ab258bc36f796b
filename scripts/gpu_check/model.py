"""A checkpoint with random weights, for timing."""

import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

from gpu_check.machine import DEVICE, DTYPE
from gpu_check.sizes import Size

CONTEXT = 4096


def generated_model(scratch: Path, size: Size) -> Path:
    """Its folder, which later parts use again."""
    folder = scratch / f"model-{size.layers}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=scratch))
        _write_model(draft, size)
        draft.rename(folder)
        torch.cuda.empty_cache()
    return folder


def _write_model(folder: Path, size: Size) -> None:
    config = transformers.Qwen2Config(
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(folder)
    vocabulary = {"a": 0} | {f"t{token}": token for token in range(1, size.vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
