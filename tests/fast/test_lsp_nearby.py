"""Which files the language server reads without their being open."""

import subprocess

import pytest

from foretype.lsp.nearby import MOST_CHARACTERS, MOST_FILES, read_nearby_files
from support.programs import needs

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXktdjEAAAAABG5vbmUAAAAEbm9uZQAAAAAAAAAB\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_files_of_its_kind_come_nearest_first_and_no_list_is_overlooked(tmp_path):
    root = tmp_path / "project"
    wanted = ["src/app/beside.py", "src/above.py", "src/app/deep/below.py", "top.py", "src/other/cousin.py"]
    unwanted = ["src/app/edited.py", "src/app/notes.md", "build/out.py", "src/app/gen_a.py", "src/private.py"]
    write(root, dict.fromkeys([*wanted, *unwanted, ".venv/lib.py", "../outside.py", "src/unreadable/a.py"], "x = 1\n"))
    write(root, {".gitignore": "build/\n", "src/app/.gitignore": "gen_*\n", ".foretypeignore": "private.py\n"})
    write(root, {"src/key.py": KEY, "src/binary.py": "\0", "src/large.py": "x" * 70_000})
    (root / "src/unreadable/.gitignore").mkdir()
    (root / "src/link.py").symlink_to(tmp_path / "outside.py")
    (root / "src/linked").symlink_to(tmp_path)
    assert list(read_nearby_files(root / "src/app/edited.py", [root])) == [root / name for name in wanted]
    assert not read_nearby_files(tmp_path / "edited.py", [root])


def test_it_reads_no_more_than_its_limits(tmp_path):
    write(
        tmp_path, {f"{number}.py": "x" for number in range(100)} | {f"{number}.go": "x" * 60_000 for number in range(9)}
    )
    assert len(read_nearby_files(tmp_path / "edited.py", [tmp_path])) == MOST_FILES
    assert len(read_nearby_files(tmp_path / "edited.go", [tmp_path])) == MOST_CHARACTERS // 60_000


@needs("git")
@pytest.mark.parametrize("users_list", [".config/git/ignore", "elsewhere"])
def test_what_only_this_user_has_git_ignore_is_not_read(tmp_path, monkeypatch, users_list):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(variable, raising=False)
    root = tmp_path / "project"
    subprocess.run(["git", "init", "--quiet", root], check=True)
    write(tmp_path, {users_list: "*_local.py\n"})
    if users_list == "elsewhere":
        write(tmp_path, {".gitconfig": "[core]\nexcludesFile = ~/elsewhere\n"})
    write(root, {".git/info/exclude": "scratch/\n", ".gitignore": "!shared_local.py\n"})
    write(root, dict.fromkeys(["shared_local.py", "src/my_local.py", "scratch/notes.py"], "x = 1\n"))
    assert list(read_nearby_files(root / "edited.py", [root])) == [root / "shared_local.py"]


def test_a_secret_in_a_file_that_is_not_open_stays_on_the_machine(tmp_path):
    write(tmp_path, {"settings.py": 'size = 3\npassword = "hunter2"\n'})
    assert read_nearby_files(tmp_path / "edited.py", [tmp_path]) == {tmp_path / "settings.py": "size = 3\n"}
