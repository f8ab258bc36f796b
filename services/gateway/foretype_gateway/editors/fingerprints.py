"""Salted hashes of a few phrases of a text, chosen so that an overlapping text gives mostly the same ones."""

import re
from hashlib import blake2b
from threading import Lock
from zlib import crc32

from cachetools import LRUCache

_REACH = 16_384  # characters before the cursor
_FAR = 5  # phrases sampled from all of the text
_NEAR = 3  # phrases sampled from the last _NEAR_PHRASES
_NEAR_PHRASES = 24
_OPENING = 64  # characters that stand in for phrases in a short text
_PUNCTUATION = (b". ", b"; ", b", ")  # these also start a phrase, as prose and minified code have few line breaks
_FIRST_BREAK = re.compile(r"\n|[.;,] ")
_UP_TO_LAST_BREAK = re.compile(r".*(?=\n|[.;,] )", re.DOTALL)
_PHRASE = re.compile(rb"\n(?=(.{80}))", re.DOTALL)  # shorter ones, such as closing brackets, are in every file
_SAMPLES_KEPT = 8192  # of under 1 KiB each

# By salt and by a hash of the sampled text, which most keystrokes leave as it was.
_samples: LRUCache[tuple[bytes, int], tuple[bytes, ...]] = LRUCache(_SAMPLES_KEPT)
_lock = Lock()  # large requests are fingerprinted on another thread


def fingerprints_of(prefix: str, salt: bytes) -> list[bytes]:
    """The first and the last phrase are left out: the window may have cut off one, and the other is being typed."""
    reached = max(len(prefix) - _REACH, 0)
    first, last = _FIRST_BREAK.search(prefix, reached), _UP_TO_LAST_BREAK.match(prefix, reached)
    settled = prefix[first.start() : last.end()] if first and last else ""
    key = salt, hash(settled)
    with _lock:
        sample = _samples.get(key)
    if sample is None:
        sample = tuple(_fingerprint(phrase, salt) for phrase in _sample_phrases(settled.encode()))
        with _lock:
            _samples[key] = sample
    if len(sample) >= _FAR:
        return list(sample)
    return list(dict.fromkeys((*sample, _fingerprint(prefix[:_OPENING].encode(), salt))))


def salted_digest(data: bytes, salt: bytes) -> bytes:
    return blake2b(data, digest_size=12, key=salt).digest()


def _sample_phrases(text: bytes) -> list[bytes]:
    """The phrases with the smallest checksums, so that the choice does not depend on the text's start (MinHash).

    Some come from near the cursor, since different editors may put the same long header before their windows.
    """
    for punctuation in _PUNCTUATION:
        text = text.replace(punctuation, b"\n")
    found = _PHRASE.findall(text)
    phrases = dict(zip(map(crc32, found), found, strict=True))
    checksums = list(phrases)
    chosen = sorted(checksums[-_NEAR_PHRASES:])[:_NEAR] + sorted(checksums)[:_FAR]
    return [phrases[checksum] for checksum in dict.fromkeys(chosen)]


def _fingerprint(phrase: bytes, salt: bytes) -> bytes:
    return salted_digest(b"phrase " + phrase, salt)
