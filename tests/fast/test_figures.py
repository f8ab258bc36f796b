"""Writing measured tables into the docs."""

import pytest

from figures.tables import Figures, all_tables, fill
from foretype.protocol.errors import StartupError

PAGE = "Before\n<!-- figures: {} -->\n| Old |\n<!-- end of figures -->\nAfter\n"


def test_a_table_replaces_the_one_before_it_and_nothing_else(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGE.format("speed"))
    for _ in range(2):
        fill([page], {"speed": [["Server", "Rate"], [r"a\1", "2"]]})
    table = "\n| Server | Rate |\n| --- | --- |\n| a\\1 | 2 |\n\n"
    assert page.read_text() == PAGE.format("speed").replace("| Old |\n", table)


@pytest.mark.parametrize("measured", [["speed"], ["speed", "memory", "lists"]])
def test_no_page_changes_unless_places_and_tables_agree(tmp_path, measured):
    pages = {tmp_path / f"{name}.md": PAGE.format(name) for name in ("speed", "memory")}
    for page, text in pages.items():
        page.write_text(text)
    with pytest.raises(StartupError, match=r"do not both have: (memory|lists)$"):
        fill(pages, {name: [["New"]] for name in measured})
    assert {page: page.read_text() for page in pages} == pages


def test_the_headline_says_where_a_peer_was_not_run():
    parts = [Figures({}, {"Held": {"ours": "9", "theirs": "4"}}), Figures({}, {"Rate": {"ours": "2"}})]
    assert all_tables(parts)["headline"] == [
        ["Measure", "ours", "theirs"],
        ["Held", "9", "4"],
        ["Rate", "2", "not run"],
    ]
