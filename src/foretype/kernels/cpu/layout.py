"""Sizes and offsets that Python and the native code agree on: pages of KV, scratch memory and the control block.

A block of the KV cache holds a page for each layer and KV head: the keys of 32 tokens, then their values. The keys are
one strip, with a token for each output. The values are a strip for each 32 dimensions, with a token for each input.
So both halves of attention are ordinary products. In an int16 page, each half begins with a scale for each token.
"""

from foretype.kernels.cpu.formats import INT16, LANES, SCALES_BYTES, STRIP
from foretype.kernels.cpu.records import CACHE_LINE
from foretype.kv import BLOCK_TOKENS
from foretype.kv.state_layout import TOKEN_LINES

BAND_ROWS = 128  # rows multiplied by one strip after another; they stay in the L2 cache meanwhile
AMX_ROWS = 16  # in one of its registers; a product with fewer rows is left to the vector instructions
SUMS_STRIDE = 4 * STRIP  # one row of a strip's sums
SUMS_BYTES = BAND_ROWS * SUMS_STRIDE

QUERY_ROWS = 48  # (token, head) pairs that share one pass over the cache
STRETCH = INT16.group_inputs  # the tokens that one round of the softmax covers
STRETCH_BLOCKS = STRETCH // BLOCK_TOKENS
# Over int16 pages, each part of a context of this many tokens is a task of its own, and their results are merged.
# A lone sequence then keeps more threads busy than the model has KV heads.
PART_TOKENS = 4 * STRETCH
SCORE_STRIDE = 4 * (STRETCH + LANES)
STATE_BYTES = 16  # what the softmax keeps for a row: four float32s
INT16_VALUES_STRIP = 2 * BLOCK_TOKENS * STRIP  # bytes

# Byte offsets in the control block, which the threads share. Each contended word has a cache line to itself.
STEP_OPEN = 0  # 1 while helpers may join the step
HELPERS_INSIDE = CACHE_LINE  # how many helpers are working on the step
INTERRUPTED = 2 * CACHE_LINE  # set from Python to abandon the step
RESCUED = INTERRUPTED + 8  # how many tasks have been written by a rescuer
TICKETS = 3 * CACHE_LINE  # a line for each thread's ticket; the operations' counters follow them

# An operation's counters: a line for the tasks done, and then a line for the tasks claimed of each segment.
MAX_SEGMENTS = 16
COUNTER_BYTES = CACHE_LINE * (1 + MAX_SEGMENTS)


def control_bytes(cores: int, operations: int) -> int:
    """The size of the control block, which is also the offset of the counters of one more operation."""
    return TICKETS + CACHE_LINE * cores + COUNTER_BYTES * operations


def keys_bytes(head_dim: int, int16: bool) -> int:
    return INT16.strip_bytes(head_dim) if int16 else 4 * BLOCK_TOKENS * head_dim


def page_bytes(head_dim: int, int16: bool) -> int:
    strips = -(-head_dim // STRIP)
    values_bytes = SCALES_BYTES + strips * INT16_VALUES_STRIP if int16 else strips * 4 * BLOCK_TOKENS * STRIP
    return keys_bytes(head_dim, int16) + values_bytes


def partial_bytes(head_dim: int) -> int:
    """What one part of the context gives for one head of one row: its weighted values, and then its softmax state."""
    return 4 * STRIP * -(-head_dim // STRIP) + CACHE_LINE


def delta_net_scratch_bytes(key_dim: int, taps: int, line_words: int) -> int:
    """A head's matrix; the tokens in its window and their weights; and one token after the convolution."""
    return 4 * line_words * (key_dim + (2 * taps + 1) * TOKEN_LINES)


def scratch_bytes(head_dim: int, group: int, vocabulary: int) -> int:
    """Enough for any other task. `group` is the number of query heads that share a KV head."""
    head_bytes = 4 * (head_dim + STRIP)
    # Sums, a softmax state and scores; and a query in float32, or a query and weights in int16.
    row_bytes = head_bytes + STATE_BYTES + SCORE_STRIDE + max(head_bytes, 2 * INT16.row_stride)
    attention = max(QUERY_ROWS, group) * row_bytes + 8 * CACHE_LINE  # with padding, and tables of pages
    return max(attention, SUMS_BYTES + vocabulary)
