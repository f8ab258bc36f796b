"""Fill-in-the-middle prompts.

The current line goes last, after the middle marker. Typing then only changes the prompt's end, which keeps the cache
and lets healing work. A Cut may put some of the lines above it there too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from foretype.text.anchors import Cut
from foretype.text.chunks import ChunkedEncoder
from foretype.text.families import FimFamily
from foretype.text.fitting import Fitter
from foretype.text.prompt import Prompt, finish_prompt
from foretype.text.tokenizer import Tokenizer

_REPOSITORY_NAME = "project"
_TRIM_STEPS = 8  # input is trimmed by eighths of the budget, so that most keystrokes leave its start alone

_Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class ContextFile:
    path: str
    text: str


@dataclass(frozen=True)
class Preamble:
    """What a client that lays out its own prompts put before the first marker. Control tokens in it count as such."""

    opening: str = ""  # such as the repository's name
    files: Sequence[str] = ()  # each with its own marker
    label: str = ""  # names the edited file


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str = ""
    files: Sequence[ContextFile] = ()  # the most useful last
    path: str = ""
    preamble: Preamble | None = None  # in place of files and path
    split: int | None = None  # where the client itself went on after the middle marker, in the model's text


@dataclass
class _Parts:
    """The tokens of everything that may be trimmed."""

    opening: list[int]
    files: list[list[int]]
    label: list[int]
    above: list[int]
    below: list[int]
    middle: list[int]


class InfillLayout:
    def __init__(self, tokenizer: Tokenizer, chunks: ChunkedEncoder, family: FimFamily | None) -> None:
        self._tokenizer, self._chunks = tokenizer, chunks
        self._family = family
        self._control = tokenizer.vocabulary.control
        self.end_tokens = [self._control[name] for name in family.markers if name in self._control] if family else []
        self._opening = tokenizer.opening
        if family and family.starts_with_bos and not self._opening and tokenizer.bos is not None:
            self._opening = [tokenizer.bos]

    def prompt(self, infill: Infill, budget: int, heal: bool, tenant: str, cut: Cut | None = None) -> Prompt:
        """At most `budget` tokens, where the markers leave room. The text around the cursor stays text."""
        family, prefix, suffix = self._family, infill.prefix, infill.suffix
        encode = partial(self._chunks.encode_settled, tenant=tenant, markers=False)
        fitter = Fitter(self._chunks, tenant, budget)
        cut = cut or Cut(0, 0, prefix.rfind("\n") + 1, len(suffix))
        kept = prefix[: cut.head] + prefix[cut.start :]
        fitter.leave_out(prefix, cut.head, cut.start)
        if family is None:
            text = fitter.end_of(" " * (self._tokenizer.implies_space and bool(kept)) + kept)
            tokens, last = self._chunks.encode(text, tenant, markers=False)
            excess = min(_excess(len(self._opening) + len(tokens), budget), len(tokens))
            tokens = self._opening + tokens[excess:]
            prompt = finish_prompt(self._tokenizer, tokens, last if heal and len(tokens) > 1 else None)
            return replace(prompt, omitted=fitter.omitted + excess)

        split = (cut.split if infill.split is None else infill.split) if family.middle else 0
        split = max(split - (cut.start - cut.head), min(split, cut.head))  # as a place in `kept`
        middle, last = self._chunks.encode(fitter.end_of(kept[split:]), tenant, markers=False)
        above = encode(fitter.end_of(" " * family.space_before_prefix + kept[:split]))
        below = encode(fitter.start_of(suffix[: cut.end]))
        fitter.leave_out(suffix, cut.end, len(suffix))
        if preamble := infill.preamble:
            opening, label = (
                self._chunks.encode_settled(fitter.start_of(text, markers=True), tenant, markers=True)
                for text in (preamble.opening, preamble.label)
            )
            files = fitter.last_files(preamble.files, markers=True)
        else:
            infill = replace(infill, path=fitter.end_of(infill.path))
            texts = [f"{file.path}\n{file.text}".removesuffix("\n") + "\n" for file in infill.files]
            start, end = self._marker(family.file_start), self._marker(family.file_end)
            opening, files, label = [], [start + body + end for body in fitter.last_files(texts, markers=False)], []

        parts = _Parts(opening, files, label, above, below, middle)
        tokens = self._assemble(encode, family, infill, parts)
        if excess := _excess(len(tokens), budget):
            _trim(parts, excess, budget)
            whole, tokens = len(tokens), self._assemble(encode, family, infill, parts)
            fitter.omitted += whole - len(tokens)
        prompt = finish_prompt(self._tokenizer, tokens, last if heal and len(parts.middle) >= len(last) else None)
        return replace(prompt, omitted=fitter.omitted)

    def _assemble(self, encode: _Encode, family: FimFamily, infill: Infill, parts: _Parts) -> list[int]:
        start, above, below = list(self._opening), parts.above, parts.below
        # Sorted, so that the same files in another order are found in the cache.
        others = [token for file in sorted(parts.files) for token in file]
        if infill.preamble:
            start += parts.opening + others + parts.label
        elif file_start := self._marker(family.file_start):
            if others and (repository := self._marker(family.repository)):
                start += repository + encode(_REPOSITORY_NAME + ("" if family.path_in_prefix else "\n"))
            if others or infill.path or family.suffix_first:
                name = encode(f"{infill.path}\n")
                start += others + file_start + ([] if family.path_in_prefix else name)
                above = name + above if family.path_in_prefix else above
        elif self._marker(family.file_end):
            start += others
        else:
            above = others + above  # no marker parts files, so they pass for the top of this one
        before, after = self._marker(family.prefix) + above, self._marker(family.suffix) + below
        around = after + before if family.suffix_first else before + after
        return start + around + self._marker(family.middle) + parts.middle

    def _marker(self, name: str | None) -> list[int]:
        return [self._control[name]] if name is not None and name in self._control else []


def _trim(parts: _Parts, excess: int, budget: int) -> None:
    """What is farthest from the cursor goes first: other files, the suffix's end, then the prefix's start."""
    while parts.files and excess > 0:
        excess -= len(parts.files.pop(0))
    for preamble in (parts.opening, parts.label):
        if excess > 0:
            excess -= len(preamble)
            preamble.clear()
    if excess > 0:
        cut = min(excess, max(len(parts.below) - budget // 4, 0))
        parts.below, excess = parts.below[: len(parts.below) - cut], excess - cut
        parts.above, parts.middle = parts.above[excess:], parts.middle[max(excess - len(parts.above), 0) :]


def _excess(length: int, budget: int) -> int:
    step = max(budget // _TRIM_STEPS, 1)
    return max(-(-(length - budget) // step), 0) * step
