"""How each byte-level tokenizer cuts text into words. A GGUF file gives only a name for it."""

import logging
from collections.abc import Container
from typing import NamedTuple

from foretype.protocol.errors import StartupError

log = logging.getLogger(__name__)


class PreTokenizer(NamedTuple):
    splits: tuple[str, ...]  # patterns, each of which cuts the pieces that the one before left
    gpt2_split: bool = False  # then GPT-2's pattern, which tokenizers has built in
    composes: bool = False  # text is normalized to NFC first
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # unless the file says otherwise


def _words(digits: str, signs: str = r"[^\s\p{L}\p{N}]+[\r\n]*", letter: str = r"\p{L}") -> str:
    return rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{digits}| ?{signs}|{_SPACES}"


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# The letters with a case, but for those that DeepSeek's list leaves out.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)
_DEEPSEEK_SIGNS = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"

_GPT2 = PreTokenizer((), gpt2_split=True)
_STARCODER = PreTokenizer((r"\p{N}",), gpt2_split=True)
_QWEN = PreTokenizer((_words(r"\p{N}"),), composes=True)
_GPT4 = PreTokenizer((_words(r"\p{N}{1,3}"),))
PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "mellum"), _GPT2),
    **dict.fromkeys(("starcoder", "refact", "smollm", "mellum2"), _STARCODER),  # Granite 3 is "refact"
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN),
    "qwen35": PreTokenizer((_words(r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r"[\p{L}\p{M}]"),), composes=True),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _GPT4),  # Granite 4 is "dbrx"
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _GPT4._replace(whole_words=True, adds_bos=True)),
    "seed-coder": PreTokenizer((_words(r"\p{N}", signs=r"[^\s\p{L}\p{N}]+"),)),
    "tekken": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    "deepseek-llm": PreTokenizer((r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_DEEPSEEK_SIGNS}+", r"\s+$", _ASIAN, r"\p{N}+")),
}
# Files from before May 2024 name none. The first of these tokens that such a file has shows whose tokenizer it is.
_TELLTALES = {
    "<｜fim▁begin｜>": "deepseek-coder",
    "<｜begin▁of▁sentence｜>": "deepseek-llm",
    "<|begin_of_text|>": "llama-bpe",
    "<fim_prefix>": "starcoder",
    "<repo_name>": "smollm",
    "<|im_start|>": "qwen2",
}
# GPT-2's pattern parts a sign from the letters or the line end (Ċ) after it, so it could never give these tokens.
_NOT_FROM_GPT2 = (".get", "_id", "(self", ".com", ";Ċ", ":Ċ", ".Ċ")


def find_pre_tokenizer(model: str, name: str, vocabulary: Container[str]) -> PreTokenizer:
    if name in ("", "default"):
        name = next((name for token, name in _TELLTALES.items() if token in vocabulary), "gpt-2")
        if name == "gpt-2" and any(token in vocabulary for token in _NOT_FROM_GPT2):
            raise StartupError(
                f"{model} names no pre-tokenizer, and its vocabulary shows none that is known, so text would be cut "
                "into the wrong tokens; convert it again with a current llama.cpp, or use the model's safetensors"
            )
        log.warning("%s names no pre-tokenizer, so %s is assumed; a newer conversion would name it", model, name)
    if name not in PRE_TOKENIZERS:
        raise StartupError(
            f"the pre-tokenizer {name[:80]!r} of {model} is not supported; supported: {', '.join(PRE_TOKENIZERS)}"
        )
    return PRE_TOKENIZERS[name]
