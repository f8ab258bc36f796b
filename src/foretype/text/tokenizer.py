"""Text to tokens."""

import json
from collections.abc import Container
from functools import cached_property
from typing import Any

import tokenizers

from foretype.model.checkpoint import Checkpoint
from foretype.text.vocabulary import Vocabulary

_NEVER_CHOSEN_SCORE = -1e6  # for a piece of a Unigram model


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.vocabulary = Vocabulary(checkpoint)
        self._checkpoint = checkpoint
        spec = checkpoint.read_json("tokenizer.json")
        self._with_markers = _load(spec)
        normalizer_strips = "Strip" in str(spec.get("normalizer"))
        self.strips_spaces = normalizer_strips or any(token["rstrip"] for token in spec["added_tokens"])
        self.settings = checkpoint.read_json("tokenizer_config.json", required=False)

        configs = [checkpoint.read_json(name, required=False) for name in ("config.json", "generation_config.json")]
        self.end_tokens = self._named_ids("eos", configs)
        self.bos: int | None = next(iter(self._named_ids("bos", configs)), None)
        probe = self._with_markers.encode("a")
        self.opening: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]  # what starts every document
        if not self.opening and self.settings.get("add_bos_token") and self.bos is not None:
            self.opening = [self.bos]
        self.implies_space = self.vocabulary.spell(probe.ids).startswith(b" ")

    def encode(self, text: str, markers: bool) -> tokenizers.Encoding:
        """With `markers`, the text is a whole prompt, in which control tokens count. Without, it is a literal
        part of one: markers stay text, and no space is implied before it."""
        tokenizer = self._with_markers if markers else self._literal
        # encode_batch releases the GIL, and encode does not.
        encoding: tokenizers.Encoding = tokenizer.encode_batch([text], add_special_tokens=False)[0]
        return encoding

    def named_token(self, name: str) -> str:
        """The text of tokenizer_config.json's bos, eos, unk or pad token, or ""."""
        token = self.settings.get(f"{name}_token") or ""
        return str(token["content"] if isinstance(token, dict) else token)

    def _named_ids(self, name: str, configs: list[dict[str, Any]]) -> list[int]:
        found = [self.vocabulary.control.get(self.named_token(name))]
        for config in configs:
            given = config.get(f"{name}_token_id")
            found += given if isinstance(given, list) else [given]
        return [
            token for token in dict.fromkeys(found) if token is not None and 0 <= token < len(self.vocabulary.pieces)
        ]

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        # A second tokenizer, because encode_special_tokens is state and requests are encoded on several threads.
        spec = self._checkpoint.read_json("tokenizer.json")
        for token in spec["added_tokens"]:
            token["special"] = token["content"] in self.vocabulary.control
        for stage in ("normalizer", "pre_tokenizer"):
            _imply_no_space(spec.get(stage))
        _never_build(spec["model"], self.vocabulary.control)
        tokenizer = _load(spec)
        tokenizer.encode_special_tokens = True
        return tokenizer


def _load(spec: dict[str, Any]) -> tokenizers.Tokenizer:
    tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(
        json.dumps(spec | {"truncation": None, "padding": None})
    )
    return tokenizer


def _never_build(model: dict[str, Any], markers: Container[str]) -> None:
    """CodeLlama's markers are also ordinary pieces, which its merges would put together from a user's text."""
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            merge for merge, pair in zip(model["merges"], pairs, strict=True) if "".join(pair) not in markers
        ]
    elif model.get("type") == "Unigram":
        model["vocab"] = [
            [piece, _NEVER_CHOSEN_SCORE if piece in markers else score] for piece, score in model["vocab"]
        ]


def _imply_no_space(stage: Any) -> None:
    match stage:
        case {"type": "Sequence"}:
            for part in stage.get("normalizers") or stage.get("pretokenizers") or []:
                _imply_no_space(part)
        case {"type": "Prepend"}:
            stage.update(type="Sequence", normalizers=[])
        case {"type": "Metaspace"}:
            stage.pop("add_prefix_space", None)
            stage["prepend_scheme"] = "never"
        case {"type": "ByteLevel"}:
            stage["add_prefix_space"] = False
