"""Files as editors and spreadsheets save them."""

import pytest

from foretype.text.unicode import read_text_file

TEXT = "# l’équipe paie 5 €\nname = 'Zoë'\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        ("", "utf-8"),
        ("\ufeff", "utf-8"),
        ("\ufeff", "utf-16-le"),
        ("\ufeff", "utf-16-be"),
        ("", "windows-1252"),
        ("\ufeff", "utf-32-le"),
        ("\ufeff", "utf-32-be"),
    ],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, bom, encoding, line_end):
    path = tmp_path / "file"
    path.write_bytes((bom + TEXT).replace("\n", line_end).encode(encoding))
    assert read_text_file(path, 1000) == TEXT


def test_a_comment_in_another_code_page_leaves_the_rest_readable(tmp_path):
    path = tmp_path / "file"
    path.write_bytes("# 鍵。\nname = 'a'\n".encode("shift-jis"))
    assert read_text_file(path, 1000).endswith("\nname = 'a'\n")


@pytest.mark.parametrize(
    ("data", "cause"), [(b"x" * 1001, "larger than 1000 bytes"), (TEXT.encode("utf-16")[:-1], "truncated data")]
)
def test_a_file_that_cannot_be_read_whole_is_refused(tmp_path, data, cause):
    path = tmp_path / "file"
    path.write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read_text_file(path, 1000)
