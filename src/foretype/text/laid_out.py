"""Takes apart a fill-in-the-middle prompt that the client laid out itself, so that it can go the way of any other."""

import re
from collections.abc import Sequence

from foretype.text.families import FimFamily
from foretype.text.infill import Infill, Preamble
from foretype.text.line_endings import to_model
from foretype.text.tokenizer import Tokenizer

# Next-edit models use the same markers to rewrite a region, which is no window around a cursor.
_NEXT_EDIT_SIGNS = ("<|user_cursor|>", "<|user_cursor_is_here|>", "<|editable_region_start|>", "<<<<<<< CURRENT")
_MOST_FILES = 256


class LayoutParser:
    def __init__(self, tokenizer: Tokenizer, family: FimFamily) -> None:
        self._family = family
        order = [family.suffix, family.prefix] if family.suffix_first else [family.prefix, family.suffix]
        self._order = [_bare(marker) for marker in (*order, family.middle) if marker]
        self._markers = re.compile("({})".format("|".join(map(re.escape, self._order))))
        self._any_control = re.compile("|".join(re.escape(_bare(name)) for name in tokenizer.vocabulary.control))
        # The layout puts this token first by itself.
        names = {token: name for name, token in tokenizer.vocabulary.control.items()}
        starts_with_bos = tokenizer.opening or family.starts_with_bos
        self._bos = names[tokenizer.bos] if starts_with_bos and tokenizer.bos in names else ""

    def parse(self, text: str) -> Infill | None:
        """None unless it has each of the model's markers once and in order, and no control token between them."""
        family, pieces = self._family, self._markers.split(text, len(self._order))
        if pieces[1::2] != self._order or any(sign in text for sign in _NEXT_EDIT_SIGNS):
            return None
        before, first, second, *after = pieces[::2]
        if any(self._any_control.search(part) for part in (first, second, *after)):
            return None
        if family.prefix.startswith("▁"):  # such a marker is written with a space before it, which is not text
            before, first, second = (part.removesuffix("▁").removesuffix(" ") for part in (before, first, second))
        prefix, suffix = (second, first) if family.suffix_first else (first, second)
        if family.space_before_prefix:
            if not prefix.startswith(" "):
                return None
            prefix = prefix[1:]
        preamble = self._preamble(to_model(before).removeprefix(self._bos))
        if len(preamble.files) > _MOST_FILES:
            return None
        middle = "".join(after)
        return Infill(prefix + middle, suffix, preamble=preamble, split=len(to_model(prefix)) if middle else None)

    def _preamble(self, text: str) -> Preamble:
        start, end = self._family.file_start, self._family.file_end
        if start and start in text:
            opening, *files, label = text.split(start, _MOST_FILES + 2)
            return Preamble(opening, [start + file for file in files], start + label)
        if end:
            *files, label = text.split(end, _MOST_FILES + 1)
            return Preamble("", [file + end for file in files], label)
        return Preamble(text)


def lay_out(family: FimFamily, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()) -> str:
    """As such a client does, for the benchmarks. `files` are (path, text)."""
    others = "".join(f"{family.file_start or ''}{path}\n{text}{family.file_end or ''}" for path, text in files)
    label = f"{family.file_start}\n" if files and family.file_start else ""
    hole, middle = (re.sub("^▁", " ", marker) for marker in (family.suffix, family.middle or ""))
    before, after = _bare(family.prefix) + " " * family.space_before_prefix + prefix, hole + suffix
    return others + label + (after + before if family.suffix_first else before + after) + middle


def _bare(marker: str) -> str:
    return marker.removeprefix("▁")
