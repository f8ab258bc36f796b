"""Finds the first lines of the definitions whose names are in use near the cursor, and that the window lacks.

One pattern serves all languages that define with a keyword. A parser would need a grammar for each, and finished text.
"""

import re
from collections.abc import Iterable, Mapping

from foretype.text.infill import ContextFile

_LONGEST_LINE = 160
_NAMES_BEFORE, _NAMES_AFTER = 1500, 400  # characters around the cursor
_TELLING_LETTERS = 4  # of the word at the cursor, from which it stands for a name that begins so
_KEYWORD_AND_NAME = re.compile(rb"(?:def|fn|fun|func|function|class|struct|enum|trait|interface|type) (\w+)")
_MODIFIERS = re.compile(rb"[ \t]*(?:[\w()]+ ){0,3}")
_NAME = re.compile(r"\w+")

Definitions = Mapping[str, str]  # each one's first line, by its name


def definitions_in(text: bytes) -> dict[str, str]:
    found = {}
    for match in _KEYWORD_AND_NAME.finditer(text):
        earliest = max(match.start() - _LONGEST_LINE, 0)
        start = text.rfind(b"\n", earliest, match.start()) + 1 or earliest
        if _MODIFIERS.fullmatch(text, start, match.start()):
            line = text[start : start + 2 * _LONGEST_LINE].partition(b"\n")[0].strip()
            if len(line) <= _LONGEST_LINE:
                found[match[1].decode()] = line.decode(errors="ignore")
    return found


def choose_definitions(
    prefix: str, suffix: str, sources: Iterable[tuple[str, Definitions]], characters: int
) -> tuple[ContextFile, ...]:
    """`sources` are by path, the best first. The names that are nearest to the cursor get the room, and come last."""
    names = dict.fromkeys([*reversed(_NAME.findall(prefix[-_NAMES_BEFORE:])), *_NAME.findall(suffix[:_NAMES_AFTER])])
    half_typed = next(iter(names)) if _NAME.match(prefix[-1:]) else ""
    found: dict[str, tuple[str, str]] = {}
    for path, definitions in sources:
        for name in names.keys() & definitions.keys():
            found.setdefault(name, (path, definitions[name]))
        if len(half_typed) >= _TELLING_LETTERS and half_typed not in found:
            longer = next((line for name, line in definitions.items() if name.startswith(half_typed)), None)
            found |= {half_typed: (path, longer)} if longer else {}
    lines_by_path: dict[str, list[str]] = {}
    for path, line in (found[name] for name in names if name in found):
        if len(line) < characters and line not in prefix:
            lines_by_path.setdefault(path, []).insert(0, line + "\n")
            characters -= len(line) + 1
    return tuple(ContextFile(path, "".join(lines)) for path, lines in reversed(lines_by_path.items()))
