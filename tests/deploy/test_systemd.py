import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from foretype.startup.settings import StackSettings
from support.deployment import ROOT, SETTINGS
from support.programs import foretype, needs

UNITS = ROOT / "deploy/systemd"
NAMES = [path.name.replace("@", "@0") for path in UNITS.glob("foretype*") if path.suffix in (".service", ".target")]


@pytest.fixture
def installed(tmp_path):
    """A copy that starts programs of this machine, since systemd-analyze checks that they exist."""
    folder = shutil.copytree(UNITS, tmp_path / "system")
    for unit in folder.glob("*.service"):
        text = unit.read_text().replace("/opt/foretype/bin", str(Path(sys.executable).parent))
        unit.write_text(text.replace("=redis-server", f"={shutil.which('true')}"))
    return folder


def verify(folder):
    """What it says of our units. It exits with 0 after some mistakes, such as an unknown setting."""
    result = subprocess.run(["systemd-analyze", "verify", *NAMES], cwd=folder, capture_output=True, text=True)
    return result.returncode, [line for line in result.stderr.splitlines() if "foretype" in line]


@needs("systemd-analyze")
def test_systemd_accepts_the_units_and_reads_their_common_settings(installed):
    assert len(NAMES) == 6 and verify(installed) == (0, [])
    with (installed / "foretype-.service.d/common.conf").open("a") as file:
        file.write("Misspelt=1\n")
    assert "Misspelt" in verify(installed)[1][0]


def test_their_commands_and_settings_exist():
    text = "".join(path.read_text() for path in UNITS.rglob("*") if path.is_file())
    assert set(re.findall(r"FORETYPE_\w+", text)) <= SETTINGS
    with_examples = re.sub(r"^#(?=\w)", "", (UNITS / "foretype.toml").read_text(), flags=re.MULTILINE)
    assert tomllib.loads(with_examples).keys() <= StackSettings.model_fields.keys()
    commands = re.findall(r"ExecStart=\S+/foretype (\S+)", text)
    assert len(commands) == 4 and all(foretype(command, "--help").returncode == 0 for command in commands)
