"""Recordings as people save them, made-up edits, and the plans that come of both."""

import gzip
import json
import random
from itertools import pairwise

import pytest

from foretype.bench.corpus import read_corpus
from foretype.bench.editing import Editing
from foretype.bench.invented_edits import invent_recording
from foretype.bench.plugins import PLUGINS, Layout
from foretype.bench.recordings import Moment, play, read_recording
from foretype.bench.results import summarize
from foretype.bench.runner import Outcome
from foretype.bench.sizing import most_editors
from foretype.bench.usefulness import saved_share, tally_blocks
from foretype.bench.workloads import Ask, Workloads
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.text.tokenizer import Tokenizer
from support import tokenizing

TXNS = [{"time": "2020", "patches": [[1, 0, "é🌶"]]}, {"patches": [[4, 0, "!"], [0, 1, ""]]}]
RECORDING = json.dumps({"startContent": "a\n", "endContent": "é🌶\n!", "txns": TXNS}, ensure_ascii=False, indent=1)


@pytest.fixture(scope="module")
def workloads(tiny):
    return Workloads(read_corpus(None, "*"), Tokenizer(Checkpoint(str(tiny))), "seed", Layout.SUFFIX)


@pytest.mark.parametrize("name", ["edits.json", "EDITS.JSON.GZ"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recording_means_the_same_however_it_was_saved(tmp_path, name, encoding):
    data = RECORDING.replace("\n", "\r\n").encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("GZ") else data)
    assert list(play(read_recording(tmp_path / name))) == [Moment("aé🌶\n", 3), Moment("é🌶\n!", 0)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(RECORDING.encode())[:-20], "ended before"),
        (RECORDING.encode(), "Not a gzipped file"),
        (gzip.compress(b"{}"), "txns"),
        (gzip.compress(b'{"txns": [{"patches": []}]}'), r"txns\[0\].patches"),
        (gzip.compress(b'{"txns": [{"patches": [[0, 0, "a"]]}, {"patches": [[1, 1, ""]]}]}'), r"txns\[1\] reaches"),
    ],
    ids=range(5),
)
def test_a_recordings_mistake_is_named(tmp_path, data, cause):
    (tmp_path / "edits.gz").write_bytes(data)
    with pytest.raises(StartupError, match=cause):
        read_recording(tmp_path / "edits.gz")


def test_made_up_edits_restore_the_file_and_have_a_programmers_mix():
    text = tokenizing.source("argparse")
    edits, moves, has_text_to_the_right = [], [], []
    for seed in range(5):  # the text differs between Python's versions, and one recording's mix varies too much with it
        recording = invent_recording(text, 2000, random.Random(seed))
        marks = [(m.text.count("\n", 0, m.cursor), m.text[m.cursor] != "\n", m.text == text) for m in play(recording)]
        lines, is_mid_line, is_restored = zip(*marks, strict=True)
        assert is_restored[-1] and not any(is_restored[:-1])
        edits += recording.edits
        moves += [abs(after - before) for before, after in pairwise(lines)]
        has_text_to_the_right += is_mid_line

    def share(cases):
        return sum(cases) / len(edits)

    assert 0.76 < share(len(edit.patches[0][2]) == 1 for edit in edits) < 0.86
    assert 0.08 < share(move > 0 for move in moves) < 0.13 and 0.025 < share(move > 5 for move in moves) < 0.055
    assert 0.3 < share(has_text_to_the_right) < 0.45


def test_each_editor_gets_its_own_stretch_and_what_was_typed_next(workloads, tmp_path):
    text = "".join(f"line {number:03}\n" for number in range(10))
    txns = [{"patches": [[at, 0, key]]} for at, key in enumerate(text)]
    (tmp_path / "edits.json").write_text(json.dumps({"txns": txns}))
    editing = Editing(workloads, PLUGINS["chars"], read_recording(tmp_path / "edits.json"), "0")
    plan = editing.waiting(2, 3)
    assert [[ask.prompt for ask in asks] for asks in plan.clients] == [
        [text[:end] for end in range(first, first + 3)] for first in (32, 62)
    ]
    assert [(ask.rest_of_line, ask.suffix) for ask in plan.clients[0]] == [("003", ""), ("03", ""), ("3", "")]
    with pytest.raises(StartupError, match="the recording has 90"):
        editing.waiting(2, 30)


@pytest.mark.parametrize(("plugin", "low", "high"), [("lines", 0.7, 1.2), ("minuet", 0.05, 0.25)])
def test_paced_editors_ask_as_often_as_their_plug_in_and_every_edit_is_counted(workloads, plugin, low, high):
    plan = Editing(workloads, PLUGINS[plugin], None, "0").paced(8, 200, 0.2)
    asks = [ask for asks in plan.clients for ask in asks]
    assert len(plan.warm_up) == len(plan.clients) == 8 and all(ask.at for ask in asks)
    assert low < len(asks) / 8 / 200 < high
    assert 0.7 < sum(1 + ask.edit.unasked_edits for ask in asks) / 8 / 200 < 1.2


def test_a_late_suggestion_saves_nothing(workloads):
    plan = Editing(workloads, PLUGINS["lines"], None, "0").paced(2, 100, 0.2)
    right = [Outcome(ask, 0, 0.1, 0.3, text=ask.edit.typed_next) for asks in plan.clients for ask in asks]
    assert saved_share(tally_blocks(plan, right, 0.2)) == 0 < saved_share(tally_blocks(plan, right, 0.4))


def test_the_short_window_holds_its_start_while_the_cursor_is_near():
    text = "".join(f"line {number}\n" for number in range(500))
    cursors = [2000, 2100, 1900, 2800, 3000, 2000]
    windows = PLUGINS["short"].windows(Moment(text, cursor) for cursor in cursors)
    starts = [cursor - len(prefix) for cursor, (prefix, _) in zip(cursors, windows, strict=True)]
    assert len(set(starts[:4])) == 1 and starts[4] > 2600 and starts[5] == starts[0]


@pytest.mark.parametrize("capacity", [0, 1, 3, 50])
async def test_the_search_for_editors_ends_near_the_limit(capacity):
    async def measure(editors):
        point = summarize([Outcome(Ask("", 1), 0, 0, 0.1 if editors <= capacity else 1)], 0.2)
        point.saved_kept = 0.9 if editors <= capacity // 2 else 0.8
        return point

    found = await most_editors("queue", measure, 4, 0.95, 0.85)
    assert 0.79 * capacity <= found.editors_held <= capacity
    assert 0.79 * (capacity // 2) <= found.editors_saving <= capacity // 2
    assert (await most_editors("queue", measure, 4, 0.95, 0.85, most=1)).editors_held == min(capacity, 1)
