"""A stream's workspace, its counts and its mixture, with no model."""

import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretype.client.document_state import DocumentState
from foretype.protocol.errors import RequestError
from foretype.text.infill import ContextFile
from foretype.text.workspace_limits import MAX_CHARACTERS, MAX_FILE_CHARACTERS, MAX_FILES
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.rpc.edited_document import EditedDocument
from foretype_gateway.rpc.translate import parse_message
from foretype_gateway.workspace.counts import Query, Source, Workspace, find_places
from foretype_gateway.workspace.evidence import ModelPiece
from foretype_gateway.workspace.files import IndexedFile
from foretype_gateway.workspace.mixture import Mixture
from foretype_gateway.workspace.recent_edits import EditKind

UTIL = "def frobnicate_widget(size, count):\n    return size * count\n"


class Stream:
    """A client's state and the gateway's, with serialized messages between them."""

    def __init__(self, text="", path="main.py", unit="code-points"):
        self.client, self.server = DocumentState(text, unit, None, None, {"path": path}), None
        self.bytes_sent = 0

    def sync(self):
        for message in self.client.messages(None):
            self.deliver(message)

    def deliver(self, message):
        self.bytes_sent += message.ByteSize()
        raw = parse_message(message.SerializeToString(), pb.EditRequest)
        if raw.HasField("open"):
            self.server = EditedDocument(raw.open, self.server)
        else:
            self.server.apply(raw.change)

    def type(self, text):
        for character in text:
            self.client.edit(self.client.document.length, 0, character)
            self.sync()

    def request(self, cursor=None):
        self.sync()
        return self.server.request_at(self.client.document.length if cursor is None else cursor, True)[0]

    def files(self):
        return [(file.path, file.text.decode()) for file in self.request().stream_workspace.files]

    def reconnect(self):
        self.server = None
        self.client.start_over()


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(["a", "ab", "é", ".", " ", "\n"]), max_size=30).map("".join),
    st.text("abé.", min_size=1, max_size=2),
)
def test_every_place_matches_and_a_few_places_are_all_found(text, typed):
    last = re.findall(r"\w+|\.", typed)[-1]
    pattern = (r"(?<!\w)" if last != "." else "") + f"(?={re.escape(last)}.)"
    expected = {len(text[: match.start()].encode() + last.encode()) for match in re.finditer(pattern, text, re.DOTALL)}
    places = find_places(Workspace(text.encode(), text.encode()), Query(typed.encode()))
    for source in (Source.ABOVE, Source.BELOW):
        found = {place.at for place in places if place.source is source}
        assert found == expected if len(expected) <= 6 else found <= expected and len(found) >= 6


def test_a_long_match_is_found_behind_many_nearer_short_ones():
    above = b"  total = items.length;\n" + 100 * b"other.width;\n" + b"total = items."
    [best] = [place for place in find_places(Workspace(above, b""), Query(above)) if place.is_whole_line]
    assert best.text[best.at :].startswith(b"length") and best.level == 2


def test_a_rare_word_is_found_in_the_oldest_of_many_files():
    files = [IndexedFile.of(f"{n}.py", f"value_{n} = 1\n" * 800) for n in range(200)] + [
        IndexedFile.of("util.py", UTIL)
    ]
    assert Mixture(Workspace(b"x = frob", b"", files)).choose(None).text == b"nicate_widget"


def test_counts_beat_an_unsure_model_and_agreement_raises_the_confidence():
    def choose(text, probability, files):
        return Mixture(Workspace(b"x = frob", b"", files)).choose(
            ModelPiece(text, math.log(probability), 0, typed_logprob=-13)
        )

    util = [IndexedFile.of("util.py", UTIL)]
    assert choose(b"2", 0.05, util).text == b"nicate_widget"
    assert choose(b"2", 0.05, []).text == choose(b"2", 0.99, util).text == b"2"
    assert choose(b"nic", 0.4, util).probability > choose(b"nic", 0.4, []).probability


@settings(max_examples=200)
@given(st.data())
def test_a_reopened_stream_has_the_same_files_as_the_one_that_was_lost(data):
    stream, paths, texts = Stream(), st.sampled_from(["main.py", "a.py", "b.py", "é.py"]), st.text("ab\n", max_size=5)
    expected, in_use = {}, "main.py"
    for _ in range(data.draw(st.integers(1, 10))):
        path, text = data.draw(paths), data.draw(texts)
        match data.draw(st.sampled_from(["set", "remove", "switch", "edit", "sync"])):
            case "set":
                expected[path] = text
                stream.client.set_files({path: text})
            case "remove":
                expected[path] = None
                stream.client.set_files({path: None})
            case "switch":
                if path != in_use:
                    expected[in_use], in_use = stream.client.document.text, path
                stream.client.switch_to(text, {"path": path})
            case "edit":
                stream.client.edit(0, 0, text)
            case "sync":
                stream.sync()
    others = {path: text for path, text in expected.items() if text is not None and path != in_use}
    assert dict(stream.files()) == others
    stream.reconnect()
    assert dict(stream.files()) == others


