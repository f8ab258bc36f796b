"""Accounting for the paged KV cache. No tensor lives here."""

BLOCK_TOKENS = 32
"""Tokens in a block. The CPU kernels treat a block's keys as one strip of a matrix, so this is their strip width."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
