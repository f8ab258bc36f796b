"""Which files the language server reads without their being open."""

from foretype.lsp.nearby import MOST_CHARACTERS, MOST_FILES, read_nearby_files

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
