"""Small real tokenizers, and model folders without weights. Nothing here needs torch."""

import json
import sysconfig
from functools import cache
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

QWEN_MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
LLAMA_SIZES = {
    "hidden_size": 120,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 150,
    "max_position_embeddings": 512,
}
_WORDS = "alpha beta gamma delta omega " * 2000  # so that each is one token


@cache
def source(module):
    """A real source file, from the Python that runs the tests."""
    return (Path(sysconfig.get_path("stdlib")) / f"{module}.py").read_text(encoding="utf-8")


def byte_level_tokenizer(markers=()):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([source("textwrap"), _WORDS], trainer)
    tokenizer.add_tokens([AddedToken(marker, special=False, normalized=False) for marker in markers])  # as Qwen does
    return tokenizer


def sentencepiece_tokenizer(markers=(), legacy=True):
    """Laid out like Llama 2's: byte fallback, an implied first space, a BOS, and no splitting into words."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=special, show_progress=False)
    learner.train_from_iterator([*source("textwrap").encode("ascii", "ignore").decode().split("\n"), _WORDS], trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]
    tokenizer = tokenizers.Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *markers])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def vocabulary_config(tokenizer):
    """The entries of config.json that depend on the tokenizer. As in real models, some rows have no token."""
    bos, eos = (1, 2) if tokenizer.token_to_id("<s>") else (0, 0)
    return {"vocab_size": tokenizer.get_vocab_size() + 3, "bos_token_id": bos, "eos_token_id": eos}


def save_tokenizer_only(folder, tokenizer):
    """All that a gateway reads of a model: the tokenizer, and the config of a small Llama."""
    config = {"model_type": "llama", **LLAMA_SIZES, **vocabulary_config(tokenizer)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