def test_neither_a_keystroke_nor_a_switch_sends_the_other_files_again():
    stream = Stream("# padding\n" * 1000)
    stream.client.set_files({"util.py": UTIL * 100})
    stream.sync()
    [indexed], sent = stream.request().stream_workspace.files, stream.bytes_sent
    stream.type("x")
    stream.client.switch_to("", {"path": "new.py"})
    files = stream.request().stream_workspace.files
    assert [file.path for file in files] == ["main.py", "util.py"] and files[1] is indexed
    assert stream.bytes_sent - sent < 300


@pytest.mark.parametrize(("count", "length"), [(2 * MAX_FILES, 10), (20, MAX_FILE_CHARACTERS + 5)])
def test_beyond_the_limits_the_latest_files_stay(count, length):
    stream, kept = Stream(), min(length, MAX_FILE_CHARACTERS)
    stream.sync()
    for number in range(count):  # without the Python client, which would keep to the limits itself
        files = [pb.ContextFile(path=str(number), text="a" * length)]
        stream.deliver(pb.EditRequest(change=pb.Change(version=stream.server.version + 1, files=files)))
    stream.client.version = stream.server.version
    latest = range(count - 1, count - 1 - min(MAX_FILES, MAX_CHARACTERS // kept), -1)
    assert stream.files() == [(str(number), "a" * kept) for number in latest]
    assert len(latest) * kept < stream.server.size_bytes


@pytest.mark.parametrize(
    ("files", "cause"), [([pb.ContextFile(text="a")], "path"), ([pb.ContextFile(path="a")] * 257, "number of files")]
)
def test_bad_files_are_refused(files, cause):
    stream = Stream()
    stream.sync()
    with pytest.raises(RequestError, match=cause):
        stream.deliver(pb.EditRequest(change=pb.Change(version=2, files=files)))


@pytest.mark.parametrize("unit", ["code-points", "utf-16", "utf-8"])
def test_recent_edits_keep_lines_as_they_were_left_and_before_a_deletion(unit):
    stream = Stream("😀\r\n", unit=unit)
    stream.sync()
    stream.type("é = 1\nsecond")
    for _ in range(3):
        stream.client.edit(stream.client.document.length - 1, 1, "")
    seen = stream.request().stream_workspace
    assert (seen.written, seen.deleted) == ("é = 1\n".encode(), b"second\n")
    assert seen.last_edit == (EditKind.DELETED, 10)
    assert stream.request(0).stream_workspace.last_edit is None
    stream.client.edit(0, stream.client.document.length_of("😀\r"), "")
    assert stream.request().stream_workspace.deleted == "second\n😀\n".encode()


def test_a_word_that_was_renamed_is_offered_where_the_old_one_is_replaced_again():
    stream = Stream("def calc(a):\nb = calc(1) + x\n")
    stream.sync()
    stream.client.edit(4, 4, "total")
    stream.client.edit(18, 4, "")
    assert Mixture(stream.request(18).stream_workspace).choose(None).text == b"total"
    stream.client.edit(18, 0, "to")
    assert [stream.request(cursor).stream_workspace.rest_of_new_name for cursor in (20, 19, 0)] == [b"tal", b"", b""]
    stream.client.edit(20, 0, "p")
    assert not stream.request(21).stream_workspace.rest_of_new_name


@pytest.mark.parametrize("how", ["switch_to", "set_options"])
@pytest.mark.parametrize(("path", "line"), [(".env", "COLOUR=hunter2"), ("a.py", 'password = "hunter2"')])
def test_a_secret_that_was_typed_does_not_follow_to_the_next_file(path, line, how):
    stream = Stream(path=path)
    stream.sync()
    stream.type(line + "\n")
    assert b"hunter2" in stream.request().stream_workspace.written
    if how == "switch_to":
        stream.client.switch_to("", {"path": "b.py"})
    else:
        stream.client.set_text("")
        stream.client.set_options({"path": "b.py"})
    assert "hunter2" not in repr(stream.request())


def test_definitions_in_use_are_chosen_and_held_until_there_has_been_time_to_spare():
    own = "class Far(Base):\n" + "    filler = 1\n" * 400 + "def near():\n    frobnicate_widget(Far(), near)\n"
    stream = Stream(own)
    stream.client.set_files({"util.py": UTIL + "def unused():\n", "later.ts": "export async function load(a) {\n"})
    first = (
        ContextFile("util.py", "def frobnicate_widget(size, count):\n"),
        ContextFile("main.py", "class Far(Base):\n"),
    )
    assert stream.request().inputs[0].definitions == first
    stream.type("load(")
    for _ in range(100):
        assert stream.request().inputs[0].definitions == first
        stream.server.note_served_in_time()
    [infill] = stream.request().inputs
    assert infill.definitions == (*first, ContextFile("later.ts", "export async function load(a) {\n"))
    assert infill.earlier_definitions == first
    stream.client.set_files({"util.py": None})
    assert "size, count" not in repr(stream.request())
