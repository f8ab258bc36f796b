"""Programs that some tests need."""

import os
import shutil
import subprocess
import sys

import pytest


def is_usable(program):
    if program == "docker-compose" and shutil.which(program):  # Debian 12's is version 1, which cannot read our file
        return not subprocess.check_output([program, "version", "--short"], text=True).startswith("1.")
    return shutil.which(program) is not None


def needs(*programs):
    """Skips the test where one is missing. Never in CI, which installs them all."""
    missing = [program for program in programs if not is_usable(program)]
    return pytest.mark.skipif(bool(missing) and not os.environ.get("CI"), reason=f"needs {', '.join(missing)}")


def foretype(*arguments, **options):
    command = [sys.executable, "-m", "foretype", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def self_signed(stem, names):
    """The paths of a new certificate and its key."""
    certificate, key = stem.with_suffix(".crt"), stem.with_suffix(".key")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run(
        [*command, "-subj", "/CN=test", "-addext", f"subjectAltName={names}"], check=True, capture_output=True
    )
    return certificate, key
