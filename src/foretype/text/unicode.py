"""Text as editors really send and save it: cut in the middle of an emoji, or with a BOM and CRLF."""

from pathlib import Path


def fix_surrogates(text: str) -> str:
    """Joins surrogate pairs, and replaces a lone half with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def decode_leniently(data: bytes) -> str:
    try:
        return fix_surrogates(data.decode("utf-8", "surrogatepass"))
    except UnicodeDecodeError:
        return data.decode("utf-8", "replace")


def read_text_file(path: Path, limit_bytes: int) -> str:
    """In the encoding that its BOM names, or UTF-8, or Windows-1252, with LF. Raises OSError or ValueError."""
    from bs4.dammit import UnicodeDammit  # slow to import, and most processes read no such file

    with path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise ValueError(f"it is larger than {limit_bytes} bytes")
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")
