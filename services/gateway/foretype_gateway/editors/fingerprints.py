"""Samples a few phrases from a text, in such a way that an overlapping text gives mostly the same ones."""

from heapq import nsmallest
from itertools import accumulate
from zlib import crc32

_REACH = 16_384  # characters before the cursor
_PHRASE = 80  # bytes from the start of a line; shorter ones, such as closing brackets, are in every file
_FAR = 5  # phrases sampled from all of the text
_NEAR = 3  # phrases sampled from the last _NEAR_PHRASES
_NEAR_PHRASES = 24
_OPENING = 64  # characters that stand in for phrases in a short text


def sample_phrases(prefix: str) -> list[bytes]:
    """The phrases with the smallest checksums, so that the choice does not depend on the text's start (MinHash).

    Some come from near the cursor, since different editors may put the same long header before their windows.
    """
    text = prefix[-_REACH:].encode()
    for separator in (b". ", b"; ", b", "):  # prose and minified code have few line breaks
        text = text.replace(separator, b"\n")
    settled, _, _ = text.rpartition(b"\n")  # the last line is being typed
    # Where each line starts, except for the first, whose start the window may have cut off.
    starts = accumulate(len(line) + 1 for line in settled.split(b"\n"))
    phrases = list(dict.fromkeys(settled[at : at + _PHRASE] for at in starts if at + _PHRASE <= len(settled)))
    chosen = nsmallest(_NEAR, phrases[-_NEAR_PHRASES:], key=crc32) + nsmallest(_FAR, phrases, key=crc32)
    if len(phrases) < _FAR:
        chosen.append(prefix[:_OPENING].encode())
    return list(dict.fromkeys(chosen))
