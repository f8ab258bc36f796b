"""Reads a list with one entry a line, as an editor or a spreadsheet saves it. docs/phrases.md has the format."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from foretype.protocol.errors import StartupError

_LONGEST_LINE = 4096  # characters
_ROWS_LOOKED_AT = 100  # to find the separator, a title and a header
_LONGEST_TITLE = 5  # lines
_ENDS_IN_A_COUNT = re.compile(r'([,;|])\s*"?\d+"?\1*\s*\Z')
_IN_THOUSANDS = re.compile(r"\d{1,3}(?:[,'\s]\d{3})+")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")

_Line = tuple[int, str]  # with its number


class ListFileError(StartupError):
    def __init__(self, path: Path, problem: str, line: int = 0) -> None:
        super().__init__(path, problem, line)

    def __str__(self) -> str:
        path, problem, line = self.args
        return f"line {line} of {path} {problem}" if line else f"{path} {problem}"


def check_size(path: Path, limit_bytes: int) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise ListFileError(path, f"cannot be read: {error.strerror}") from None
    if not path.is_file():
        raise ListFileError(path, "is not a file")
    if size > limit_bytes:
        raise ListFileError(path, f"has {size:,} bytes, and the limit is {limit_bytes:,}")


def read_entries(path: Path, limit_bytes: int) -> Iterator[tuple[int, str, float]]:
    """Each one's line number, its text with single spaces, and its count, which is 1 if it has none."""
    check_size(path, limit_bytes)
    lines = _lines(path)
    head = list(islice(lines, _ROWS_LOOKED_AT))
    separator = _separator(head)
    total, is_first = 0.0, True
    for number, line in chain(_below_title(path, head, separator), lines):
        cells = _cells(path, number, line, separator) if '"' in line else line.split(separator)
        text = " ".join(cells[0].split())
        written = cells[1].strip() if len(cells) > 1 else ""
        if len(cells) > 2 and "".join(cells[2:]).strip():
            raise ListFileError(path, "has more than two columns; give an entry, and at most a tab and a count", number)
        if not text:
            if written:
                raise ListFileError(path, "has a count and no entry", number)
            continue
        if is_first:
            is_first = False
            if _is_heading(written):
                continue
        count = _count(path, number, written) if written else 1.0
        if not (text.isascii() and text.isprintable()):
            text = unicodedata.normalize("NFC", text)
            if _CONTROL.search(text):
                raise ListFileError(path, "has a control character; save it as plain text in UTF-8", number)
        if written and count == total and text.lower().rstrip(":") in ("total", "grand total", "sum"):
            continue
        total += count
        yield number, text, count


def _lines(path: Path) -> Iterator[_Line]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), start=1):
                if len(line) == _LONGEST_LINE:
                    raise ListFileError(path, f"has over {_LONGEST_LINE - 2} characters; give one entry a line", number)
                if not line.startswith(("# ", "#\n", "```", "sep=")):
                    yield number, line
    except UnicodeDecodeError:
        raise ListFileError(path, "is not in UTF-8; save it in that encoding") from None
    except OSError as error:
        raise ListFileError(path, f"cannot be read: {error.strerror}") from None


def _separator(head: list[_Line]) -> str:
    """A tab, unless there is none, and most lines end in another separator and a number."""
    lines = [line for _, line in head if line.strip(",;| \n")]
    if not any("\t" in line for line in lines):
        found = [match[1] for line in lines if (match := _ENDS_IN_A_COUNT.search(line))]
        for separator in ",;|":
            if 2 * found.count(separator) > max(len(lines), 2):
                return separator
    return "\t"


def _below_title(path: Path, head: list[_Line], separator: str) -> list[_Line]:
    """A few lines without counts, an empty one, and then a table. Only a header shows that those are no entries."""
    rows = [[cell for cell in line.split(separator) if cell.strip()] for _, line in head]
    first = next((index for index, row in enumerate(rows) if row), 0)
    if [] not in rows[first : first + _LONGEST_TITLE + 1]:
        return head
    gap = rows.index([], first)
    table = [row for row in rows[gap:] if row]
    has_counts_above = any(len(row) > 1 and row[-1].strip(' "\n').isdecimal() for row in rows[:gap])
    if has_counts_above or not table or any(len(row) < 2 for row in table):
        return head
    if _is_heading(table[0][1].strip(' "\n')):
        return head[gap:]
    raise ListFileError(path, "looks like a title; begin it with '# ', or give it a count", head[first][0])


def _cells(path: Path, number: int, line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, strict=True))
    except csv.Error:
        if line.count('"') % 2:
            raise ListFileError(path, "opens a quote that it does not close; give one entry a line", number) from None
        return line.split(separator)  # such as: "Dune" poster


def _is_heading(cell: str) -> bool:
    return re.sub("[ _]", "", cell).isalpha() and cell.lower() not in ("nan", "inf", "infinity", "na", "null")


def _count(path: Path, number: int, written: str) -> float:
    try:
        if written.isdecimal():
            count = float(written)
        elif re.fullmatch(r"\d{1,3}(?:\.\d{3})+", written):
            raise ListFileError(path, f"has the count {written}, whose point is ambiguous; leave it out", number)
        else:
            count = float(re.sub(r"\D", "", written) if _IN_THOUSANDS.fullmatch(written) else written)
    except ValueError:
        count = math.nan
    if not (0 <= count < 1e18 and count.is_integer()):
        raise ListFileError(path, "has a second column that is not a whole number; the count goes there", number)
    return count
