"""What `foretype bench capacity` sends, and how it counts processor time."""

import subprocess
import sys
from dataclasses import replace

import pytest

from foretype.cli.bench_settings import StudySettings
from foretype_studies.capacity import edits_plan
from foretype_studies.processor_time import tree_seconds

BUSY_THREAD = """
import sys, threading, time

def spin():
    while time.thread_time() < 0.1:
        pass

thread = threading.Thread(target=spin)
thread.start()
thread.join()
print(time.process_time(), flush=True)
sys.stdin.read()
"""


def test_the_stream_gets_the_edits_that_llama_vim_gets(tiny):
    settings = StudySettings(model=str(tiny))
    windows, changes = (edits_plan(settings.workloads("capacity"), 0.5, on_stream) for on_stream in (False, True))
    assert len(changes.clients) == 16
    for editor, asks in enumerate(zip(windows.clients, changes.clients, strict=True)):
        for window, change in zip(*asks, strict=True):
            assert change.prompt.endswith(window.prompt)
            assert replace(change, prompt="") == replace(window, prompt="", document=editor)


def test_a_trees_time_includes_a_child_and_its_ended_threads():
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", BUSY_THREAD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        childs_own = float(shell.stdout.readline())
        assert 0.1 < childs_own <= tree_seconds(shell.pid) == pytest.approx(childs_own, abs=0.05)
