import pytest

from foretype.protocol.messages import Priority
from foretype_gateway.access.keys_file import ApiKey, KeysFileError, digest_of, read_keys

CLEAN = (
    '[[key]]\ntenant = "team"\nsecret = "s3cret"\nrequests_per_second = 2.5\n'
    'max_concurrent = 4\nmax_priority = "standard"\n'
)


def read(tmp_path, data):
    (tmp_path / "keys.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_keys(tmp_path / "keys.toml")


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
    assert list(read(tmp_path, saved).values()) == [ApiKey("team", digest_of("s3cret"), 2.5, 3, 4, Priority.STANDARD)]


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
