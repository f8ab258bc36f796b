"""Raw fill-in-the-middle prompts: strings into which the client has put the model's markers itself.

One that parses becomes an Infill, and is anchored and trimmed like any other. Markers that its files only mention stay
text, as they do in a request with a suffix.
"""

import re
from collections.abc import Sequence
from itertools import islice, pairwise

from foretype.text.alternatives import any_of
from foretype.text.comments import path_in_comments
from foretype.text.families import FimFamily
from foretype.text.infill import Infill
from foretype.text.line_endings import normalize_newlines
from foretype.text.mentions import Setting, is_mention, setting_of
from foretype.text.preamble import Block, Preamble, Section
from foretype.text.tokenizer import Tokenizer

# Next-edit models use the same markers to rewrite a region, so their prompts are not parsed.
_NEXT_EDIT_SIGNS = (
    "<|user_cursor_is_here|>",  # Zeta 1
    "<|editable_region_start|>",
    "<|user_cursor|>",  # Zeta 2
    "<<<<<<< CURRENT",
    "<|marker_1|>",  # Zeta 2.1
    "<|file_sep|>updated/",  # Sweep
)
_NEXT_EDIT_SIGN = any_of(_NEXT_EDIT_SIGNS)
_MOST_FILES = 256
_MOST_MARKERS = 1024  # that are looked at, of each kind
_LONGEST_PATH = 1024  # characters
_PATH = re.compile(rf"[^\n<]{{1,{_LONGEST_PATH}}}(?=\n|\Z)")

_Found = list[re.Match[str]]


class RawFimParser:
    def __init__(self, tokenizer: Tokenizer, family: FimFamily) -> None:
        self._family = family
        self._names = {_bare(name): name for name in tokenizer.vocabulary.control if _bare(name)}
        self._any_control = any_of(self._names)
        self._markers = any_of(map(_bare, family.required))
        headers = (family.repository, family.file_start, "<reponame>", "<|reponame|>", "<|filename|>")
        self._header_markers = tuple(marker for marker in headers if marker and marker in self._names)
        # InfillLayout adds the BOS token itself, so the client's is removed.
        names = {token: name for name, token in tokenizer.vocabulary.control.items()}
        starts_with_bos = tokenizer.opening or family.starts_with_bos
        self._bos = names[tokenizer.bos] if starts_with_bos and tokenizer.bos in names else ""

    def parse(self, text: str) -> Infill | None:
        """None unless it is clear which markers divide it into a prefix, a suffix and a middle."""
        family = self._family
        text = text.removeprefix("\ufeff").removeprefix(self._bos)
        found = _find(self._markers, text)
        if not found or is_next_edit(text):
            return None
        suffix_first = family.suffix_first
        # Continue starts with the prefix marker for every model, also for those that were never trained that way.
        if family.middle and found[0].start() == 0 and found[0][0] == family.prefix:
            suffix_first = False
        order = [family.suffix, family.prefix] if suffix_first else [family.prefix, family.suffix]
        if not (dividers := _dividers(found, [_bare(marker) for marker in (*order, family.middle) if marker])):
            return None
        before, first, second, *after = _between(text, dividers)
        middle = "".join(after)
        # Such as the end of a chat's turn: the answer does not go at the cursor.
        if (in_middle := _find(self._any_control, middle)) is None or not all(map(is_mention, in_middle)):
            return None
        if family.prefix.startswith("▁"):  # such a marker is written with a space before it, which is not text
            before, first, second = (part.removesuffix("▁").removesuffix(" ") for part in (before, first, second))
            first = first.removeprefix(" ")  # InfillLayout adds it
        prefix, suffix = (second, first) if suffix_first else (first, second)

        inside = prefix[: self._end_of_headers(prefix)]
        prefix = prefix[len(inside) :]
        if (preamble := self._preamble(before, inside)) is None or len(preamble.files) > _MOST_FILES:
            return None
        split = len(normalize_newlines(prefix)) if middle else None
        return Infill(prefix + middle, suffix, path=self._path(preamble, prefix), preamble=preamble, split=split)

    def _end_of_headers(self, prefix: str) -> int:
        """The first StarCoder has its file markers after the prefix marker. The last one's line starts the file."""
        starts, end = self._header_markers, 0
        if prefix.startswith(starts):
            for marker in _find(self._any_control, prefix) or []:
                line_end = prefix.find("\n", marker.end(), marker.end() + _LONGEST_PATH) + 1
                is_xml = "</" in prefix[marker.end() : line_end]
                if marker[0] in starts and line_end and not (is_xml or is_mention(marker)):
                    end = line_end
        return end

    def _preamble(self, before: str, inside: str) -> Preamble | None:
        if not (before or inside):
            return Preamble(files=[])
        outer, inner = self._sections(before), self._sections(inside)
        if outer is None or inner is None:
            return None
        if inner:
            opening, *files, heading = self._blocks(inner)
            return Preamble(outer, [opening, *files] if opening else files, (), heading, files_in_prefix=True)
        opening, *files, label = self._blocks(outer)
        return Preamble(opening, files, label)

    def _sections(self, text: str) -> Block | None:
        """Cuts it at each control token that is not a mention."""
        text = normalize_newlines(text)
        if (found := _find(self._any_control, text)) is None:
            return None
        markers = [marker for marker in found if not is_mention(marker)]
        names = ["", *(self._names[marker[0]] for marker in markers)]
        return tuple(section for section in map(Section, names, _between(text, markers)) if any(section))

    def _blocks(self, sections: Block) -> list[Block]:
        """What precedes the files, each file, and what starts the edited one."""
        start, end = self._family.file_start, self._family.file_end
        blocks: list[list[Section]] = [[], []] if end else [[]]
        for marker, text in sections:
            if marker == end:
                blocks[-1].append(Section(marker, ""))
                blocks.append([Section("", text)])
            elif marker == start:
                blocks.append([Section(marker, text)])
            else:
                blocks[-1].append(Section(marker, text))
        opening, *files, label = blocks if len(blocks) > 1 else [*blocks, []]
        return [tuple(opening), *map(self._as_file, files), tuple(label)]

    def _as_file(self, sections: list[Section]) -> Block:
        """A control token with lines of the file above and below it is part of its text."""
        first = next((at for at, section in enumerate(sections) if "\n" in section.text), len(sections))
        last = max((at for at, section in enumerate(sections) if "\n" in section.text), default=0)
        if first >= last:
            return tuple(sections)
        marker, text = sections[first]
        text += "".join(_bare(section.marker) + section.text for section in sections[first + 1 : last + 1])
        return (*sections[:first], Section(marker, text), *sections[last + 1 :])

    def _path(self, preamble: Preamble, prefix: str) -> str:
        """The edited file's, where the prompt names it."""
        family = self._family
        named = [text for marker, text in preamble.heading or preamble.label if marker == (family.file_start or "")]
        if named == [""] and family.path_in_prefix:
            named = [prefix]
        elif family.header_sign:
            named = f"\n{prefix}".rsplit(f"\n{family.header_sign} ", 1)[1:]
        path = _PATH.match(named[0] if named else path_in_comments(prefix))
        return path[0].strip() if path else ""


