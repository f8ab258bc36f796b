"""A checkpoint with random weights, for timing."""

import json
import random
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from foretype.bench.corpus import read_corpus
from gpu_check.machine import DEVICE, DTYPE
from gpu_check.sizes import Size
from support.tokenizing import QWEN_MARKERS

_CONTEXT = 32_768
_LOGIT_SCALE = 6  # so that a few tokens hold most of the probability, as a real model's do
_FEW_TOKENS = 1000  # which two files are enough to learn
_SPACE = "\u0120"  # as a byte-level vocabulary writes it


def generated_model(scratch: Path, size: Size) -> Path:
    """Its folder, which later parts use again."""
    folder = scratch / f"model-{size.layers}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=scratch))
        _write_model(draft, size)
        draft.rename(folder)
        torch.cuda.empty_cache()
    return folder


def model_config(size: Size) -> transformers.Qwen2Config:
    return transformers.Qwen2Config(
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        max_position_embeddings=_CONTEXT,
        tie_word_embeddings=True,
    )


def _write_model(folder: Path, size: Size) -> None:
    torch.manual_seed(0)
    with DEVICE, torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(model_config(size), dtype=DTYPE)
        model.model.norm.weight.fill_(_LOGIT_SCALE)
    model.save_pretrained(folder)
    _train_tokenizer(size.vocabulary).save(str(folder / "tokenizer.json"))


def _train_tokenizer(vocabulary: int) -> tokenizers.Tokenizer:
    """Byte-level, with Qwen's markers, learned from Python's library. Pairs of its pieces fill the remaining ids."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    learner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=["<|endoftext|>", *QWEN_MARKERS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = read_corpus(None, "*")
    learner.train_from_iterator(texts if vocabulary > _FEW_TOKENS else texts[:2], trainer)

    spec = json.loads(learner.to_str())
    ids: dict[str, int] = spec["model"]["vocab"]
    words, chance = sorted(piece for piece in ids if piece.isascii() and piece.isalpha()), random.Random(0)
    while len(ids) < vocabulary:
        ids.setdefault(chance.choice(("", _SPACE)) + "".join(chance.choices(words, k=2)), len(ids))
    return tokenizers.Tokenizer.from_str(json.dumps(spec))
