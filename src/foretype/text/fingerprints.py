"""A few numbers for a text, most of which an overlapping text has too."""

from heapq import nsmallest
from zlib import crc32

_REACH = 16_384  # characters before the cursor
_SHORTEST_PHRASE = 40  # bytes; shorter ones, such as closing brackets, are in every file
_FAR, _NEAR = 5, 3  # phrases from all of the text, and from its last part
_NEAR_PHRASES = 24
_OPENING = 64


def sample_phrases(prefix: str) -> list[bytes]:
    """Those with the smallest checksums, so that the choice does not depend on where the text starts (MinHash).

    Some come from near the cursor, since different editors may put the same long header before their windows.
    """
    text = prefix[-_REACH:].encode()
    for separator in (b". ", b"; ", b", "):  # prose and minified code have few line breaks
        text = text.replace(separator, b"\n")
    parts = text.split(b"\n")[1:-1]  # the first may be cut short, and the last is being typed
    runs = map(b"\n".join, zip(parts, parts[1:], parts[2:], strict=False))
    phrases = list(dict.fromkeys(run for run in runs if len(run) >= _SHORTEST_PHRASE))
    chosen = nsmallest(_NEAR, phrases[-_NEAR_PHRASES:], key=crc32) + nsmallest(_FAR, phrases, key=crc32)
    if len(phrases) < _FAR:
        chosen.append(prefix[:_OPENING].encode())
    return list(dict.fromkeys(chosen))
