"""Fill-in-the-middle prompts.

The current line goes last, after the middle marker. Typing then only changes the prompt's end, which keeps the cache
and lets healing work. A Cut may put some of the lines above it there too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd

from foretype.text.chunks import ChunkedEncoder
from foretype.text.comments import comment_form
from foretype.text.families import FimFamily
from foretype.text.line_endings import normalize_newlines
from foretype.text.preamble import Block, Preamble, Section, preamble_for
from foretype.text.prompt import MAX_TAIL_TOKENS, Prompt, finish_prompt
from foretype.text.tokenizer import Tokenizer
from foretype.text.truncation import Truncator

_TRIM_STEPS = 8  # input is trimmed by eighths of the budget, so that most keystrokes leave its start alone

_Tokens = tuple[int, ...]
_Encode = Callable[[str], _Tokens]


@dataclass(frozen=True)
class ContextFile:
    path: str
    text: str


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str = ""
    files: Sequence[ContextFile] = ()  # the most useful last
    path: str = ""
    preamble: Preamble | None = None  # of a raw prompt. The model sees it in place of `files` and `path`.
    split: int | None = None  # the offset in the normalized prefix of the text that must follow the middle marker
    repository: str = ""
    language: str = ""  # says how a header is commented out, where the path does not
    may_be_raw: bool = False  # its client may send an empty suffix even with a prompt that it laid out itself
    # Lines from the gateway's workspace. Unlike `files`, a model without markers sees them too, as comments.
    definitions: Sequence[ContextFile] = ()
    earlier_definitions: Sequence[ContextFile] = ()  # not in its prompt. They may be served instead, while cached.

    def with_middle_lines(self, count: int) -> "Infill":
        """So many lines above the cursor's follow the middle marker with it."""
        if not count:
            return self
        lines = normalize_newlines(self.prefix).rsplit("\n", count + 1)
        return replace(self, split=len(lines[0]) + 1 if len(lines) > count + 1 else 0)


@dataclass(frozen=True)
class Cut:
    """The part of an Infill that the model sees: prefix[:head] + prefix[start:], and suffix[:end].

    The text from `split` on follows the middle marker. All four are offsets in the text with LF line endings.
    """

    head: int
    start: int
    split: int
    end: int


@dataclass
class _Parts:
    """The tokens of everything that may be trimmed."""

    opening: list[int]
    files: list[tuple[list[int], Block]]
    label: list[int]
    heading: list[int]
    above: Sequence[int]
    below: Sequence[int]
    middle: Sequence[int]


