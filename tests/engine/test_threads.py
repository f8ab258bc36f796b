"""The CPU back end's threads may lose their cores at any moment."""

import subprocess
import sys

import numpy as np

from foretype.kernels.backend import Capacity, Span
from support.engines import make_backend

RIVAL = """
import time
print(flush=True)
while True:
    time.sleep(0.002)
    sum(range(50_000))
"""


def test_a_task_that_two_threads_compute_is_written_once(tiny):
    """On two otherwise idle cores, the rival makes one thread stand in for the other in about a third of the steps."""
    capacity = Capacity(512, 520, 4, 20)
    spans = [Span(range(470), 0, range(16), 30), Span(range(300, 340), 0, range(16, 20), 10)]
    alone, team = (make_backend("cpu", tiny, capacity, threads) for threads in (1, 2))
    expected = alone.forward(spans)
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            for _ in range(300):
                assert np.array_equal(team.forward(spans), expected)
        finally:
            rival.kill()
