"""Accounting for the paged KV cache. No tensor lives here."""

from collections.abc import Sequence

BLOCK_TOKENS = 32
"""Tokens in a block. The CPU kernels treat a block's keys as one strip of a matrix, so this is their strip width."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens both begin with."""
    length = 0
    for mine, theirs in zip(one, other, strict=False):
        if mine != theirs:
            break
        length += 1
    return length
