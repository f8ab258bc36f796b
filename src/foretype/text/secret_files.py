"""Files that hold secrets, by their name or by a private key in their text."""

import re
import unicodedata

from pathspec import GitIgnoreSpec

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

# A header alone is only a mention, as in code that parses keys.
_PRIVATE_KEY = re.compile(
    r"PRIVATE KEY(?: BLOCK)?-----.{0,256}?[A-Za-z0-9+/]{40}|PuTTY-User-Key-File-\d: |AGE-SECRET-KEY-1[A-Z0-9]{20}",
    re.DOTALL,
)


def secret_name_of(path: str) -> str:
    """The pattern that this path matches, or "". Folders are divided by slashes."""
    index = _SECRET_SPEC.check_file(folded(path)).index
    return "" if index is None else _SECRET_NAMES[index]


def holds_private_key(text: str) -> bool:
    return _PRIVATE_KEY.search(text) is not None


def folded(text: str) -> str:
    """Many file systems take names that differ in case, or in how an accent is spelled, for the same."""
    return unicodedata.normalize("NFC", text).lower()
