"""Work in several files: read, judged, and made up from commits."""

import json
import random
import subprocess

import pytest

from foretype.bench.commits import session_from_commits
from foretype.bench.recordings import Event, Session, read_recording, save_session
from foretype.bench.sessions import requests_of
from foretype.bench.workloads import EditFacts
from foretype.protocol.errors import StartupError


def commit(repository, files):
    for name, text in files.items():
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text(text)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "--all"], ["commit", "--allow-empty", "--message", "Change"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)


def final_texts(session):
    texts = {}
    for event in session.events:
        text = texts.get(event.path) if event.open is None else event.open
        for position, deleted, inserted in event.patches:
            text = text[:position] + inserted + text[position + deleted :]
        texts[event.path] = text
    return texts


def test_each_request_knows_what_was_then_typed_on_its_line():
    edits = [(0, 0, "f"), (1, 0, "()"), (2, 0, "x"), (3, 0, "yz"), (0, 0, "#" * 41)]
    events = [Event("a.py", open=""), *(Event("a.py", patches=[patch]) for patch in edits[:4])]
    events += [Event("b.py", open=""), Event("b.py", patches=[edits[4]]), Event("b.py", patches=[(40, 1, "")])]
    requests = list(requests_of(Session(events)))
    assert [request.facts for request in requests] == [
        EditFacts(1, "", "(xyz)"),
        EditFacts(2, ")", "xyz"),
        EditFacts(1, ")", "yz"),
        EditFacts(2, ")", ""),
        EditFacts(0, "", ""),
    ]
    assert [event for request in requests for event in request.events] == events


@pytest.mark.parametrize("seed", range(5))
def test_the_edits_made_up_from_commits_lead_to_those_commits(tmp_path, seed):
    chance = random.Random(seed)

    def text():
        return (
            "first\n"
            + "".join(chance.choices(["a = 1\n", "a = é\n", "    b(a)\n", "\n"], k=chance.randrange(9)))
            + "z\n"
        )

    commit(tmp_path, {"a.py": text(), "lib/b c.py": text(), "lib/beside.py": "same\n", ".env": "A=1\n"})
    commit(tmp_path, {"a.py": text(), ".env": "A=2\n", "secrets.json": "{}\n", "picture.py": "\0"})
    last = {"a.py": text() + "end\n", "lib/b c.py": text() + "end\n", "new.py": text()}
    commit(tmp_path, last)
    session = session_from_commits(tmp_path, 10, "*", chance)
    assert final_texts(session) == last | {"lib/beside.py": "same\n"}
    save_session(session, tmp_path / "session.json.gz")
    assert read_recording(tmp_path / "session.json.gz") == session


def test_what_cannot_be_replayed_is_refused_with_its_cause(tmp_path):
    with pytest.raises(StartupError, match="git cannot read"):
        session_from_commits(tmp_path / "absent", 1, "*", random.Random(0))
    commit(tmp_path, {"a.py": "a\n"})
    with pytest.raises(StartupError, match="change no source file"):
        session_from_commits(tmp_path, 1, "*", random.Random(0))
    events = [{"ms": 0, "path": "a", "open": "ab"}, {"ms": 1, "path": "b", "patches": [[1, 0, "x"]]}]
    (tmp_path / "bad.json").write_text(json.dumps({"events": events}))
    with pytest.raises(StartupError, match=r"events\[1\] reaches character 1 of a text that has 0"):
        read_recording(tmp_path / "bad.json")
