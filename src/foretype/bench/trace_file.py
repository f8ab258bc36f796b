"""Reads a trace: a table with a row for each request, giving its time and its sizes in tokens."""

import csv
import math
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from foretype.errors import StartupError
from foretype.text.unicode import read_text_file

MOST_BYTES = 256 << 20
_MOST_TITLE_LINES = 20
_COLUMNS = {  # by their letters alone, in lower case
    "TIMESTAMP": ("timestamp", "time", "arrival", "arrivaltime", "arrivedat", "datetime"),
    "ContextTokens": ("contexttokens", "prompttokens", "inputtokens", "requesttokens", "inputlength"),
    "GeneratedTokens": ("generatedtokens", "completiontokens", "outputtokens", "responsetokens", "outputlength"),
}
_DATE = re.compile(r"(\d{1,4})([-/.])(\d{1,2})\2(\d{1,4})[T ,]+(\d{1,2})(:\d\d.*?) ?([AP]M)? ?(UTC|GMT)?")
_COUNT = re.compile(r"(\d{1,3}(?:[,. '\xa0\u202f]\d{3})+|\d+)(?:[.,]00?)?")
_EXPONENT = re.compile(r"\d(?:[.,]\d+)?[eE]\+?0?\d")


class Arrival(NamedTuple):
    at: float  # seconds from the first
    prompt_tokens: int
    output_tokens: int


def read_trace(path: Path) -> list[Arrival]:
    try:
        rows = _rows(read_text_file(path, MOST_BYTES))
        # 03/04/2023 may be either. A trace is short, so the reading that spans less time is the right one.
        readings, problems = [], []
        for day_first in (False, True):
            try:
                readings.append(sorted(_arrival(number, cells, day_first) for number, cells in rows))
            except ValueError as error:
                problems.append(error)
            if not any(re.match(r"\d\d?[-/.]\d\d?[-/.]", cells[0]) for _, cells in rows):
                break
        if not readings:
            raise problems[0]
    except (OSError, ValueError, csv.Error) as error:
        raise StartupError(f"cannot read the trace {path}: {getattr(error, 'strerror', None) or error}") from None
    arrivals = min(readings, key=lambda reading: reading[-1].at - reading[0].at)
    return [each._replace(at=round(each.at - arrivals[0].at, 6)) for each in arrivals]


def _rows(text: str) -> list[tuple[int, list[str]]]:
    """Each row's line number and its three cells."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;|"')]
    lines = [(number, line) for number, line in lines if not line.startswith("#")]
    # A title may stand above the heading, which is the early line that names the most columns.
    early = [(index, mark) for index in range(min(len(lines), _MOST_TITLE_LINES)) for mark in ",;\t|"]
    known = {spelling for spellings in _COLUMNS.values() for spelling in spellings}
    start, separator = max(early, key=lambda each: len(known & {*_names(lines[each[0]][1], each[1])}), default=(0, ","))
    lines = lines[start:]
    if len(lines) < 2:
        raise ValueError("it needs a heading row and at least one request")
    names = _names(lines[0][1], separator)
    body = csv.reader((line for _, line in lines[1:]), delimiter=separator, skipinitialspace=True)
    places = []
    for column, spellings in _COLUMNS.items():
        found = [index for index, name in enumerate(names) if name in spellings]
        if len(found) != 1:
            raise ValueError(f"it needs one {column} column, and has {len(found)}")
        places += found
    rows = []
    for (number, _), cells in zip(lines[1:], body, strict=False):
        if len(cells) <= max(places) or any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"line {number} has {len(cells)} cells, and the heading has {len(names)}")
        rows.append((number, [cells[place].strip() for place in places]))
    return rows


def _names(line: str, separator: str) -> list[str]:
    return [re.sub("[^a-z]", "", name.lower()) for name in next(csv.reader([line], delimiter=separator))]


def _arrival(number: int, cells: list[str], day_first: bool) -> Arrival:
    try:
        at = _seconds(cells[0], day_first)
    except ValueError:
        raise ValueError(
            f"line {number}: {cells[0][:40]!r} is not seconds, or a time like 2023-11-16 18:17:03"
        ) from None
    counts = []
    for cell in cells[1:]:
        spelled = f"{float(cell.replace(',', '.')):.0f}" if _EXPONENT.fullmatch(cell) else cell
        if not (count := _COUNT.fullmatch(spelled)):
            raise ValueError(f"line {number}: {cell[:40]!r} is not a number of tokens")
        counts.append(int(re.sub(r"\D", "", count[1])))
    return Arrival(at, *counts)


def _seconds(text: str, day_first: bool) -> float:
    if not (date := _DATE.fullmatch(text.upper())):
        seconds = float(text.replace(",", "."))
        if not math.isfinite(seconds):
            raise ValueError
        return seconds / 1000 if seconds > 1e11 else seconds  # milliseconds since 1970
    first, _, second, third, hour, rest, half, _ = date.groups()
    year, month, day = (
        (first, second, third) if len(first) == 4 else (third, *((second, first) if day_first else (first, second)))
    )
    hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour)
    moment = datetime.fromisoformat(f"{year.rjust(4, '_').replace('__', '20')}-{month:0>2}-{day:0>2}T{hours:02}{rest}")
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