def is_next_edit(text: str) -> bool:
    signs = _find(_NEXT_EDIT_SIGN, text)
    return signs is None or any(setting_of(sign) is not Setting.QUOTED for sign in signs)


def format_raw_fim(family: FimFamily, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()) -> str:
    """Builds a raw prompt as a client would, for the benchmarks. `files` are (path, text)."""
    others = "".join(f"{family.file_start or ''}{path}\n{text}{family.file_end or ''}" for path, text in files)
    label = f"{family.file_start}\n" if files and family.file_start else ""
    space = " " if family.prefix.startswith("▁") else ""
    before = _bare(family.prefix) + space + prefix
    after = _as_typed(family.suffix) + suffix
    around = after + before if family.suffix_first else before + after
    return others + label + around + _as_typed(family.middle or "")


def _dividers(found: _Found, order: list[str]) -> _Found | None:
    """Of the markers that were found, the one of each kind that divides the prompt."""
    firsts = [marker for marker in found if marker[0] == order[0] and not is_mention(marker)]
    if not firsts or (len(firsts) > 1 and firsts[0].start() > 0):
        return None
    later = found[found.index(firsts[0]) + 1 :]
    lasts: _Found = []
    if len(order) > 2:
        lasts = [marker for marker in later if marker[0] == order[2]]
        if len(lasts) > 1:  # a prompt usually ends with it, whatever the suffix's last line looks like
            lasts = [marker for marker in lasts if marker.end() == len(marker.string) or not is_mention(marker)]
        if not lasts or (len(lasts) > 1 and lasts[-1].end() < len(lasts[-1].string)):
            return None
        later = later[: later.index(lasts[-1])]
    seconds = [marker for marker in later if marker[0] == order[1]]
    if len(seconds) > 1:
        if len(firsts) > 1 or len(lasts) > 1:  # several examples in one prompt
            return None
        least = min(map(setting_of, seconds))
        seconds = [marker for marker in seconds if setting_of(marker) is least]
    return [firsts[0], *seconds, *lasts[-1:]] if len(seconds) == 1 else None


def _find(pattern: re.Pattern[str], text: str) -> _Found | None:
    """None if there are too many."""
    found = list(islice(pattern.finditer(text), _MOST_MARKERS + 1))
    return found if len(found) <= _MOST_MARKERS else None


def _between(text: str, markers: _Found) -> list[str]:
    spans = [(0, 0), *(marker.span() for marker in markers), (len(text), 0)]
    return [text[start:end] for (_, start), (end, _) in pairwise(spans)]


def _as_typed(marker: str) -> str:
    return re.sub("^▁", " ", marker)


def _bare(marker: str) -> str:
    return marker.removeprefix("▁")
