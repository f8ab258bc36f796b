"""The editing stream's document, its window, and the limits on open documents."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretype.client.document_state import DocumentState
from foretype.protocol.errors import RequestError
from foretype.text.blocks import Blocks
from foretype.text.document import MAX_DOCUMENT_LENGTH, Document
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.editors.document_window import WindowChooser
from foretype_gateway.rpc.documents import OpenDocuments
from foretype_gateway.rpc.edited_document import EditedDocument
from foretype_gateway.rpc.translate import parse_message

LENGTH_IN = {
    "code-points": len,
    "utf-16": lambda text: sum(2 if ord(each) > 0xFFFF else 1 for each in text),
    "utf-8": lambda text: len(text.encode()),
}
PIECES = ["a", "def f():", " ", "\n", "\r\n", "\r", "😀", "👩‍💻", "é", "e\u0301", "漢", "\ufeff", "\0"]
texts = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)
units = st.sampled_from(list(LENGTH_IN))
SOURCE = "".join(f"def function_{n}(x):\n    return x + {n * n}  # 😀\n\n" for n in range(600))


class Wire:
    """A client's state and a server's document, with serialized messages between them."""

    def __init__(self, text, unit, before=None, after=None):
        self.client = DocumentState(text, unit, before, after, {})
        self.server = None
        self.openings = 0

    def sync(self):
        for message in self.client.messages(None):
            self.deliver(message)

    def deliver(self, message):
        raw = parse_message(message.SerializeToString(), pb.EditRequest)
        if raw.HasField("open"):
            self.server = EditedDocument(raw.open, self.server)
            self.openings += 1
        else:
            self.server.apply(raw.change)


@settings(max_examples=300)
@given(texts, units, st.data())
def test_after_random_edits_the_servers_document_equals_the_clients(text, unit, data):
    length = LENGTH_IN[unit]
    wire = Wire(text, unit, before=data.draw(st.integers(1, 40)), after=data.draw(st.integers(0, 20)))
    for _ in range(data.draw(st.integers(1, 12))):
        start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
        inserted = data.draw(texts)
        edited = text[:start] + inserted + text[end:]
        if data.draw(st.booleans()):
            wire.client.edit(length(text[:start]), length(text[start:end]), inserted)
        else:
            wire.client.set_text(edited)
        text = edited
        if data.draw(st.booleans()):
            wire.sync()
            assert wire.server.document.text == text
    wire.sync()
    assert wire.server.document.text == wire.client.document.text == text

    cursor = data.draw(st.integers(0, len(text)))
    request, window = wire.server.request_at(length(text[:cursor]))
    [infill] = request.inputs
    assert text[:cursor].endswith(infill.prefix) and text[cursor:].startswith(infill.suffix)
    assert window.start == length(text[: cursor - len(infill.prefix)])
    assert window.end == length(text[: cursor + len(infill.suffix)])


def test_utf_16_edits_may_replace_half_of_an_emoji_as_a_diff_in_javascript_does():
    wire = Wire("a😀b", "utf-16")
    wire.sync()
    wire.client.edit(2, 1, "\ude01")
    wire.sync()
    assert wire.server.document.text == "a😁b"
    text_edit = b"\x08\x02\x10\x01\x1a\x03" + "\ude02".encode(errors="surrogatepass")  # as protobuf.js encodes it
    change = b"\x08\x03\x12" + bytes([len(text_edit)]) + text_edit
    wire.server.apply(parse_message(change, pb.Change))
    assert wire.server.document.text == "a😂b"


@pytest.mark.parametrize(
    ("unit", "change", "fault", "named"),
    [
        ("utf-16", {"version": 3}, "out_of_step", "version 3 does not follow 1"),
        ("utf-16", {"version": 1}, "out_of_step", "version 1 does not follow 1"),
        ("code-points", {"length": 4}, "out_of_step", "the server's is 3 in code-points"),
        ("utf-16", {"edits": [{"position": 3, "deleted": 2}]}, "out_of_step", "position 5 is outside"),
        ("utf-8", {"edits": [{"position": 2}]}, "out_of_step", "inside a character"),
        ("utf-8", {"edits": [{}] * 1025}, "invalid_request", "1024"),
        ("utf-8", {"edits": [{"text": "x" * MAX_DOCUMENT_LENGTH}]}, "too_large", "1000006"),
        ("utf-8", {"options": {"prompt": "x"}}, "invalid_request", "prompt"),
    ],
)
def test_a_bad_change_is_named(unit, change, fault, named):
    wire = Wire("a😀b", unit)
    wire.sync()
    with pytest.raises(RequestError, match=named) as failure:
        wire.deliver(pb.EditRequest(change={"version": 2} | change))
    assert failure.value.fault == fault


def test_a_client_sends_the_whole_text_in_place_of_too_many_edits():
    wire = Wire(SOURCE, "utf-8")
    for edits, openings in ((0, 1), (1000, 1), (1500, 2)):
        for _ in range(edits):
            wire.client.edit(0, 0, "x")
        wire.sync()
        assert wire.openings == openings and wire.server.document.text == wire.client.document.text


def test_the_start_stays_while_the_window_has_between_half_and_twice_its_size():
    document, chooser = Document(SOURCE, "code-points"), WindowChooser(1000, 300)
    first = chooser.choose(document, 10_000)
    assert 900 <= len(first.prefix) <= 1150 and first.prefix.startswith("def ")
    assert len(first.suffix) <= 300 and first.suffix.endswith("\n")
    assert {chooser.choose(document, first.start + size).start for size in range(500, 2001, 50)} == {first.start}

    chooser.choose(document, 20_000)
    document.replace(0, 0, "import os\n")
    assert chooser.choose(document, 10_010).start == first.start + 10
    assert chooser.choose(document, 1100).start == 0
    assert all(chooser.choose(document, first.start + 10 + size).start != first.start + 10 for size in (499, 2001))


def test_lines_that_are_typed_go_after_the_middle_marker():
    document, chooser = Document(SOURCE, "code-points"), WindowChooser()
    cursor = SOURCE.index("def function_300")
    first = chooser.choose(document, cursor)
    for number in (1, 2):
        document.replace(cursor, 0, "x = 1\n")
        cursor += 6
        window = chooser.choose(document, cursor)
        assert (window.start, window.suffix, window.middle_lines) == (first.start, first.suffix, number)


@pytest.mark.parametrize("unit", LENGTH_IN)
def test_crlf_a_bom_and_the_unit_change_no_window(unit):
    def as_saved(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    plain, saved = Document(SOURCE, "code-points"), Document(as_saved(SOURCE), unit)
    one, other, chance, cursor = WindowChooser(), WindowChooser(), random.Random(0), 0
    for _ in range(200):
        cursor = (cursor + chance.choice([1, 40, -300, 900, 7000])) % len(SOURCE)
        expected = one.choose(plain, cursor)
        window = other.choose(saved, LENGTH_IN[unit](as_saved(SOURCE[:cursor])))
        assert window.prefix.removeprefix("\ufeff").replace("\r\n", "\n") == expected.prefix
        assert window.suffix.replace("\r\n", "\n") == expected.suffix and window.middle_lines == expected.middle_lines


class Stream:
    closed_by = ""

    def close(self, error):
        self.closed_by = str(error)


@pytest.mark.parametrize(("limits", "named"), [((3, 1000), "--max-documents"), ((100, 35), "--document-memory-mb")])
def test_the_key_with_the_most_documents_loses_its_idlest(limits, named):
    documents = OpenDocuments(*limits)
    modest, first, second, newcomer = streams = [Stream() for _ in range(4)]
    for key, stream in ((b"a", modest), (b"b", first), (b"b", second), (b"b", first), (b"c", newcomer)):
        documents.note_use(key, stream, 10)
    assert [bool(stream.closed_by) for stream in streams] == [False, False, True, False] and named in second.closed_by
    assert (documents.count, documents.size_bytes) == (3, 30)


def test_a_large_document_makes_room_at_its_own_keys_cost():
    documents, modest, large = OpenDocuments(10, 100), Stream(), Stream()
    documents.note_use(b"a", modest, 10)
    documents.note_use(b"b", large, 95)
    assert not modest.closed_by and "--document-memory-mb" in large.closed_by and documents.size_bytes == 10


@pytest.mark.parametrize(
    "options",
    [
        {"model": "m" * 50_000},
        {"stop": ["s" * 1000] * 50},
        {"session": "s" * 25_000, "cache_salt": "s" * 25_000},
        {"context_files": [{}] * 256},
        {"logit_bias": dict.fromkeys(range(300), 1)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_option_counts_in_a_documents_size(options):
    opening = parse_message(pb.Open(text="x", options=options).SerializeToString(), pb.Open)
    assert EditedDocument(opening).size_bytes > 50_000


@given(st.binary(max_size=80), st.data())
def test_blocks_hold_what_a_bytearray_does_and_stay_few_and_small(data, draws):
    blocks, expected = Blocks(data, block_bytes=8), bytearray(data)
    for _ in range(10):
        start, end = sorted(draws.draw(st.integers(0, len(expected))) for _ in range(2))
        assert blocks.read(start, end) == expected[start:end]
        expected[start:end] = inserted = draws.draw(st.binary(max_size=30))
        blocks.replace(start, end, inserted)
        assert blocks.read(0, len(blocks)) == expected
        assert all(4 <= len(block) <= 8 for block in blocks._blocks[:-1]) and len(blocks._blocks[-1]) <= 8
