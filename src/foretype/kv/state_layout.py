"""How a hybrid model's recurrent state lies in blocks of the KV pool, and what a step does with it.

A state is a series of lines of float32s, none of which straddles two blocks. Each value head of each delta net layer
has a line for every row of its matrix. Its window follows: the query, key and value of each token that the
convolution still sees, the oldest first.

An update cannot be undone, and drafts and healing's trials are often taken back. So a running sequence's state is only
*settled* as far as its tokens are final. The inputs of later tokens wait in a journal, in further blocks, and the next
step goes through those that have held again. A head's journal has a query, key and value for each position modulo
JOURNAL_TOKENS, and then one line with the two rates of each. A saved state is a settled one without its journal.
That costs far less than a copy of the state for each drafted token.

The kernels take a prompt one token at a time, as they do an answer. The usual form in chunks would round differently
for each chunking, so an answer would depend on the load and on the state that it resumed from.
"""

from typing import NamedTuple

from msgspec import Struct

from foretype.model.config import ModelConfig

JOURNAL_TOKENS = 16
TOKEN_LINES = 3
JOURNAL_LINES = JOURNAL_TOKENS * TOKEN_LINES + 1
TILE_WORDS = 64  # a line is a whole number of these


class StateLayout(NamedTuple):
    """All zeros for a model with attention alone."""

    line_words: int = 0
    head_lines: int = 0
    block_lines: int = 0
    saved_blocks: int = 0
    working_blocks: int = 0  # with the journal

    @classmethod
    def of(cls, config: ModelConfig, block_bytes: int) -> "StateLayout":
        if not (net := config.delta_net):
            return cls()
        line_words = -(-max(net.key_dim, net.value_dim) // TILE_WORDS) * TILE_WORDS
        head_lines = net.key_dim + (net.taps - 1) * TOKEN_LINES
        block_lines = block_bytes // (4 * line_words)
        heads = len(net.layers) * net.value_heads
        saved_blocks, journal_blocks = (-(-heads * lines // block_lines) for lines in (head_lines, JOURNAL_LINES))
        return cls(line_words, head_lines, block_lines, saved_blocks, saved_blocks + journal_blocks)

    @property
    def first_journal_line(self) -> int:
        return self.saved_blocks * self.block_lines


class StateStep(Struct, array_like=True):
    """What a span does to its sequence's state. A state *at* a position has taken in the tokens before it."""

    settled: int  # where the state is. The journal has the tokens from there to the span's start.
    settles: int  # where it will be. The span ends at most JOURNAL_TOKENS later.
    saves: dict[int, list[int]] = {}  # by position, after the span's start: blocks that get the state there
