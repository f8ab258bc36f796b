"""The language server's copy of an editor's text, and where it asks for several lines."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretype.client.document_state import DocumentState
from foretype.lsp.buffer import Buffer
from foretype.lsp.styles import starts_block
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.rpc.edited_document import EditedDocument
from foretype_gateway.rpc.translate import parse_message
from support.language_client import length_in

UNITS = {"utf-8": "utf-8", "utf-16": "utf-16", "utf-32": "code-points"}
# Python's own splitlines would also break at the last three.
PIECES = ["a", "if x:", "\t", "\n", "\r\n", "\r", "😀", "👩‍💻", "é", "漢", "\ufeff", "\f", "\x85", "\u2028"]
texts = st.lists(st.sampled_from(PIECES), max_size=20).map("".join)


@settings(max_examples=500)
@given(texts, st.sampled_from(list(UNITS)), st.booleans(), st.data())
def test_after_random_edits_in_each_encoding_the_gateways_document_equals_the_editors(text, encoding, only_lf, data):
    def place(offset):
        *above, line = re.split("\n" if only_lf else "\r\n|\r|\n", text[:offset])
        return len(above), length_in(encoding, line)

    text += "\n" * only_lf
    buffer, client = Buffer(text, UNITS[encoding], only_lf), DocumentState(text, UNITS[encoding], None, None, {})
    for _ in range(data.draw(st.integers(1, 12))):
        offsets = [at for at in range(len(text) + 1) if only_lf or text[max(at - 1, 0) : at + 1] != "\r\n" or not at]
        start, end, cursor = (data.draw(st.sampled_from(offsets)) for _ in range(3))
        assert buffer.position_of(place(cursor)) == length_in(encoding, text[:cursor])
        start, end = sorted([start, data.draw(st.sampled_from([start, end]))])
        inserted = data.draw(st.sampled_from(["", *PIECES]) | texts)
        client.edit(*buffer.replace(place(start), place(end), inserted))
        text = text[:start] + inserted + text[end:]
        for message in client.messages(None):
            raw = parse_message(message.SerializeToString(), pb.EditRequest)
            if raw.HasField("open"):
                gateway = EditedDocument(raw.open)
            else:
                gateway.apply(raw.change)
        assert gateway.document.text == buffer.document.text == text


def test_a_place_beyond_the_end_of_its_line_or_the_text_is_that_end():
    buffer = Buffer("a😀\r\nb\nc", "utf-16")
    assert [buffer.position_of(place) for place in [(0, 99), (1, 2), (2, 5), (3, 0), (9, 9)]] == [3, 6, 8, 8, 8]
    buffer.replace((2, 1), (3, 0), "\nd")
    assert buffer.document.text == "a😀\r\nb\nc\nd" and buffer.position_of((3, 0)) == 9


def test_a_file_of_crs_has_lines_in_any_editor():
    assert Buffer("a\rb\r", "utf-8", only_lf=True).position_of((1, 1)) == 3


@pytest.mark.parametrize(("start", "end"), [((0, 1), (0, 1)), ((1, 0), (0, 0))])
def test_an_impossible_edit_changes_nothing(start, end):
    buffer = Buffer("é\nb", "utf-8")
    with pytest.raises(ValueError, match="position"):
        buffer.replace(start, end, "x")
    assert buffer.document.text == "é\nb"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("def f():\n    ▮", True),
        ("def f():\r\n    ret▮\r\n\r\ndef g():", True),
        ("def f():\n▮", True),
        ("\tif (a) {\n\t\t▮\n\t}", True),
        ("function f()\n  ▮\nend", True),
        ("def f():\n    ▮\n\n    return 1", False),
        ("def f():\n    a = 1\n    ▮", False),
        ("def f():\n    g(▮)", False),
        ("def f():▮", False),
        ("todo\n▮", False),
        ("▮", False),
    ],
)
def test_a_block_starts_on_its_only_line(text, expected):
    assert starts_block(*text.split("▮")) is expected
