import asyncio
import errno
import json
import os
import random
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from foretype.keys.editing import create_key, revoke_keys
from foretype.keys.file import ApiKey, KeysFile, KeysFileError, Quota, digest_of, read_keys
from foretype.protocol.request import Priority
from foretype.startup.service import until
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.usage import UsageMetrics
from support.programs import foretype

CLEAN = (
    '[[key]]\ntenant = "team"\nsecret = "s3cret"\nrequests_per_second = 2.5\n'
    'max_concurrent = 4\nmax_priority = "standard"\n'
)


def read(tmp_path, data):
    (tmp_path / "keys.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_keys(tmp_path / "keys.toml").keys


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        ("# clés de l'équipe\n" + CLEAN).encode("cp1252"),
        "# 密钥 🔑 ÃÂ\n" + CLEAN,
        CLEAN.replace("\n", "  \n\n").rstrip(),
        CLEAN.replace("key", "Key").replace("tenant", "Tenant").replace("standard", "STANDARD").replace("max_", "max-"),
        CLEAN.replace('secret = "s3cret"', f'sha256 = "{digest_of("s3cret").hex().upper()}"'),
    ],
    ids=[
        "clean",
        "CRLF and BOM",
        "CR",
        "UTF-16",
        "big-endian",
        "Windows-1252",
        "odd UTF-8",
        "blank lines",
        "letter case",
        "digest",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, saved):
    expected = ApiKey("team", "key-1", digest_of("s3cret"), Quota(2.5, 3, 4), max_priority=Priority.STANDARD)
    assert list(read(tmp_path, saved).values()) == [expected]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("", r"\[\[key\]\]"),
        (CLEAN.replace("[[key]]", "[key]"), r"\[\[key\]\]"),
        (CLEAN.replace('"team"', "“team”"), "line 2"),
        (CLEAN.replace("max_concurrent", "max_concurent"), "max_concurent"),
        (CLEAN.replace("2.5", "nan"), "requests_per_second"),
        (CLEAN.replace("= 4", "= 0"), "max_concurrent"),
        (CLEAN.replace('"s3cret"', '""'), "secret or sha256"),
        (CLEAN.replace("standard", "urgent"), "max_priority"),
        (CLEAN * 2, "key 2.*earlier"),
    ],
    ids=lambda value: "",
)
def test_a_mistake_is_named_and_no_secret_is_quoted(tmp_path, saved, cause):
    with pytest.raises(KeysFileError, match=cause) as failure:
        read(tmp_path, saved)
    assert "s3cret" not in str(failure.value)


def test_a_file_of_version_1_opens_whole_and_keeps_its_keys_and_comments_through_edits(tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "samples/keys-version-1.toml", tmp_path))
    original = path.read_text()
    expected = [
        ApiKey("payments", "key-1", digest_of("a-long-random-string")),
        ApiKey("search", "nightly indexing", digest_of("test"), Quota(20, 40, 8), max_priority=Priority.BATCH),
    ]
    assert list(read_keys(path).keys.values()) == expected
    secret = create_key(path, "search", 'a "new"\nkey', {})
    revoke_keys(path, "key-1", None, False)
    added = ApiKey("search", 'a "new"\nkey', digest_of(secret))
    assert list(read_keys(path).keys.values()) == [replace(expected[0], revoked=True), expected[1], added]
    assert set(original.splitlines()) < set(path.read_text().splitlines()) and secret not in path.read_text()


@pytest.mark.parametrize(
    "saved",
    [
        b"",
        b"# nobody yet\nkey = []",
        b'key = []\n[[tenant]]\nname = "t"\nmax_concurrent = 2\n',
        b'key = [{tenant = "old", secret = "s"}]',
        '[[Key]]\r\nTenant = "old"\r\nSecret = "s"\r\n[[tenant]]\r\nname = "t"\r\n'.encode("utf-16"),
    ],
    ids=["empty", "no keys", "only a tenant", "inline", "UTF-16"],
)
def test_keys_are_added_and_revoked_in_a_file_of_any_shape(tmp_path, saved):
    path = tmp_path / "keys.toml"
    path.write_bytes(saved)
    before = read_keys(path) if saved else KeysFile({}, {})
    first, second = (digest_of(create_key(path, "t", name, {"max_concurrent": 3})) for name in ("first", "second"))
    revoke_keys(path, "first", None, False)
    after = read_keys(path)
    assert [after.keys.pop(digest).state for digest in (first, second)] == ["revoked", "active"] and after == before


