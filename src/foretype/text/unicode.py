"""Text as editors really send and save it: cut in the middle of an emoji, or with a BOM and CRLF."""

import codecs
import json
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
    with path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise ValueError(f"it is larger than {limit_bytes} bytes")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        text = data.decode(json.detect_encoding(data))
    else:
        data = data.removeprefix(codecs.BOM_UTF8)
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("windows-1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
