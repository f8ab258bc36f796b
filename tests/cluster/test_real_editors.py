"""Real editors, set up with the lines of docs/editors.md, on the default model: type, see, accept and save."""

import os
import shutil
import signal
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import expect, sync_playwright

import build_vsix
from foretype.keys.editing import create_key
from support.cluster import eventually, running_cluster
from support.programs import needs
from support.terminal import environment_in, lines_in_the_docs, terminal

WORD = "message_for_everybody"
CALL = f'\tlog("😀 é", {WORD})\r\n'
BEFORE = "def greet(log):\r\n" + 3 * CALL + CALL.replace(WORD, "")
AFTER = "def greet(log):\r\n" + 4 * CALL
BLOCK = 'with lock:\r\n\tfirst = take("😀")\r\n\tgive(first)\r\n'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    secret = create_key(keys, "tests", "tests", {})
    with running_cluster(api_keys=keys, prefill=0) as cluster:
        cluster.use_key(secret)
        yield cluster


class Desk:
    """A new user's home, with a key of their own and a project."""

    def __init__(self, cluster, home):
        self._cluster, self.home, self.project = cluster, home, home / "project"
        self.key = cluster.new_key("laptop", tenant=home.name)
        self.write("project/a.py", BEFORE)
        self.write("project/b.py", 3 * (BLOCK + "\r\n") + "with lo")  # with no line break at its end

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())

    def configure(self, name, heading, language):
        self.write(name, lines_in_the_docs(heading, language, self._cluster.address))

    @contextmanager
    def editing(self, *command):
        eventually(lambda: not self._cluster.metric("foretype_open_documents"))
        with terminal(command, self.project, environment_in(self.home, FORETYPE_API_KEY=self.key)) as window:
            eventually(lambda: self._cluster.metric("foretype_open_documents"))  # opening it has warmed the gateway
            yield window

    def assert_saved(self, text, name="a.py"):
        path = self.project / name
        with suppress(AssertionError):
            eventually(lambda: path.exists() and path.read_bytes() == text.encode(), 20)
        assert path.read_bytes().decode() == text

    def assert_accepted(self, suggestions, characters):
        def counts():
            rows = [row for each in self._cluster.statuses("gateway") for row in each.acceptance]
            return [(row.source, row.accepted, row.characters) for row in rows if row.tenant == self.home.name]

        with suppress(AssertionError):
            eventually(lambda: counts() == [("reported", suggestions, characters)], 20)
        assert counts() == [("reported", suggestions, characters)]


@pytest.fixture
def desk(cluster, tmp_path):
    return Desk(cluster, tmp_path)


@needs("tmux", "nvim")
def test_neovim(desk):
    desk.configure(".config/nvim/init.lua", "Neovim", "lua")
    with desk.editing("nvim", "a.py") as window:
        window.type("G$imess")
        window.wait_for("5,21")  # the cursor's line and column
        window.wait_for(f"{WORD})", 4)
        window.type("a")
        window.wait_for("5,22")
        window.wait_for(f"{WORD})", 4)
        window.press("Tab")
        window.wait_for("5,38")
        window.press("Escape")
        window.type(":write\r")
        desk.assert_saved(AFTER)
        desk.assert_accepted(1, len(WORD) - 5)
        window.type(":Foretype\r")
        window.wait_for("Last request, in a.py")


@needs("tmux", "nvim")
def test_neovim_with_several_lines_and_a_stale_suggestion(desk):
    desk.configure(".config/nvim/init.lua", "Neovim", "lua")
    with desk.editing("nvim", "b.py") as window:
        window.type("GA")
        window.wait_for("with lock:", 4)
        window.press("C-Space")
        window.wait_for("give(first)", 4)
        window.press("Tab")
        window.wait_for("15,13")
        window.type("\r\x15with lo")  # Ctrl-U takes the indentation away
        window.wait_for("with lock:", 5)
        window.tmux("send-keys", "#", "Tab")  # at once, so that Tab comes before any newer suggestion
        window.press("Escape")
        window.type(":write\r")
        desk.assert_saved(3 * (BLOCK + "\r\n") + BLOCK + "with lo#    \r\n", "b.py")


