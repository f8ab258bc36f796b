"""Text as editors really send and save it: cut in the middle of an emoji, or with a BOM and CRLF."""

import codecs
from pathlib import Path


def mend(text: str) -> str:
    """Joins surrogate pairs, and replaces a lone half with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def decode_leniently(data: bytes) -> str:
    try:
        return mend(data.decode("utf-8", "surrogatepass"))
    except UnicodeDecodeError:
        return data.decode("utf-8", "replace")


def read_text_file(path: Path, limit_bytes: int) -> str:
    """UTF-8, or UTF-16 with a BOM, with any line ending as LF. Raises OSError or ValueError."""
    with path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise ValueError(f"it is larger than {limit_bytes} bytes")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