def test_an_edit_keeps_a_link_and_the_mode_and_a_bad_one_changes_nothing(tmp_path):
    path, link = tmp_path / "keys.toml", tmp_path / "link.toml"
    create_key(path, "red", "ci", {})
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)
    link.symlink_to(path)
    create_key(link, "blue", "ci", {})
    text = path.read_text()
    for change, cause in (
        (lambda: create_key(link, "red", "ci", {}), "already has"),
        (lambda: create_key(link, "red", "other", {"burst": 3}), "burst needs"),
        (lambda: revoke_keys(link, "ci", None, False), "blue, red; give --tenant"),
        (lambda: revoke_keys(link, "nobody", None, False), "no such key"),
    ):
        with pytest.raises(KeysFileError, match=cause):
            change()
    assert path.read_text() == text and link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert len(revoke_keys(link, "ci", None, True)) == 2 and len(list(tmp_path.iterdir())) == 2


def test_a_file_of_version_2_opens_whole_and_shares_no_cache():
    file = read_keys(Path(__file__).parents[1] / "samples/keys-version-2.toml")
    expires = datetime(2130, 1, 31, tzinfo=UTC)
    assert list(file.keys.values()) == [
        ApiKey("payments", "laptop-17", digest_of("test"), Quota(20, 20), Quota(50, 50, 16), False, 0, 0.3, expires),
        ApiKey("search", "left in March", digest_of("a-long-random-string"), revoked=True),
    ]


def random_paragraph(chance, name):
    """A table, as people write them, with the comment above it."""
    if chance.random() < 0.25:
        return f'# the tenant {name}\n[[tenant]]\nname = "{name}"\n'
    lines = [f'name = "{name}"', 'tenant = "t"  # since May', f'secret = "{name}"']
    extras = [
        "# max_concurrent = 3",
        "Revoked = false  # not yet",
        'max_priority = """\nbatch"""',
        "expires = 2130-01-01",
    ]
    lines += chance.sample(extras, chance.randrange(4))
    chance.shuffle(lines)
    header = chance.choice(["[[key]]", "  [[ key ]]  # [[key]]", '[["key"]]'])
    return "\n".join([f"# for {name}", header, *lines]) + "\n"


@pytest.mark.parametrize("seed", range(30))
def test_each_line_stays_with_its_own_table(tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "keys.toml"
    before = [random_paragraph(chance, f"k{number}") for number in range(6)]
    path.write_text("\n".join(before))
    name = chance.choice([key.name for key in read_keys(path).keys.values()])
    revoke_keys(path, name, None, False)
    create_key(path, "t", "new", {})

    *after, added = (paragraph.strip("\n") + "\n" for paragraph in path.read_text().split("\n\n"))
    assert [f'"{name}"' in old for old in before] == [old != new for old, new in zip(before, after, strict=True)]
    assert added.startswith("[[key]]") and "#" not in added
    for deleted in range(len(after)):
        keys = read(tmp_path, "\n".join([*after[:deleted], *after[deleted + 1 :], added])).values()
        assert all(key.revoked == (key.name == name) for key in keys)


def test_a_header_inside_a_string_is_not_a_table(tmp_path):
    path = tmp_path / "keys.toml"
    path.write_text(f'{CLEAN}name = """a\n[[key]]\n"""\n[[key]]\nname = "b"\ntenant = "t"\nsecret = "b"\n')
    revoke_keys(path, "b", None, False)
    assert [(key.name, key.revoked) for key in read_keys(path).keys.values()] == [("a\n[[key]]", False), ("b", True)]


def grant_reading(path, user, kind="access"):
    """Mode 600, and an ACL that also lets this user read."""
    entries = [(0x01, 6, -1), (0x02, 4, user), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]  # tag, permissions, id
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, f"system.posix_acl_{kind}", acl)
    except OSError as error:
        pytest.skip(f"this file system has no ACLs: {error}")


def permissions(path):
    return path.stat().st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}


@pytest.mark.parametrize("has_acl", [True, False])
def test_an_edit_keeps_the_files_own_acl_and_takes_none_from_its_folder(tmp_path, has_acl):
    path = tmp_path / "keys.toml"
    create_key(path, "t", "bob", {})
    path.chmod(0o640)
    if has_acl:
        grant_reading(path, 1234)
    grant_reading(tmp_path, 4321, "default")
    before = permissions(path)
    revoke_keys(path, "bob", None, False)
    create_key(path, "t", "carol", {})
    assert permissions(path) == before and ("system.posix_acl_access" in before[1]) == has_acl


def test_an_edit_that_cannot_keep_the_permissions_or_reach_every_link_changes_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    path = tmp_path / "keys.toml"
    create_key(path, "t", "bob", {})
    grant_reading(path, 1234)
    before = path.read_text(), permissions(path)
    monkeypatch.setattr(os, "setxattr", refuse)  # root is never refused
    with pytest.raises(KeysFileError, match="permissions cannot be kept"):
        revoke_keys(path, "bob", None, False)
    (tmp_path / "mounted.toml").hardlink_to(path)
    with pytest.raises(KeysFileError, match="hard links"):
        revoke_keys(path, "bob", None, False)
    assert (path.read_text(), permissions(path)) == before and len(list(tmp_path.iterdir())) == 2