@needs("tmux", "hx")
def test_helix(cluster, desk):
    desk.configure(".config/helix/languages.toml", "Helix", "toml")
    with desk.editing("hx", "a.py") as window:
        window.type("5ggglimess")
        window.wait_for("5:17")
        cluster.assert_clean()  # so that no newer menu replaces the one that is being chosen from
        window.wait_for(WORD, 4)
        window.press("Tab", "Enter", "Escape")
        window.type(":write\r")
        desk.assert_saved(AFTER)
        desk.assert_accepted(1, len(WORD) - 4)
        window.type(":lsp-workspace-command foretype.status\r")
        window.wait_for("Last request, in a.py")


@needs("tmux", "emacs")
def test_emacs(desk):
    desk.configure(".emacs.d/init.el", "Emacs", "elisp")
    with desk.editing("emacs", "-nw", "--eval", "(setq native-comp-jit-compilation nil)", "a.py") as window:
        window.press("M->", "C-b", "C-b")
        window.type("mess")
        window.wait_for(f"{WORD})", 4)
        window.press("Tab", "C-x", "C-s")
        desk.assert_saved(AFTER)
        desk.assert_accepted(1, len(WORD) - 4)
        window.press("M-x")
        window.type("foretype\r")
        window.wait_for("Last request, in a.py")


@contextmanager
def code_server(desk, port):
    environment = environment_in(desk.home, EXTENSIONS_GALLERY="{}", VSCODE_CLI="1")  # no marketplace, and our PATH
    folders = ["--user-data-dir", desk.home / "data", "--extensions-dir", desk.home / "extensions"]
    build_vsix.build(package := desk.home / "foretype.vsix")
    subprocess.run(["code-server", *folders, "--install-extension", package], env=environment, check=True)
    quiet = ["--disable-telemetry", "--disable-update-check", "--disable-workspace-trust", "--disable-proxy"]
    command = ["code-server", *folders, *quiet, "--auth", "none", "--bind-addr", f"127.0.0.1:{port}"]

    def is_up():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz"):
            return True

    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            eventually(is_up)
            yield f"http://127.0.0.1:{port}/?folder={desk.project}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@needs("code-server", "chromium")
def test_vs_code(cluster, desk, reserve_port):
    desk.configure("data/Machine/settings.json", "VS Code", "json")
    desk.write("data/User/settings.json", '{"workbench.startupEditor": "none", "chat.disableAIFeatures": true}')
    desk.write("project/.vscode/settings.json", '{"foretype.path": "false"}')  # a project has no say in this
    with code_server(desk, reserve_port()) as url, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.route(lambda address: not address.startswith("http://127.0.0.1:"), lambda route: route.abort())
        press, lines = page.keyboard.press, page.locator(".editor-instance .view-lines")

        def wait_for(locator, text):
            expect(locator.filter(has_text=text).first).to_be_visible(timeout=90_000)

        def run(command):
            press("F1")
            page.locator(".quick-input-box input").fill(f">{command}")
            page.locator(".quick-input-list-row", has_text=command).first.click()

        page.goto(url)
        wait_for(page.locator(".notification-toast"), "API key")
        run("Foretype: Set the API key")
        page.locator(".quick-input-box input[type=password]").fill(desk.key)
        press("Enter")
        page.locator(".explorer-item", has_text="a.py").dblclick()
        lines.click()
        for key in ("Control+End", "ArrowLeft", "ArrowLeft"):
            press(key)
        page.keyboard.type("mess")
        cluster.assert_clean()
        wait_for(lines.locator(".view-line", has=page.locator("[class*=ghost-text]")), f"{WORD})")
        press("Tab")
        press("Control+s")
        desk.assert_saved(AFTER)
        desk.assert_accepted(1, len(WORD) - 4)
        run("Foretype: Why is there no suggestion?")
        wait_for(page.locator(".notification-toast"), "Last request, in a.py")

        page.locator(".explorer-item", has_text="b.py").dblclick()
        wait_for(lines, "give(first)")
        lines.click()
        press("Control+End")
        run("Trigger Inline Suggestion")
        expect(page.locator(".editor-instance").get_by_text("give(first)")).to_have_count(4, timeout=90_000)
        press("Tab")
        press("Control+s")
        desk.assert_saved(3 * (BLOCK + "\r\n") + BLOCK.rstrip(), "b.py")
