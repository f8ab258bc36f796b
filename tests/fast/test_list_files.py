"""Files of phrases and of blocked words, as people save them."""

import os

import pytest

from foretype.text.blocked import MAX_FILE_BYTES, read_blocked
from foretype.text.list_file import ListFileError, read_entries

ENTRIES = [("red shoes", 1200), ("Café table, round", 35), ('27" monitor', 7)]
CLEAN = 'red shoes\t1200\nCafé table, round\t35\n27" monitor\t7\n'


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "list.txt").write_bytes(text.encode(encoding))
        return tmp_path / "list.txt"

    return write


def entries(path):
    return [(text, count) for _, text, count in read_entries(path, 1 << 20)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace("\n", "\t\n \n\t\n"),
        CLEAN.replace("é", "e\u0301").replace("red ", " red\u00a0 "),
        CLEAN.replace("1200", "1,200").replace("35", "35.0").replace("\t7", "\t7e0"),
        "Query\tSearch count\n" + CLEAN + "Total\t1242\n",
        "Searches in May\n\nquery\tcount\n" + CLEAN,
        "# Searches in May\n```\n" + CLEAN + "```\n",
        'red shoes,1200\n"Café table, round",35\n"27"" monitor",7\n',
        CLEAN.replace("\t", ";"),
    ],
)
def test_a_list_reads_the_same_however_it_is_saved(file, text):
    assert entries(file(text)) == ENTRIES


def test_what_only_looks_like_a_table_is_text(file):
    lines = ["Boeing, 747", '"Dune" poster', "#1 dad mug", "total"]
    assert entries(file("\n".join(lines))) == [(line, 1) for line in lines]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (CLEAN + "socks\tmany\n", "line 4 .* not a whole number"),
        (CLEAN + "socks\t-1\n", "line 4 .* not a whole number"),
        ("socks\tNaN\n", "line 1 .* not a whole number"),
        ("socks\t1.200\n", "ambiguous"),
        ("socks\t1\t2\n", "more than two columns"),
        ("\t1\n", "no entry"),
        ("Searches in May\n\n" + CLEAN, "line 1 .* title"),
        ('"red\nshoes"\t3\n', "line 1 .* quote"),
        ("red\0shoes\n", "control character"),
        ("x" * 5000, "line 1 .* one entry a line"),
    ],
)
def test_a_mistake_is_named_with_its_line(file, text, problem):
    with pytest.raises(ListFileError, match=problem):
        entries(file(text))


@pytest.mark.parametrize("encoding", ["utf-16", "windows-1252"])
def test_another_encoding_is_named(file, encoding):
    with pytest.raises(ListFileError, match="not in UTF-8"):
        entries(file(CLEAN, encoding))


def test_blocked_words_are_one_a_line_and_limited(file, tmp_path):
    assert read_blocked(file("Darn,\r\n\r\n kill  me \r\ndarn")).as_text == "darn\nkill me"
    assert not read_blocked(file("# none\n"))
    bad = {"darn, heck": "several words", "x" * 101: "limit is 100", "a\n" * 20_001: "20,000", "\n": "is empty"}
    for text, problem in bad.items():
        with pytest.raises(ListFileError, match=problem):
            read_blocked(file(text))
    os.truncate(file(""), MAX_FILE_BYTES + 1)
    with pytest.raises(ListFileError, match="the limit is 262,144"):
        read_blocked(tmp_path / "list.txt")
