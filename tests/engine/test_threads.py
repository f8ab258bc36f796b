"""The CPU back end's threads may lose their cores at any moment."""

import subprocess
import sys

import numpy as np
import pytest

from foretype.kernels.backend import Capacity, Span
from foretype.startup.resources import usable_cores
from support.cluster import eventually
from support.engines import make_backend

RIVAL = """
import time
print(flush=True)
while True:
    time.sleep(0.002)
    sum(range(50_000))
"""


@pytest.mark.skipif(usable_cores() < 2, reason="one thread can only stand in for another on a second core")
def test_a_task_that_two_threads_compute_is_written_once(tiny):
    """It goes on until the rival has made one thread stand in for the other often enough, however long that takes."""
    capacity = Capacity(512, 520, 4, 20)
    spans = [Span(range(470), 0, range(16), 30), Span(range(300, 340), 0, range(16, 20), 10)]
    alone, team = (make_backend("cpu", tiny, capacity, threads) for threads in (1, 2))
    expected = alone.forward(spans)

    def has_seen_enough():
        for _ in range(20):
            assert np.array_equal(team.forward(spans), expected)
        return team.rescued_tasks >= 30

    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            eventually(has_seen_enough, 240)
        finally:
            rival.kill()
