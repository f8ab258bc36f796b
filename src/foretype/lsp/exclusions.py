"""Which files must not leave the machine: by their name, by a project's list, or by a private key in their text."""

import os
import re
import unicodedata
from functools import lru_cache
from itertools import pairwise
from pathlib import Path, PurePath

from pathspec import GitIgnoreSpec

from foretype.text.unicode import read_text_file

LIST_NAME = ".foretypeignore"
MAX_LIST_BYTES = 256 << 10
KEY_REACH = 512  # positions around an edit, within which it can complete the start of a private key

# No project's list can take these back: its `!config/**` is not meant to send config/.env.
_SECRETS = """
    .env* *.env *.env~ *.env.bak *.env.local *#.env* .dev.vars *.tfvars *.tfvars.json *.tfstate *.tfstate.backup
    *.pem *.key *.p8 *.p12 *.pfx *.jks *.keystore *.ppk *.kdbx *.gpg *.age id_rsa* id_dsa* id_ecdsa* id_ed25519*
    .ssh/ .gnupg/ .aws/ .azure/ .kube/ .password-store/ **/.config/gcloud/ **/.docker/config.json **/.git/config
    .netrc _netrc .authinfo .npmrc .pypirc .pgpass .my.cnf .htpasswd .git-credentials .vault-token kubeconfig
    secrets.json secrets.toml secrets.yaml secrets.yml /dev/shm/pass.*/
    credentials.json credentials.toml credentials.yaml credentials.yml
"""
_SECRET_NAMES = _SECRETS.split()
_SECRET_SPEC = GitIgnoreSpec.from_lines(_SECRET_NAMES)
_SECRET_LANGUAGES = ("dotenv", "env")

# A header alone is only a mention, as in code that parses keys.
_PRIVATE_KEY = re.compile(
    r"PRIVATE KEY(?: BLOCK)?-----.{0,256}?[A-Za-z0-9+/]{40}|PuTTY-User-Key-File-\d: |AGE-SECRET-KEY-1[A-Z0-9]{20}",
    re.DOTALL,
)


class Excluded(Exception):
    """A file is not to be sent. The message says why."""


class UnusableList(Excluded):
    """The files below such a list are all excluded, since it may name any of them."""


def holds_private_key(text: str) -> bool:
    return _PRIVATE_KEY.search(text) is not None


def why_excluded(path: Path, language: str = "") -> str:
    """Empty if it may be sent. It reads the lists as they are now, and judges a link's target too."""
    if language.lower() in _SECRET_LANGUAGES:
        return f"its language is {language}"
    names = dict.fromkeys([Path(os.path.normpath(path)), Path(os.path.realpath(path))]) if path.root else [path]
    return next(filter(None, map(_why_name_is_excluded, names)), "")


def _why_name_is_excluded(path: Path) -> str:
    result = _SECRET_SPEC.check_file(_folded(path.as_posix()))
    if result.index is not None:
        return f"it matches {_SECRET_NAMES[result.index]}, which usually holds secrets"
    if not path.root:  # it has never been saved, so it is in no project
        return ""
    # As in git, the nearest list that has a rule decides, and nothing in an excluded folder can be included again.
    lists: list[tuple[Path, GitIgnoreSpec]] = []
    for folder, entry in pairwise([*reversed(path.parents), path]):
        if spec := _list_in(folder):
            lists.insert(0, (folder, spec))
        for base, spec in lists:
            is_excluded = _last_rule(spec, _relative(entry, base, is_folder=entry != path))
            if is_excluded:
                return f"{base / LIST_NAME} lists it"
            if is_excluded is not None:
                break
    return ""


def _last_rule(spec: GitIgnoreSpec, name: str) -> bool | None:
    """For this very name. pathspec would also apply the rules for its folders, so `!src` would undo a `*.sql` above."""
    return next((rule.include for rule in reversed(spec.patterns) if rule.regex and rule.regex.fullmatch(name)), None)


def _relative(entry: PurePath, base: PurePath, is_folder: bool) -> str:
    return _folded("/".join(entry.parts[len(base.parts) :]) + "/" * is_folder)


def _list_in(folder: Path) -> GitIgnoreSpec | None:
    path = os.path.join(folder, LIST_NAME)
    if not os.path.lexists(path):
        return None
    try:
        status = os.stat(path)
        return _read_list(path, status.st_ctime_ns, status.st_mtime_ns, status.st_size)
    except (OSError, ValueError) as error:
        raise UnusableList(f"{path} cannot be used: {getattr(error, 'strerror', error)}") from None


@lru_cache(64)
def _read_list(path: str, *_version: int) -> GitIgnoreSpec:
    if not os.path.isfile(path):  # reading a pipe would never end
        raise ValueError("it is not a file")
    return GitIgnoreSpec.from_lines(map(_as_meant, read_text_file(Path(path), MAX_LIST_BYTES).split("\n")))


def _as_meant(line: str) -> str:
    """In git, an indented line, `./name` and `folder\\name` match nothing. Here that would be a leak."""
    line = re.sub(r"\\(?=[\w.]|$)", "/", line.lstrip())
    line = re.sub(r"^(!?)\./", r"\1/", line)
    # A last part of stars alone is spelled out, as pathspec has shortcuts for those that match only a part of a name.
    line = re.sub(r"(?<![^/!])\*\*(?=/?\s*$)", "**/*", line)
    return _folded(re.sub(r"(?<![^/!])\*(?=/?\s*$)", "?*", line))


def _folded(text: str) -> str:
    """Many file systems take names that differ in case, or in how an accent is spelled, for the same."""
    return unicodedata.normalize("NFC", text).lower()
