"""A real editor in a terminal, driven by keys and read from its screen."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from support.deployment import ROOT


def lines_in_the_docs(heading, language, address, number=0):
    """A block of docs/editors.md, with only the gateway's address changed."""
    section = (ROOT / "docs/editors.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)[number].replace("127.0.0.1:50051", address)


def environment_in(home, **variables):
    """With the editor's own files in `home`, and this installation's `foretype` on the path."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "TMUX"))}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return kept | {"HOME": str(home), "PATH": path, "LANG": "C.UTF-8", "LC_ALL": "C.UTF-8"} | variables


class Terminal:
    def __init__(self, folder, environment):
        self._command = ["tmux", "-u", "-f", "/dev/null", "-L", "editor"]
        self._options = {"env": environment, "cwd": folder, "text": True}

    def tmux(self, *arguments):
        return subprocess.check_output([*self._command, *arguments], **self._options)

    def press(self, *keys):
        """By tmux's names, such as Tab or C-x."""
        for key in keys:
            self.tmux("send-keys", key)
            time.sleep(0.2 if key == "Escape" else 0.02)  # or it would be read as Alt with the next key

    def type(self, text):
        for character in text:
            self.tmux("send-keys", "-H", *(f"{byte:x}" for byte in character.encode()))

    @property
    def screen(self):
        return self.tmux("capture-pane", "-p")

    def wait_for(self, text, count=1):
        deadline = time.monotonic() + 60
        while (screen := self.screen).count(text) < count:
            assert time.monotonic() < deadline, f"{text!r} is not on the screen {count} times:\n{screen}"
            time.sleep(0.05)


@contextmanager
def terminal(command, folder, environment):
    with tempfile.TemporaryDirectory() as sockets:  # pytest's own folders have too long a path for one
        window = Terminal(folder, environment | {"TMUX_TMPDIR": sockets})
        window.tmux("new-session", "-d", "-x", "200", "-y", "40", *map(str, command))
        try:
            yield window
        finally:
            window.tmux("kill-server")
