"""Plain tables for the terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 10_000


def console() -> Console:
    """It wraps no line, so that a name can be copied whole, and grep finds whole rows."""
    return Console(width=_UNLIMITED_WIDTH)


def new_table(*text_headings: str, numbers: tuple[str, ...] = (), title: str = "") -> Table:
    """The columns of `numbers` come last. A cell that does not fit is folded, as a shortened name is of no use."""
    table = Table(title=title, title_justify="left", title_style="bold", box=None, padding=(0, 1, 0, 0))
    for heading in text_headings:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right")
    table.columns[0].no_wrap = True
    return table


def add_row(table: Table, *cells: object) -> None:
    table.add_row(*(plain(str(cell)) for cell in cells))


def plain(text: str, style: str = "") -> Text:
    """A name is never read as markup, and its control characters never reach the terminal."""
    return Text("".join(each if each.isprintable() else repr(each)[1:-1] for each in text), style=style)
