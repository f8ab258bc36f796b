"""A trial of `make figures`, with another Foretype standing in for the peer."""

import json
import os
import subprocess
import sys

import pytest

from support.cluster import running_cluster
from support.deployment import ROOT


@pytest.fixture
def figures(tiny, tmp_path):
    recording = tmp_path / "edits.json"
    keystrokes = [{"patches": [[place, 0, character]]} for place, character in enumerate("total = a + b\n" * 8)]
    recording.write_text(json.dumps({"startContent": "", "txns": keystrokes}))
    command = [sys.executable, "-m", "figures", "--recording", recording, "--held-out-recording", recording]
    command += ["--model", tiny, "--larger-model", tiny, "--sources", tmp_path, "--results", tmp_path]
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT / "scripts")}, "capture_output": True, "text": True}
    return lambda *more: subprocess.run([*command, "--scale", "0.2", *more], **options)


def test_a_trial_measures_both_servers_and_writes_no_table(figures, tiny):
    page = (ROOT / "docs/performance.md").read_text()
    with running_cluster(model=f"tiny={tiny}", prefill=0) as peer:
        result = figures("--part", "edits", "--peer", f"edits:Other={peer.url}")
        assert result.returncode == 0, result.stderr
        assert len(peer.logged(message="request")) >= 2 * 12
    servers = [line.split(" | ")[0] for line in result.stdout.splitlines() if line.startswith("| ")]
    assert servers == ["| Server", "| ---", "| Foretype", "| Other"]
    assert (ROOT / "docs/performance.md").read_text() == page


def test_a_peer_that_is_away_stops_it_before_anything_is_measured(figures, reserve_port):
    result = figures("--peer", f"larger:Other=http://127.0.0.1:{reserve_port()}")
    assert (result.returncode, result.stdout) == (1, "") and "Other did not answer" in result.stderr
