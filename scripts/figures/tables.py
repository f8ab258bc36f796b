"""Tables of figures, and their places in the docs."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from foretype.protocol.errors import StartupError

Table = list[list[str]]  # the first row is the header

_PLACE = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)


class Figures(Struct):
    """What one part has measured."""

    tables: dict[str, Table]  # by the names of their places
    headline: dict[str, dict[str, str]] = {}  # for the README: a measure, and each server's figure


def comparison(corner: str, rows: Mapping[str, Mapping[str, str]]) -> Table:
    """It has a column for each server that any row names."""
    servers = list(dict.fromkeys(server for cells in rows.values() for server in cells))
    body = [[label, *(cells.get(server, "not run") for server in servers)] for label, cells in rows.items()]
    return [[corner, *servers], *body]


def all_tables(parts: Iterable[Figures]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    headline: dict[str, dict[str, str]] = {}
    for part in parts:
        tables |= part.tables
        headline |= part.headline
    return tables | {"headline": comparison("Measure", headline)}


def markdown(table: Table) -> str:
    header, *body = table
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def fill(pages: Iterable[Path], tables: Mapping[str, Table]) -> None:
    """Writes nothing unless every table has a place and every place a table, so no figure of an earlier run stays."""
    texts = {page: page.read_text() for page in pages}
    places = {match[2] for text in texts.values() for match in _PLACE.finditer(text)}
    if unmatched := places ^ tables.keys():
        raise StartupError(f"the docs and the measurements do not both have: {', '.join(sorted(unmatched))}")
    for page, text in texts.items():
        page.write_text(_PLACE.sub(lambda match: f"{match[1]}\n{markdown(tables[match[2]])}\n{match[3]}", text))


def percent(share: float | None, digits: int = 0) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:.0f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f} s"


def rate(per_second: float) -> str:
    return f"{per_second:.{0 if per_second >= 100 else 1 if per_second >= 10 else 2}f}"
