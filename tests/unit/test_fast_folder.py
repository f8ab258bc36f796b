import subprocess
import sys
from pathlib import Path


def test_the_fast_tests_load_without_the_workers_packages():
    """In this process torch is loaded already. In one that runs tests/fast alone, conftest.py forbids its import."""
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", str(Path(__file__).parents[1] / "fast")]
    collected = subprocess.run(command, capture_output=True, text=True)
    assert collected.returncode == 0, collected.stdout + collected.stderr