async def test_a_revocation_is_not_missed_when_the_file_cannot_be_read_for_a_moment(tmp_path, monkeypatch):
    def no_descriptor(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    path = tmp_path / "keys.toml"
    create_key(path, "t", "bob", {})
    authenticator = Authenticator(path, UsageMetrics(1))
    [key] = revoke_keys(path, "bob", None, False)
    reloading = asyncio.create_task(authenticator.keep_reloading())
    with monkeypatch.context() as patch:
        patch.setattr("foretype.keys.file.read_text_file", no_descriptor)
        await until(lambda: authenticator.problem)
    assert authenticator.why_invalid(key) is None
    await asyncio.wait_for(until(lambda: not authenticator.problem), 60)
    reloading.cancel()
    assert "revoked" in str(authenticator.why_invalid(key))


def test_a_key_is_made_with_its_models_phrases_and_blocked_words(tmp_path):
    file = tmp_path / "keys.toml"
    file.write_text('key = []\n[[tenant]]\nname = "t"\nmodels = ["A", "b"]\nphrases = ["*"]\nblocked = ["heck"]\n')
    own = ("--models", "a, c", "--phrases", "shop", "--blocked", "darn,kill me")
    foretype("keys", "create", "own", "--tenant", "t", "--api-keys", str(file), *own)
    create_key(file, "t", "plain", {})
    create_key(file, "other", "stranger", {})
    listed = json.loads(foretype("keys", "list", "--json", "--api-keys", str(file)).stdout)["keys"]
    assert [(key["models"], key["phrases"], key["blocked_words"]) for key in listed] == [
        (["a"], ["shop"], 3),
        (["a", "b"], ["*"], 1),
        (["*"], [], 0),
    ]


def test_keys_that_are_made_at_the_same_time_are_all_kept(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        secrets = pool.map(lambda number: create_key(tmp_path / "keys.toml", "t", f"k{number}", {}), range(16))
        assert set(map(digest_of, secrets)) == set(read_keys(tmp_path / "keys.toml").keys)


@pytest.mark.parametrize(
    "written",
    [
        "2030-01-31",
        "2030-01-31T01:00:00+01:00",
        "2030-01-31 00:00:00",
        '"2030/01/31"',
        '"31.01.2030"',
        '"Jan 31, 2030"',
    ],
)
def test_an_expiry_means_the_same_however_it_is_spelled(tmp_path, written):
    [key] = read(tmp_path, f"{CLEAN}expires = {written}").values()
    assert key.expires == datetime(2030, 1, 31, tzinfo=UTC)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('expires = "01/02/2030"', "could be swapped"),
        ('expires = "March 2030"', "lacks"),
        ("expires = 90", "lacks"),
        ('expires = "soon"', "not a date"),
        ('expires = "2030-01-31 12:00 XYZ"', "not a date"),
        ('[[tenant]]\nname = "team"\nburst = 2', "tenant 1.*burst needs"),
        ('[[tenant]]\nname = "team"\n[[tenant]]\nname = "team"', "tenant 2.*earlier"),
    ],
)
def test_an_unclear_expiry_or_tenant_is_refused(tmp_path, line, cause):
    with pytest.raises(KeysFileError, match=cause):
        read(tmp_path, CLEAN + line)


def test_the_commands_make_list_check_and_revoke(tmp_path):
    def keys(*arguments, **options):
        return foretype("keys", *arguments, "--api-keys", tmp_path / "keys.toml", **options)

    secret = keys("create", "ci", "--tenant", "red", "--expires", "90d", "--max-priority", "batch").stdout
    with (tmp_path / "keys.toml").open("a") as file:
        file.write(f'{CLEAN}expires = 2020-01-01\n[[tenant]]\nname = "Red"\nmax_concurrent = 5\n')
    listed = json.loads(keys("list", "--json").stdout)["keys"]
    assert [(key["name"], key["state"]) for key in listed] == [("ci", "active"), ("key-2", "expired")]
    assert (datetime.fromisoformat(listed[0]["expires"]) - datetime.now(UTC)).days == 89
    assert "tenant 'Red' apply to nothing" in keys("check").stdout
    assert keys("check", "--secret", input=secret).returncode == keys("revoke", "ci").returncode == 0
    checked = keys("check", "--secret", input=secret)
    assert checked.returncode == 1 and "'ci' of tenant 'red' is revoked" in checked.stdout
    table = keys("list").stdout
    assert "revoked" in table and "s3cret" not in table
