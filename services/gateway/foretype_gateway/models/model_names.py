"""Tells which served model a name means, as the hub, Ollama and a GGUF file each write one model's name differently.

`ibm-granite/granite-3b-code-base-2k`, `granite-code:3b-base-q4_0` and `./granite-3b-code-base.Q4_0.gguf` are one model.
A name may leave things out, but it never matches a model that differs in something that it states.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from foretype.model.spec import split_hub_name

_QUANTIZATION = re.compile(r"[-_.:]((?:ud-)?(?:[it]?q\d(?:_(?:\d|[a-z]{1,3}))*|b?fp?(?:16|32)|mxfp4))(?=$|[-_.:])")
_SIZE = re.compile(r"(\d+x)?\d+(\.\d+)?[bm]")
_OLLAMA_HOST = re.compile(r"^((registry\.ollama\.ai|ollama\.com)/)?(library/)?")
_PACKAGING = {"hf", "gguf", "latest", ""}
_TUNINGS = {"base": "base", "instruct": "instruct", "it": "instruct", "chat": "instruct", "python": "python"}
_TAGS = {"code": "base", "text": "base"}  # in Ollama's tags only: elsewhere, `code` is a part of the family's name


@dataclass(frozen=True)
class ModelName:
    """Its parts, in lower case. Those that it does not state are empty."""

    place: str  # the owner, or the folder
    family: tuple[str, ...]  # the words before the size
    size: str
    tuning: str  # "base", "instruct" or "python"
    details: frozenset[str]  # the other words after the size, such as "v0.1" or "awq"
    quantization: str
    is_path: bool
    is_gguf: bool
    has_tag: bool
    is_alias: bool

    @classmethod
    def parse(cls, text: str, is_alias: bool = False) -> Self:
        text = _OLLAMA_HOST.sub("", text.strip().lower().rstrip("/"))
        is_path = text.startswith((".", "/", "~"))
        place, name = _place_and_name(text, is_path)
        is_gguf = "gguf" in name
        has_tag = ":" in name and not is_gguf
        name = name.removesuffix(".gguf")
        quantization = found[1].replace("fp", "f") if (found := _QUANTIZATION.search(name)) else ""
        name, _, tag = _QUANTIZATION.sub("", name).partition(":")
        words = _words(name) + [_TAGS.get(word, word) for word in _words(tag)]

        tuning = next((_TUNINGS[word] for word in words[1:] if word in _TUNINGS), "")
        words[1:] = [word for word in words[1:] if word not in _TUNINGS]
        at = next((index for index, word in enumerate(words) if _SIZE.fullmatch(word)), len(words))
        family, size, details = tuple(words[:at]), "".join(words[at : at + 1]), frozenset(words[at + 1 :])
        return cls(place, family, size, tuning, details, quantization, is_path, is_gguf, has_tag, is_alias)

    @property
    def is_in_full(self) -> bool:
        """A repository or a file, and not a short name for whichever copy is at hand."""
        return bool(self.place) and not self.has_tag


def closest(asked: ModelName, served: Iterable[tuple[ModelName, str]]) -> list[str]:
    """The models that `asked` may mean, of which it leaves out the least."""
    matches = [(gaps, model) for name, model in served if (gaps := _gaps(asked, name)) is not None]
    least = min((gaps for gaps, _ in matches), default=None)
    return list(dict.fromkeys(model for gaps, model in matches if gaps == least))


def _gaps(asked: ModelName, served: ModelName) -> tuple[bool, ...] | None:
    """Which parts only one of the two states, the weightiest first. None if they are not one model."""
    if not asked.family or _contradicts(asked, served):
        return None
    # Words are joined, as one writes `llama3.2` and another `Llama-3.2`. Granite has its `code` after the size.
    family, served_family = "".join(asked.family), "".join(served.family)
    details = asked.details | ({family.removeprefix(served_family)} - {""})
    is_same_family = family.startswith(served_family) and details <= served.details
    is_first_words = not asked.size and asked.family == served.family[: len(asked.family)]
    if not (is_same_family or is_first_words):
        return None
    lacks_size, lacks_details = asked.size != served.size, details != served.details
    lacks_tuning = asked.tuning != served.tuning
    if served.is_alias and (not is_same_family or lacks_size or lacks_details):
        return None
    if asked.is_in_full and (not is_same_family or lacks_details or served.tuning not in (asked.tuning, "", "base")):
        return None
    if not asked.size and served.size:  # a family alone does not say which of its sizes, however they are named
        return not is_same_family, True, bool(asked.tuning) and lacks_tuning
    is_other_copy = bool(asked.place) and (asked.place, asked.is_gguf) != (served.place, served.is_gguf)
    lacks_quantization = asked.quantization != served.quantization
    return not is_same_family, lacks_size, lacks_tuning, lacks_details, is_other_copy, lacks_quantization


def _contradicts(asked: ModelName, served: ModelName) -> bool:
    if asked.size and asked.size != served.size:
        return True
    if asked.tuning and asked.tuning != (served.tuning or "base"):
        return True
    # An Ollama tag's quantization is passed over, as plug-ins come with one filled in.
    if asked.place and asked.quantization and served.quantization not in ("", asked.quantization):
        return True
    if not asked.place or served.place in ("", asked.place):
        return False
    # A folder does not say whose model it holds, and a GGUF copy is usually published by someone else.
    return asked.is_path == served.is_path and (asked.is_path or asked.is_gguf == served.is_gguf)


def _place_and_name(text: str, is_path: bool) -> tuple[str, str]:
    if is_path or "/" not in text:
        folder, _, name = text.rpartition("/")
        return folder, name
    repository, wanted = split_hub_name(text)
    owner, _, name = repository.rpartition("/")
    if wanted.endswith(".gguf"):
        return owner, wanted.rpartition("/")[2]
    return owner, f"{name}:{wanted}" if wanted else name


def _words(text: str) -> list[str]:
    text = re.sub(r"(?<=coder)base\b", "-base", text)  # StarCoderBase is `starcoder` to Ollama
    return [word.removesuffix(".0") for word in re.split(r"[-_: ]", text) if word not in _PACKAGING]
