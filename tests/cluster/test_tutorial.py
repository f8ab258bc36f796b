"""The commands of docs/tutorial.md, in order, with other ports, a new home folder, and only on loopback."""

import os
import re
import subprocess
from contextlib import ExitStack

import psutil

from support.cluster import eventually
from support.deployment import ROOT
from support.programs import needs
from support.terminal import lines_in_the_docs, terminal

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


class Reader:
    """Has a terminal for the server, and a second one that keeps its folder and variables from block to block."""

    def __init__(self, home, http_port, grpc_port, cleanup):
        self._home, self._cleanup, self._server = home, cleanup, None
        self._log = home / "server.log"
        self._changes = {"~": str(home), ":8000": f":{http_port}", ":50051": f":{grpc_port}", "0.0.0.0": "127.0.0.1"}
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("TMUX", "MAKE"))}
        kept["PATH"] = kept["PATH"].replace(f"{ROOT}/.venv/bin:", "")
        self._variables = kept | {"PWD": str(ROOT), "TMPDIR": str(home), "LC_ALL": "C.UTF-8"}
        self._variables |= {f"XDG_{kind}_HOME": str(home / kind) for kind in ("CONFIG", "STATE", "DATA")}
        self._server_variables = self._variables | {"FORETYPE_HTTP_PORT": str(http_port)}
        self._server_variables["FORETYPE_GRPC_PORT"] = str(grpc_port)
        self._variables["FORETYPE_ADDRESS"] = f"127.0.0.1:{grpc_port}"
        self._variables["FORETYPE_ANSWER_WITHIN_MS"] = "0"  # on a busy machine, time would be up before any text
        self._init_lua = home / "CONFIG/nvim/init.lua"
        self._init_lua.parent.mkdir(parents=True)
        self._init_lua.write_text(lines_in_the_docs("Neovim", "lua", f"127.0.0.1:{grpc_port}"))
        self.blocks = re.findall(r"```(?:sh|lua)\n(.*?)```", TUTORIAL, re.DOTALL)

    def _next(self):
        block = self.blocks.pop(0)
        for old, new in self._changes.items():
            block = block.replace(old, new)
        return block

    def serve(self):
        self.stop()
        log = self._log
        with log.open("wb") as output:
            options = {"cwd": ROOT, "env": self._server_variables, "stdout": output, "stderr": output}
            self._server = subprocess.Popen(["bash", "-c", f"exec {self._next()}"], **options)
        self._cleanup.callback(lambda: print(log.read_text()))
        eventually(lambda: "is ready" in log.read_text() or self._server.poll() is not None, 300)
        assert self._server.poll() is None

    def stop(self):
        if self._server and self._server.poll() is None:
            processes = psutil.Process(self._server.pid).children(recursive=True)
            self._server.terminate()  # make passes it on
            self._server.wait()
            psutil.wait_procs(processes, 60)

    def run(self, block=None):
        saved = self._home / "variables"
        script = f"{block or self._next()}\nenv -0 > {saved}"
        options = {"cwd": self._variables["PWD"], "env": self._variables, "capture_output": True, "text": True}
        result = subprocess.run(["bash", "-aec", script], **options)  # -a keeps the shell's own variables too
        assert result.returncode == 0, result.stdout + result.stderr
        self._variables = dict(entry.split("=", 1) for entry in saved.read_text().split("\0")[:-1])
        return result.stdout

    def replace_init_options(self):
        self._init_lua.write_text(re.sub(r"init_options = .*\n", self._next(), self._init_lua.read_text()))

    def edit(self, typed, suggested):
        """The block's last line starts the editor."""
        *before, editor = self._next().splitlines()
        self.run("\n".join(["true", *before]))
        assert f"`{typed}`" in TUTORIAL
        with terminal(editor.split(), self._variables["PWD"], self._variables) as window:
            eventually(lambda: "opened a document" in self._log.read_text())
            window.type(f"i{typed}")
            window.wait_for(typed + suggested)


@needs("make", "curl", "openssl", "tmux", "nvim")
def test_the_tutorial(tmp_path_factory, reserve_port):
    with ExitStack() as cleanup:
        reader = Reader(tmp_path_factory.mktemp("t"), reserve_port(), reserve_port(), cleanup)
        cleanup.callback(reader.stop)

        reader.serve()
        said = reader.run()
        assert '"text":"p"' in said.replace(" ", "")
        assert "decode" in said.lower()
        reader.edit("import numpy as ", "np")

        reader.run()
        assert re.search(r"min_confidence +file +0\.3", reader.run())
        reader.serve()
        reader.replace_init_options()
        reader.edit("import numpy as ", "np")
        assert "laptop-17" in reader.run()
        assert reader.blocks == []
