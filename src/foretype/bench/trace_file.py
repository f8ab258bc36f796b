"""Reads a trace: a table with a row for each request, giving its time and its sizes in tokens."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from foretype.bench.trace_times import DateOrder, TimeUnit, read_times
from foretype.protocol.errors import StartupError
from foretype.text.unicode import read_text_file

MOST_BYTES = 256 << 20
_MOST_TITLE_LINES = 20
_COLUMNS = {  # by their letters alone, in lower case
    "TIMESTAMP": ("timestamp", "time", "arrival", "arrivaltime", "arrivedat", "datetime"),
    "ContextTokens": ("contexttokens", "prompttokens", "inputtokens", "requesttokens", "inputlength"),
    "GeneratedTokens": ("generatedtokens", "completiontokens", "outputtokens", "responsetokens", "outputlength"),
}
_COUNT = re.compile(r"(\d{1,3}(?:[,. '\xa0\u202f]\d{3})+|\d+)(?:[.,]00?)?")
_EXPONENT = re.compile(r"\d(?:[.,]\d+)?[eE]\+?0?\d")


class Arrival(NamedTuple):
    at: float  # seconds from the first
    prompt_tokens: int
    output_tokens: int


def read_trace(path: Path, unit: TimeUnit | None = None, order: DateOrder | None = None) -> list[Arrival]:
    try:
        rows = _rows(read_text_file(path, MOST_BYTES))
        times = read_times([(number, cells[0]) for number, cells in rows], unit, order)
        sizes = [[_count(number, cell) for cell in cells[1:]] for number, cells in rows]
    except (OSError, ValueError, csv.Error) as error:
        raise StartupError(f"cannot read the trace {path}: {getattr(error, 'strerror', None) or error}") from None
    return sorted(Arrival(at, *size) for at, size in zip(times, sizes, strict=True))


def _rows(text: str) -> list[tuple[int, list[str]]]:
    """Each row's line number and its three cells."""
    # A spreadsheet's #N/A is a mistake in a row, and no comment.
    lines = ["" if re.match(r"#(\s|#|$)", line) or not line.strip(" \t,;|") else line for line in text.split("\n")]
    # A title may stand above the heading, which is the early line that names the most columns.
    filled = [index for index, line in enumerate(lines) if line]
    early = [(index, mark) for index in filled[:_MOST_TITLE_LINES] for mark in ",;\t|"]
    known = {spelling for spellings in _COLUMNS.values() for spelling in spellings}
    start, separator = max(early, key=lambda each: len(known & {*_names(lines[each[0]], each[1])}), default=(0, ","))
    if not any(lines[start + 1 :]):
        raise ValueError("it needs a heading row and at least one request")
    names, places = _names(lines[start], separator), []
    for column, spellings in _COLUMNS.items():
        found = [index for index, name in enumerate(names) if name in spellings]
        if len(found) != 1:
            raise ValueError(f"it needs one {column} column, and has {len(found)}")
        places += found
    rows = []
    for number, cells in _records(lines, start + 1, separator):
        if len(cells) <= max(places) or any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"line {number} has {len(cells)} cells, and the heading has {len(names)}")
        rows.append((number, [cells[place].strip() for place in places]))
    if not rows:
        raise ValueError("it needs a heading row and at least one request")
    return rows


def _records(lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """A quoted cell may span lines, but a stray quote must not swallow the rows below it."""
    body = (line.rstrip(" ") + "\n" for line in lines[first:])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    number = first + 1
    try:
        for cells in reader:
            swallowed = lines[number : first + reader.line_num]
            if any(sum(cell.strip().isdecimal() for cell in line.split(separator)) >= 2 for line in swallowed):
                raise csv.Error
            if any(cell.strip() for cell in cells):
                yield number, cells
            number = first + reader.line_num + 1
    except csv.Error:
        raise ValueError(f"line {number} has a quote that is not closed at the end of its cell") from None


def _names(line: str, separator: str) -> list[str]:
    return [re.sub("[^a-z]", "", name.lower()) for name in next(csv.reader([line], delimiter=separator), [])]


def _count(number: int, cell: str) -> int:
    spelled = f"{float(cell.replace(',', '.')):.0f}" if _EXPONENT.fullmatch(cell) else cell
    if not (count := _COUNT.fullmatch(spelled)):
        raise ValueError(f"line {number}: {cell[:40]!r} is not a number of tokens")
    return int(re.sub(r"\D", "", count[1]))
