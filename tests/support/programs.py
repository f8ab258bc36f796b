"""Programs that some tests need."""

import os
import shutil
import subprocess
import sys

import pytest


def needs(*programs):
    """Skips the test where one is missing. Never in CI, which installs them all."""
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing) and not os.environ.get("CI"), reason=f"needs {', '.join(missing)}")


def foretype(*arguments, **options):
    command = [sys.executable, "-m", "foretype", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
