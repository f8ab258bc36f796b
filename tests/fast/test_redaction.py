"""What is taken out of a file before it is used in another."""

import pytest

from foretype.text.infill import Infill
from foretype.text.redaction import without_secrets
from foretype_gateway.prompt.context_files import Redactor

# Put together here, so that no scanner takes this file for a leak.
RANDOM = "q8Zk3Vn7Rb2Xw9Lm" + "4Tc6Yh1Jd5Fs0GpA" + "eU7i"
SECRET_LINES = [
    ("a.py", 'AWS = "AKIA' + 'IOSFODNN7EXAMPLE"'),
    ("a.js", f'const octokit = login("ghp_{RANDOM}");'),
    ("a.go", 'password := "hunter two"'),
    ("a.rs", 'let api_key = "short";'),
    ("a.yaml", "  db_password: hunter2"),
    ("run", "export STRIPE_SECRET=plainword"),
    ("a.ts", 'connect("postgres://admin:' + 'tiger@db.internal/app")'),
    ("", f"bearer {RANDOM}"),
    ("a.c", 'char *digest = "9f86d081884c7d659a2feaa0' + 'c55ad015";'),
    ("a.py", "secret" * 60),  # too costly to check
]
ORDINARY = """def check(password: str, api_key: str) -> Token:
    secret = os.environ["SECRET"]
    token = createTsLspCustomServiceClient(keys[0], "https://example.com/v2/keys")
    return hashlib.sha256(password.encode()).hexdigest() == lookup("10.1.2.3", 1234567890)
"""


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(("path", "line"), SECRET_LINES)
def test_a_line_with_a_secret_goes_and_its_neighbours_stay(path, line, ending):
    assert without_secrets(path, ending.join(["above", line, "below"])) == f"above{ending}below"


def test_code_that_only_handles_secrets_stays():
    assert without_secrets("check.py", ORDINARY) == ORDINARY


@pytest.mark.parametrize("path", [".env", "config/.ENV.local", "C:\\Users\\me\\.aws\\config", "file:///app/prod.env"])
def test_nothing_is_left_of_a_file_of_secrets(path):
    assert without_secrets(path, "COLOUR=blue\n") == ""


def test_nothing_is_left_of_a_file_with_a_private_key():
    assert without_secrets("deploy.py", f"x = 1\n-----BEGIN RSA PRIVATE KEY-----\n{RANDOM}{RANDOM}\nab==\n") == ""


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
async def test_secrets_are_blanked_in_snippets_that_are_pasted_into_the_prefix(ending):
    snippets = ["# Path: a.py", "# size = 3", '# password = "hunter2"', "# Path: .env", "# COLOUR=blue"]
    own = ["import os", 'password = "its own"', ""]
    [cleaned] = await Redactor().clean([Infill(ending.join(snippets + own))], "scope")
    blanked = [*snippets[:2], *("#".ljust(len(line)) for line in snippets[2:])]
    assert cleaned.prefix == ending.join(blanked + own)


async def test_the_edited_files_own_comments_stay():
    given = Infill('# password = "hunter2"\nx = ')
    assert await Redactor().clean([given], "scope") == [given]
