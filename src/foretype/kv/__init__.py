"""Accounting for the paged KV cache. No tensor lives here."""

from array import array
from codecs import utf_32_le_decode, utf_32_le_encode
from collections.abc import Sequence

BLOCK_TOKENS = 32
"""Tokens in a block. The CPU kernels treat a block's keys as one strip of a matrix, so this is their strip width."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def as_words(numbers: list[int]) -> bytes:
    """In 32 bits each. For a long list this is several times quicker than numpy's conversion."""
    words = array("I")
    words.fromlist(numbers)
    return words.tobytes()


def as_text(tokens: list[int]) -> str:
    """One character for each token. A string is sliced, compared and searched without visiting an object for each."""
    return chr(tokens[0]) if len(tokens) == 1 else utf_32_le_decode(as_words(tokens), "surrogatepass")[0]


def text_as_words(text: str) -> bytes:
    """Its tokens, in 32 bits each."""
    return utf_32_le_encode(text, "surrogatepass")[0]


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many tokens both begin with."""
    length = 0
    for token in one[: len(other)]:
        if token != other[length]:
            break
        length += 1
    return length