class InfillLayout:
    def __init__(self, tokenizer: Tokenizer, chunks: ChunkedEncoder, family: FimFamily | None) -> None:
        self._tokenizer = tokenizer
        self._chunks = chunks
        self._family = family
        self._control = tokenizer.vocabulary.control
        self.end_tokens = [self._control[name] for name in family.markers if name in self._control] if family else []
        self._opening = tokenizer.opening
        if family and family.starts_with_bos and not self._opening and tokenizer.bos is not None:
            self._opening = [tokenizer.bos]
        self._implies_space = bool(family and family.space_before_prefix and not tokenizer.vocabulary.is_byte_level)

    def prompt(self, infill: Infill, budget: int, heal: bool, scope: str, cut: Cut | None = None) -> Prompt:
        """At most `budget` tokens, where the markers leave room. Markers in the user's text stay text."""
        family = self._family
        prefix, suffix = infill.prefix, infill.suffix
        truncator = Truncator(self._chunks, scope, budget)
        cut = cut or Cut(0, 0, prefix.rfind("\n") + 1, len(suffix))
        kept = prefix[: cut.head] + prefix[cut.start :]
        truncator.leave_out(prefix, cut.head, cut.start)
        if family is None:
            return self._prefix_only_prompt(_as_comments(infill) + kept, truncator, budget, heal, scope)

        encode = truncator.tokens_of
        files = [(file.path, file.text) for file in (*infill.definitions, *infill.files)]
        preamble = infill.preamble or preamble_for(family, files, infill.path, infill.repository, infill.language)
        if (short_heading := truncator.start_of_block(preamble.heading)) != preamble.heading:
            preamble = replace(preamble, heading=short_heading)
        heading = self._tokens(encode, preamble.heading)
        # One token can hold both the heading's line break and the indentation after it, so the two are tokenized as
        # one text. SentencePiece has no such token; there the prefix starts with a space, unless a heading takes that.
        lead = preamble.heading[-1].text if preamble.heading else ""
        if self._implies_space:
            lead = "" if heading else " "
        split = split_offset(infill, cut) if family.middle else len(kept)
        text = truncator.end_of(kept[:split])
        text = lead + text if text or heading else ""
        if family.middle:
            above = encode(text)
            middle, last = self._chunks.encode(truncator.end_of(kept[split:]), scope, markers=False)
        else:
            above = ()
            middle, last = self._chunks.encode(text, scope, markers=False)
        if heading and lead:
            count = len(encode(lead))
            heading[-count:] = (above or middle)[:count]
            above, middle = (above[count:], middle) if above else (above, middle[count:])

        parts = _Parts(
            opening=self._tokens(encode, truncator.start_of_block(preamble.opening)),
            files=[(self._tokens(encode, file), file) for file in truncator.last_blocks(preamble.files)],
            label=self._tokens(encode, truncator.start_of_block(preamble.label)),
            heading=heading,
            above=above,
            below=_encode_after(encode, family.before_suffix, truncator.start_of(suffix[: cut.end])),
            middle=middle,
        )
        truncator.leave_out(suffix, cut.end, len(suffix))
        tokens = self._assemble(encode, family, preamble, parts)
        untrimmed = len(tokens)
        # The implied space may take a token more once it is before another file, and then it is trimmed again.
        while (excess := _excess(len(tokens), budget)) and _trim(parts, excess, budget):
            tokens = self._assemble(encode, family, preamble, parts)
        tail = last.ids[-MAX_TAIL_TOKENS:]
        can_heal = heal and tokens[len(tokens) - len(tail) :] == tail
        omitted = truncator.omitted + untrimmed - len(tokens)
        return finish_prompt(self._tokenizer, tokens, last if can_heal else None, omitted)

    def _prefix_only_prompt(self, prefix: str, truncator: Truncator, budget: int, heal: bool, scope: str) -> Prompt:
        """For a model without fill-in-the-middle markers."""
        if prefix and self._tokenizer.implies_space:
            prefix = " " + prefix
        tokens, last = self._chunks.encode(truncator.end_of(prefix), scope, markers=False)
        excess = min(_excess(len(self._opening) + len(tokens), budget), len(tokens))
        tokens[:excess] = self._opening
        can_heal = heal and len(tokens) > 1
        return finish_prompt(self._tokenizer, tokens, last if can_heal else None, truncator.omitted + excess)

    def _assemble(self, encode: _Encode, family: FimFamily, preamble: Preamble, parts: _Parts) -> list[int]:
        # Sorted, so that the same files in another order are found in the cache.
        files = sorted(parts.files)
        outside, inside = ([], files) if preamble.files_in_prefix else (files, [])
        if parts.heading:
            inside.append((parts.heading, preamble.heading))
        if inside and self._implies_space:
            (marker, text), *rest = block = inside[0][1]
            inside[0] = self._tokens(encode, (Section(marker, " " + text), *rest)), block
        start = [self._opening, parts.opening, *(tokens for tokens, _ in outside), parts.label]
        before = [self._marker(family.prefix), *(tokens for tokens, _ in inside), parts.above]
        after = [self._marker(family.suffix), parts.below]
        around = after + before if family.suffix_first else before + after
        return reduce(iadd, [*start, *around, self._marker(family.middle), parts.middle], [])

    def _tokens(self, encode: _Encode, block: Block) -> list[int]:
        tokens: list[int] = []
        for marker, text in block:
            tokens += self._marker(marker)
            tokens += encode(text)
        return tokens

    def _marker(self, name: str | None) -> list[int]:
        return [self._control[name]] if name else []


def _as_comments(infill: Infill) -> str:
    if not infill.definitions:
        return ""
    form = comment_form(infill.path) or comment_form(infill.language) or "# {}"
    lines = [line for file in infill.definitions for line in file.text.splitlines()]
    return "".join([form.format(line) + "\n" for line in lines]) + "\n"


def _encode_after(encode: _Encode, before: str, text: str) -> _Tokens:
    """The tokens that `text` has after `before`, unless one token would hold some of each."""
    lead, tokens = encode(before), encode(before + text)
    return tokens[len(lead) :] if tokens[: len(lead)] == lead else encode(text)


def split_offset(infill: Infill, cut: Cut) -> int:
    """Where the middle begins in the prefix, once the text between `cut.head` and `cut.start` is left out."""
    split = cut.split if infill.split is None else infill.split
    left_out = cut.start - cut.head
    return max(split - left_out, min(split, cut.head))


def _trim(parts: _Parts, excess: int, budget: int) -> bool:
    """What is farthest from the cursor goes first: other files, the suffix's end, then the prefix's start.

    The names of the repository and the edited file stay, unless they are long. Returns whether anything went.
    """
    left = excess
    while parts.files and left > 0:
        left -= len(parts.files.pop(0)[0])
    for names in (parts.opening, parts.label, parts.heading):
        if left > 0 and len(names) > budget // _TRIM_STEPS:
            left -= len(names)
            names.clear()
    if left > 0:
        from_below = min(left, max(len(parts.below) - budget // 4, 0))
        from_above = min(left - from_below, len(parts.above))
        from_middle = min(left - from_below - from_above, len(parts.middle))
        parts.below = parts.below[: len(parts.below) - from_below]
        parts.above = parts.above[from_above:]
        parts.middle = parts.middle[from_middle:]
        left -= from_below + from_above + from_middle
    return left < excess


def _excess(length: int, budget: int) -> int:
    """The tokens beyond the budget, rounded up to a whole number of trimming steps."""
    step = max(budget // _TRIM_STEPS, 1)
    return math.ceil(max(length - budget, 0) / step) * step
