"""Which files the language server keeps on the machine."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from foretype.lsp.exclusions import LIST_NAME, MAX_LIST_BYTES, UnusableList, why_excluded
from foretype.lsp.files import OpenFile, path_of
from foretype.text.secret_files import holds_private_key
from support.programs import needs

HEADER, BODY = "-----BEGIN RSA PRIVATE KEY-----", "MIIEowIBAAKCAQEA" * 4


@pytest.mark.parametrize(
    "name",
    [
        *(".env", "api/.ENV.production", ".envrc", "prod.env", "#.env#", ".env~", "tls/server.key", "id_ed25519"),
        *(".ssh/config", "home/.aws/credentials", ".docker/config.json", "prod.tfvars", "k8s/secrets.yaml", ".netrc"),
    ],
)
def test_secrets_are_excluded_whatever_the_projects_list_says(tmp_path, name):
    (tmp_path / LIST_NAME).write_text("!*\n")
    assert "secrets" in why_excluded(tmp_path / name)


@pytest.mark.parametrize("name", ["env.py", "vite-env.d.ts", "keys.rs", "credentials/tls.go", "secrets.py", "Makefile"])
def test_code_is_not(tmp_path, name):
    assert not why_excluded(tmp_path / name)


def test_a_file_is_known_under_other_names(tmp_path):
    (tmp_path / "settings").symlink_to(".env")
    (tmp_path / "private").mkdir()
    (tmp_path / "link").symlink_to("private")
    (tmp_path / LIST_NAME).write_text("/private/\nmy notes.md\n")
    assert why_excluded(tmp_path / "settings") and why_excluded(tmp_path / "link/a.py")
    assert why_excluded(tmp_path / "src/../private/a.py")
    assert why_excluded(path_of((tmp_path / "my notes.md").as_uri()))
    assert why_excluded(path_of(f"git:{tmp_path}/my%20notes.md?ref=HEAD"))
    assert not why_excluded(path_of("file://"))  # Neovim's name for a buffer without one
    assert why_excluded(path_of("untitled:Untitled-1"), "dotenv") and not why_excluded(path_of("untitled:Untitled-1"))


@needs("git")
def test_it_excludes_just_what_git_would_ignore(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    folders = ["", "a/", "b/", "a/a/", "a/b/"]
    names = [folder + name for folder in folders for name in ("x.py", "y.py", "z.txt")]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    patterns = [
        "*",
        "*/",
        "*.py",
        "/*.py",
        "x.*",
        "a",
        "a/",
        "/b",
        "a/*",
        "a/**",
        "**",
        "a/**/",
        "a/b/",
        "**/b/y.py",
        "[xz].*",
        "#a",
    ]
    rng, ignored_in_all = random.Random(0), 0
    for number in range(150):
        for folder in ("", "a/"):
            lines = [rng.choice(["", "", "!"]) + rng.choice(patterns) for _ in range(rng.randint(0, 3))]
            for name in (".gitignore", LIST_NAME):
                (tmp_path / folder / name).write_text("\n".join(lines))
                os.utime(tmp_path / folder / name, (number, number))
        command = ["git", "-c", "core.excludesFile=", "check-ignore", *names]
        ignored = set(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.split())
        excluded = {name for name in names if why_excluded(tmp_path / name)}
        assert ignored == excluded, [(tmp_path / folder / LIST_NAME).read_text() for folder in ("", "a/")]
        ignored_in_all += len(ignored)
    assert ignored_in_all > 500


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfcaf\xc3\xa9/list.py\r\n",
        "# Customers\r\n\r\ncafé/list.py".encode("utf-16"),
        "café/list.py".encode("windows-1252"),
        *(line.encode() for line in ("  café/list.py \t", "CAFÉ/List.py", "./café/", "café\\list.py", "cafe\u0301\\")),
    ],
)
def test_a_list_as_people_save_it(tmp_path, saved):
    (tmp_path / LIST_NAME).write_bytes(saved)
    assert LIST_NAME in why_excluded(tmp_path / "café/list.py") and not why_excluded(tmp_path / "main.py")


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (Path.mkdir, "not a file"),
        (lambda path: path.write_text("a\n!\n"), "pattern"),
        (os.mkfifo, "not a file"),
        (lambda path: path.symlink_to("absent"), "No such file"),
        (lambda path: path.write_text("a" * (MAX_LIST_BYTES + 1)), "larger than"),
    ],
)
def test_a_list_that_cannot_be_read_excludes_everything(tmp_path, make, named):
    make(tmp_path / LIST_NAME)
    with pytest.raises(UnusableList, match=named):
        why_excluded(tmp_path / "src/main.py")


def test_a_private_key_is_found_and_a_mention_is_not():
    assert holds_private_key(f"{HEADER}\r\nProc-Type: 4,ENCRYPTED\r\n\r\n{BODY}")
    assert holds_private_key(f'{{"private_key": "{HEADER}\\n{BODY}\\n"}}')
    assert not holds_private_key(f'if line == "{HEADER}":\n    parse(lines)\n')
    assert not holds_private_key(f"-----BEGIN CERTIFICATE-----\n{BODY}")


@pytest.mark.parametrize("pasted", [[f"{HEADER}\n{BODY}"], [f"{HEADER}\n", BODY], list(f"{HEADER} {BODY}")])
def test_a_file_stays_excluded_once_a_key_has_been_put_in_it(tmp_path, pasted):
    file = OpenFile(tmp_path / "a.py", "python", "é = 1\n" * 1000, "utf-8", only_lf=False)
    assert not file.why_withheld()
    for text in pasted:
        file.replace((9999, 0), (9999, 0), text)
    file.replace((1000, 0), (1000, len(HEADER)), "")
    assert "private key" in file.why_withheld()


def test_the_gateway_is_not_told_the_folders_above_the_project():
    file = OpenFile(Path("/home/somebody/project/src/a.py"), "python", "", "utf-16", only_lf=False)
    assert file.name_within([Path("/home"), Path("/home/somebody/project")]) == "src/a.py"
    assert file.name_within([Path("/elsewhere")]) == "a.py"
