"""Text to tokens."""

import json
from collections.abc import Callable, Container
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

import tokenizers

from foretype.model.checkpoint import Checkpoint
from foretype.model.families import with_text_config
from foretype.text.vocabulary import Vocabulary

_WORD_CHARACTERS = 64
_NEVER_CHOSEN_SCORE = -1e6  # for a piece of a Unigram model

_Result = TypeVar("_Result")
_characters_left: ContextVar[int | None] = ContextVar("characters_left", default=None)


class TooMuchText(Exception):
    """The work needs more text tokenized than `within_allowance` gave it."""


def within_allowance(characters: int, work: Callable[[], _Result]) -> _Result:
    """Runs `work`, but raises TooMuchText before it has tokenized more than so many characters on this thread."""
    outer = _characters_left.set(characters)
    try:
        return work()
    finally:
        _characters_left.reset(outer)


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        spec = checkpoint.read_json("tokenizer.json")
        self.vocabulary = Vocabulary(checkpoint, spec)
        self._with_markers = load_tokenizer(spec)
        # A file may store a marker as an ordinary piece, which a prompt could then not spell.
        added = {token["content"] for token in spec["added_tokens"]}
        self._with_markers.add_special_tokens([marker for marker in self.vocabulary.control if marker not in added])
        normalizer_strips = "Strip" in str(spec.get("normalizer"))
        self.strips_spaces = normalizer_strips or any(token["rstrip"] for token in spec["added_tokens"])
        self._literal = self._make_literal(spec)
        self.settings = checkpoint.read_json("tokenizer_config.json", required=False)

        configs = [checkpoint.read_json(name, required=False) for name in ("config.json", "generation_config.json")]
        configs[0] = with_text_config(configs[0])
        self.end_tokens = self._named_ids("eos", configs)
        self.bos: int | None = next(iter(self._named_ids("bos", configs)), None)
        probe = self._with_markers.encode("a")
        self.opening: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]  # what starts every document
        if not self.opening and self.settings.get("add_bos_token") and self.bos is not None:
            self.opening = [self.bos]
        self.implies_space = self.vocabulary.spell(probe.ids).startswith(b" ")

    @cached_property
    def id_count(self) -> int:
        return int(max(self._with_markers.get_vocab().values())) + 1

    @property
    def exceeds_model(self) -> bool:
        """Whether it has tokens that the model has no embeddings for."""
        return self.id_count > len(self.vocabulary.pieces)

    def encode(self, text: str, markers: bool, offsets: bool = True) -> tokenizers.Encoding:
        """With `markers`, the text is a whole prompt, in which control tokens count. Without, it is a literal
        part of one: markers stay text, and no space is implied before it. Without `offsets`, only the ids are valid."""
        if (left := _characters_left.get()) is not None:
            if len(text) > left:
                raise TooMuchText
            _characters_left.set(left - len(text))
        tokenizer = self._with_markers if markers else self._literal
        encoding: tokenizers.Encoding
        if len(text) <= _WORD_CHARACTERS:
            encoding = tokenizer.encode(text, add_special_tokens=False)
        else:  # these two release the GIL, which costs more than a word does
            encode = tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast
            encoding = encode([text], add_special_tokens=False)[0]
        return encoding

    def literal_json(self) -> str:
        """For another process, the tokenizer of `encode` without markers. It must set `encode_special_tokens`."""
        spec = json.loads(self._literal.to_str())
        known = [token for token in spec["added_tokens"] if token["id"] < len(self.vocabulary.pieces)]
        return json.dumps(spec | {"added_tokens": known})  # the model has no embeddings for the others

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

    def _make_literal(self, spec: dict[str, Any]) -> tokenizers.Tokenizer:
        # A second tokenizer, because encode_special_tokens is state and requests are encoded on several threads.
        for token in spec["added_tokens"]:
            token["special"] = token["content"] in self.vocabulary.control
        for stage in ("normalizer", "pre_tokenizer"):
            _imply_no_space(spec.get(stage))
        if (model := _unable_to_build(spec["model"], self.vocabulary.control)) != spec["model"]:
            tokenizer = load_tokenizer(spec | {"model": model})
        else:
            # The model is nearly all of a tokenizer's memory, so the two share it. Loading looks up the ids of added
            # tokens in the model, so the one that stands in until then must have those.
            ids = {token["content"]: self._with_markers.token_to_id(token["content"]) for token in spec["added_tokens"]}
            tokenizer = load_tokenizer(spec | {"model": {"type": "BPE", "vocab": ids, "merges": []}})
            tokenizer.model = self._with_markers.model
        tokenizer.encode_special_tokens = True
        return tokenizer


def load_tokenizer(spec: dict[str, Any]) -> tokenizers.Tokenizer:
    tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(
        json.dumps(spec | {"truncation": None, "padding": None})
    )
    return tokenizer


def _unable_to_build(model: dict[str, Any], markers: Container[str]) -> dict[str, Any]:
    """CodeLlama's markers are also ordinary pieces, which its merges would put together from a user's text."""
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        merges = [merge for merge, pair in zip(model["merges"], pairs, strict=True) if "".join(pair) not in markers]
        return model | {"merges": merges}
    if model.get("type") == "Unigram":
        scores = [[piece, _NEVER_CHOSEN_SCORE if piece in markers else score] for piece, score in model["vocab"]]
        return model | {"vocab": scores}
    return model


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
